"""Allocating the arrays that kernels write to."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from .arrays import Array, Shape, get_dense_strides, get_device, get_memory_order, on_gpu
from .context import LAUNCH_RECORDER, TRACER
from .cuda.driver import copy_dense_array, device_scope, get_cupy

CACHE_LINE = 64
_ALIGNMENT_THRESHOLD = 4096  # bytes; aligning a smaller array costs more than it saves
_OBJECT_HEADER_SIZE = object.__basicsize__
_read_word = ctypes.c_size_t.from_address


def get_address(array: np.ndarray) -> int:
    """`array.ctypes.data`, six times faster: the pointer is the first field of NumPy's C struct."""
    return _read_word(id(array) + _OBJECT_HEADER_SIZE).value


def aligned_bytes(count: int) -> np.ndarray:
    block = np.empty(count + CACHE_LINE, np.uint8)
    start = -get_address(block) % CACHE_LINE
    return block[start : start + count]


def empty(
    shape: Shape, like: Array, order: Sequence[int] | None = None, dtype: DTypeLike | None = None
) -> Array:
    """An uninitialized array on the device of `like` and, by default, of its dtype.

    `order` lists the axes from the slowest in memory to the fastest (default: C order).
    During tracing the array is symbolic, and only kernels can fill it.
    """
    dtype = like.dtype if dtype is None else np.dtype(dtype)
    strides = None if order is None else get_dense_strides(shape, order, dtype.itemsize)
    if (tracer := TRACER.get()) is not None:
        return tracer.allocate(shape, dtype, strides, get_device(like))
    nbytes = math.prod(shape) * dtype.itemsize
    if (recorder := LAUNCH_RECORDER.get()) is not None:
        return recorder.allocate(shape, dtype, strides, nbytes)
    if not isinstance(like, np.ndarray):
        with device_scope(get_device(like)):
            return get_cupy().ndarray(shape, dtype, get_cupy().cuda.alloc(nbytes), strides)
    if nbytes < _ALIGNMENT_THRESHOLD:
        return np.ndarray(shape, dtype, None, 0, strides)
    block = np.empty(nbytes + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -get_address(block) % CACHE_LINE, strides)


def copy_array(array: Array) -> Array:
    """`array.copy()`, with less overhead on a GPU."""
    if type(array) is np.ndarray or not (on_gpu(array) and array.flags.c_contiguous):
        return array.copy()
    return copy_dense_array(array)


def empty_like(like: Array, shape: Shape | None = None) -> Array:
    """An uninitialized array with the memory order of `like`."""
    order = None if like.flags.c_contiguous else get_memory_order(like)
    return empty(like.shape if shape is None else shape, like, order)
