"""Copying, converting and adding array trees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from optim.array_like import convert_array_like
from optim.runtime import Array, invalidate_trace, is_array, namespace, on_gpu
from optim.runtime.arrays import FLOATS, SymbolicArray
from optim.runtime.context import TRACER
from optim.runtime.memory import copy_array

from .. import kernels
from ..trees import ArrayTree, map_arrays
from .devices import get_device, to_device

# Up to these sizes NumPy copies faster than a kernel is launched.
MAX_NUMPY_COPY_SIZE = 1 << 16
MAX_NUMPY_STRIDED_COPY_SIZE = 1 << 13


def zeros_like[Tree](tree: Tree) -> Tree:
    """The gradient of something that had no effect."""

    def create_zeros(array: Array) -> Array:
        if array.dtype in FLOATS:
            return kernels.zeros_like(array)
        return namespace(array).zeros(array.shape, np.float32)

    return map_arrays(create_zeros, tree)


def sum_trees(trees: Sequence[ArrayTree]) -> Any:
    """The sum of several gradients of the same value."""
    return trees[0] if len(trees) == 1 else map_arrays(kernels.add, *trees)


def copy_tree(tree: Any) -> Any:
    """A copy in C order that shares no memory with anything, even within the table."""
    if type(tree) is np.ndarray:
        is_small = tree.size < MAX_NUMPY_STRIDED_COPY_SIZE and TRACER.get() is None
        return tree.copy() if is_small else _copy_leaf(tree)
    return None if tree is None else map_arrays(_copy_leaf, tree)


def create_copier(tree: object) -> Callable[[], Any]:
    """`copy_tree` for one tree that is copied at every call, with the least overhead."""
    if type(tree) is np.ndarray and tree.size < MAX_NUMPY_STRIDED_COPY_SIZE:
        return tree.copy
    return functools.partial(copy_tree, tree)


def _copy_leaf(leaf: Any) -> object:
    if not is_array(leaf):
        return leaf
    size = leaf.size
    is_small = size < MAX_NUMPY_STRIDED_COPY_SIZE or (
        size < MAX_NUMPY_COPY_SIZE and leaf.flags.c_contiguous
    )
    if is_small and TRACER.get() is None:
        return copy_array(leaf)
    return kernels.copy(leaf, kernels.empty(leaf.shape, leaf))


def as_array(value: object) -> Array:
    """A plain array of real numbers from an array-like or a number."""
    array = convert_array_like(value)
    if array.dtype.kind not in "fiub":
        actual = f"an array of {array.dtype}" if is_array(value) else type(value).__name__
        raise TypeError(f"expected an array of real numbers or a list of them, got {actual}")
    return array


def copy_as_floats(value: object) -> Array:
    """A copy of a constructor's array argument. It is float32 if that loses nothing."""
    array = as_array(value)
    single = array.astype(np.float32, order="C")
    return single if bool((single == array).all()) else array.astype(np.float64, order="C")


def convert_arrays(
    tree: object, dtype: DTypeLike, device: int | None, keep_integers: bool = False
) -> Any:
    """`tree` in `dtype` on `device`, which is a GPU's index or None. It copies only if it must."""
    if type(tree) is np.ndarray and device is None and tree.dtype == dtype:
        return tree
    return map_arrays(lambda leaf: _convert_array(leaf, dtype, device, keep_integers), tree)


def _convert_array(
    leaf: object, dtype: DTypeLike, device: int | None, keep_integers: bool
) -> Array:
    array = as_array(leaf)
    if on_gpu(array) and (actual := get_device(array)) != device:
        expected = "the CPU" if device is None else f"GPU {device}"
        raise TypeError(
            f"got an array on GPU {actual}, but the model is on {expected}; "
            f"move the model with cuda({actual}), or the array with get()"
        )
    if array.dtype != dtype and not (keep_integers and array.dtype.kind != "f"):
        if isinstance(array, SymbolicArray):
            array = kernels.copy(array, kernels.empty(array.shape, array, dtype=dtype))
        else:
            invalidate_trace()
            array = array.astype(dtype)
    if device is not None and not on_gpu(array):
        invalidate_trace()
        array = to_device(array, device)
    return array
