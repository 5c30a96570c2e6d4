"""ONNX export."""

# These modules register their converters on import.
from . import attention as attention
from . import dense, elementwise, matconvnet, recurrent, shapes, spatial, tables  # noqa: F401
from . import expressions as expressions
from . import imported as imported
from . import pooling as pooling
from . import standardization as standardization
from . import torch7 as torch7
from .exporter import FIXED_BATCH_ADVICE, export
from .graph import Graph, Tensor
from .registry import register

__all__ = ["FIXED_BATCH_ADVICE", "Graph", "Tensor", "export", "register"]
