"""Kernels for integer arrays, which formulas do not accept."""

import numpy as np

from optim.runtime.arrays import get_element_strides, get_memory_order
from optim.runtime.axes import Axis, merge_axes
from optim.runtime.cpu.atomics import Pointer, offset
from optim.runtime.cpu.launch import kernel

from .layout import compute_offsets


@kernel
def _convert_and_validate(
    start: int,
    stop: int,
    values: Pointer,
    indices: Pointer,
    error_flag: Pointer,
    size: int,
    low: float,
    high: float,
) -> None:
    has_invalid_value = False
    for position in range(size):
        value = np.float64(values[position])
        is_valid = (low <= value) & (value < high) & (np.floor(value) == value)
        indices[position] = np.int64(value if is_valid else -1.0)
        has_invalid_value |= not is_valid
    error_flag[0] = has_invalid_value


def convert_indices(indices: np.ndarray, values: np.ndarray, first: int, stop: int) -> np.ndarray:
    """Convert the contiguous `values`. Returns a flag that is 1 if any is not in the range."""
    error_flag = np.zeros(1, np.int64)
    _convert_and_validate(1, 0, values, indices, error_flag, values.size, float(first), float(stop))
    return error_flag


@kernel
def _copy_rows(
    start: int,
    stop: int,
    x: Pointer,
    out: Pointer,
    x_rows: Pointer,
    out_rows: Pointer,
    width: int,
    x_stride: int,
    out_stride: int,
) -> None:
    for row in range(start, stop):
        source = offset(x, x_rows[row])
        target = offset(out, out_rows[row])
        for column in range(width):
            target[column * out_stride] = source[column * x_stride]


def copy_integers(x: np.ndarray, out: np.ndarray) -> None:
    """out[...] = x."""
    strides = get_element_strides(np.broadcast_to(x, out.shape)), get_element_strides(out)
    *outer, inner = merge_axes(out.shape, strides, get_memory_order(out)) or [Axis(1, (0, 0))]
    shape = [axis.extent for axis in outer]
    x_rows = compute_offsets(shape, [axis.strides[0] for axis in outer])
    out_rows = compute_offsets(shape, [axis.strides[1] for axis in outer])
    _copy_rows(len(x_rows), out.size, x, out, x_rows, out_rows, inner.extent, *inner.strides)
