"""Serialized names and fields of the base classes. See `native.schema`."""

from ....autodiff import AutoCriterion, AutoModule
from ....core.container import Container
from ....core.criterion import Criterion
from ....core.module import Module
from ..schema import Schema, register_schemas

_MULTIPLIERS = "learningRateMultipliers weightDecayMultipliers"
# The Caffe and MatConvNet readers set these on modules of any class.
_CAFFE = "caffeType caffeOrder caffeBlobs bottoms tops"
_MATCONVNET = "meta meanImage variables inputNames outputNames"

register_schemas(
    Schema(
        "nnmod:Module",
        Module,
        f"_dtype _skips_gradInput train name parameterNames {_MULTIPLIERS} {_CAFFE} {_MATCONVNET}",
    ),
    Schema("nnmod:Container", Container, "modules"),
    Schema("nnmod:Criterion", Criterion, "_dtype name sumOverSamples"),
    Schema("nnmod:AutoModule", AutoModule, "mixesSamples"),
    Schema("nnmod:AutoCriterion", AutoCriterion, "sizeAverage"),
)
