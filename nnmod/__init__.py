"""Neural networks the Torch7 way: modules with explicit forward and backward, one flat vector."""

import types as _types
import typing as _typing

from optim.runtime.cores import getNumThreads as getNumThreads
from optim.runtime.cores import setNumThreads as setNumThreads

from . import caffe as caffe
from . import data as data
from . import train as train
from .autodiff import AutoCriterion as AutoCriterion
from .autodiff import AutoModule as AutoModule
from .core import jacobian as Jacobian  # noqa: F401
from .core.closure import closure as closure
from .core.container import Container as Container
from .core.criterion import Criterion as Criterion
from .core.module import Module as Module
from .core.precision import setPrecision as setPrecision
from .core.session import InferenceSession as InferenceSession
from .core.spelling import describe_missing_class as _describe_missing_class
from .criterions import *
from .formats import load as load
from .formats import save as save
from .formats.onnx import export as exportONNX  # noqa: F401
from .kernels.random import getRNGState as getRNGState
from .kernels.random import manualSeed as manualSeed
from .kernels.random import setRNGState as setRNGState
from .layers import *
from .layers.convolution import connections as tables  # noqa: F401
from .tools import *
from .train.curvature import gaussNewtonOperator as gaussNewtonOperator
from .train.curvature import hessianOperator as hessianOperator

# The star imports also bring their files' names, such as `linear`, which would only mislead.
for _name, _value in list(globals().items()):
    _nested = isinstance(_value, _types.ModuleType) and _value.__name__.count(".") > 1
    if _nested and _name not in ("Jacobian", "init", "tables"):
        del globals()[_name]


if not _typing.TYPE_CHECKING:  # a type checker would otherwise accept any misspelt name

    def __getattr__(name: str) -> _typing.NoReturn:
        raise AttributeError(_describe_missing_class(name, globals()))
