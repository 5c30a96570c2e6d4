"""Detecting whether an array has changed since it was copied."""

import numpy as np

from optim.runtime import Array, formula
from optim.runtime.arrays import FLOATS

MAX_BYTEWISE_SIZE = 1 << 14  # elements; larger arrays are compared in one pass, on all cores


@formula
def _flag_difference(a: Array, b: Array) -> Array:
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, 1.0)


def have_equal_values(a: Array, b: Array) -> bool:
    """Whether the arrays have the same type, shape and values. NaN equals NaN."""
    if type(a) is not type(b) or a.shape != b.shape or a.dtype != b.dtype:
        return False
    if isinstance(a, np.ndarray) and (a.size <= MAX_BYTEWISE_SIZE or a.dtype not in FLOATS):
        return a.tobytes() == b.tobytes()
    if a.size > MAX_BYTEWISE_SIZE and a.dtype in FLOATS:
        return not _flag_difference.sum(a, b).item()
    return bool(((a == b) | ((a != a) & (b != b))).all())
