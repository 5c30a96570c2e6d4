"""Memory layouts and offset tables. With channels last, a vector holds channels of one position."""

import functools
from collections.abc import Iterable

import numpy as np

from optim.runtime import Shape, empty

from ..arrays import copy

ROW_ALIGNMENT = 16  # elements; rows padded to a multiple keep each load within one cache line


def get_channels_last_order(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def to_channels_last(x: np.ndarray) -> np.ndarray:
    """`x` if it is contiguous in channels-last order, or else such a copy."""
    order = get_channels_last_order(x.ndim)
    return x if x.transpose(order).flags.c_contiguous else copy(x, empty(x.shape, x, order))


def to_contiguous_channels(x: np.ndarray) -> np.ndarray:
    """Like `to_channels_last`, but the other axes may have any strides."""
    return x if x.strides[1] == x.itemsize or x.shape[1] == 1 else to_channels_last(x)


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def align_row_length(length: int) -> int:
    return ceil_divide(length, ROW_ALIGNMENT) * ROW_ALIGNMENT


def compute_offsets(shape: Iterable[int], strides: Iterable[int]) -> np.ndarray:
    """The offset of every element of an array, in C order."""
    axes = (np.arange(size) * stride for size, stride in zip(shape, strides, strict=True))
    return functools.reduce(np.add.outer, axes, np.zeros(1, np.int64)).ravel()
