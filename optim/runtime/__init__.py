"""The runtime under `optim` and `nnmod`: arrays on two devices, and compiled formulas."""

from .arrays import Array, Shape, is_array, namespace, on_gpu, to_host
from .context import UntraceableError, invalidate_trace, portable
from .formula import Formula, formula
from .memory import empty, empty_like
from .registry import reject_retired, retire

__all__ = [
    "Array",
    "Formula",
    "Shape",
    "UntraceableError",
    "empty",
    "empty_like",
    "formula",
    "invalidate_trace",
    "is_array",
    "namespace",
    "on_gpu",
    "portable",
    "reject_retired",
    "retire",
    "to_host",
]
