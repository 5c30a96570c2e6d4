"""Expresses each supported ONNX operator by built-in layers and `operators`."""

# These modules register their functions on import.
from . import arithmetic, convolution, linear, normalization, recurrent, shapes  # noqa: F401
from .registry import get_supported_kinds, lower_node

__all__ = ["get_supported_kinds", "lower_node"]
