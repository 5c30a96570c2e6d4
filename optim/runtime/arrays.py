"""What NumPy and CuPy arrays have in common, without importing CuPy."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np

# CuPy has no type stubs. Its arrays have NumPy's interface, so they are annotated as NumPy's.
type Array = np.ndarray
type Shape = tuple[int, ...]

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class SymbolicArray:
    """The base of a tracer's arrays, which have a layout but no values."""

    device_index: int | None


class SymbolicScalar:
    """The base of a tracer's numbers."""


_HOST_ARRAY_TYPES = np.ndarray, SymbolicArray


def get_device(value: Any) -> int | None:
    """The index of the GPU that holds `value`, or None for anything on the host."""
    if isinstance(value, SymbolicArray):
        return value.device_index
    cupy = sys.modules.get("cupy")
    return value.data.device_id if cupy is not None and isinstance(value, cupy.ndarray) else None


def on_gpu(value: object) -> bool:
    return type(value) is not np.ndarray and get_device(value) is not None


def is_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, _HOST_ARRAY_TYPES) or get_device(value) is not None


def namespace(array: Array) -> ModuleType:
    """The `numpy` or `cupy` module, whichever `array` belongs to."""
    return sys.modules["cupy"] if on_gpu(array) else np


def to_host(value: Any) -> np.ndarray:
    return value.get() if on_gpu(value) else np.asarray(value)


def get_memory_order(array: Array) -> Shape:
    """The axes from the slowest in memory to the fastest."""
    strides = array.strides
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(strides[axis])))


def get_dense_strides(shape: Shape, order: Sequence[int], itemsize: int = 1) -> Shape:
    """The strides of an array without gaps whose memory order is `order`."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def get_element_strides(array: Array) -> Shape:
    itemsize = array.itemsize
    return tuple(stride // itemsize for stride in array.strides)
