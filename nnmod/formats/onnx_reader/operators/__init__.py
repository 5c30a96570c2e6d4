"""The ONNX operators that have a forward and a backward computation of their own.

Each has one output, and takes its arguments as the latest opset does. `lowering` expresses all
other supported operators by these and by built-in layers.
"""

# These modules register their operators on import.
from . import elementwise, indexing, products, reductions, resize, spatial, views  # noqa: F401
from .base import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
