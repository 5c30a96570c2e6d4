"""Serialized names and fields of the trainer's classes. See `nnmod.formats.native.schema`."""

from ..formats.native.schema import Schema, register_schemas
from . import configs, frozen_layers

register_schemas(
    Schema("nnmod.train:CategoricalCrossEntropy", configs.CategoricalCrossEntropy, "sizeAverage"),
    Schema("nnmod.train:FixedStart", frozen_layers.FrozenPrefix),
)
