"""Pooling of (N, C, *size) over one to three axes, each with its own `Windows`.

An argmax index is the position of a maximum, as an int32 index into the flattened `size`, or -1
for an empty window.
"""

import math
from collections.abc import Sequence

import numpy as np

from optim.runtime import Array, Shape, empty, on_gpu

from .dispatch import convert_operands, get_backend
from .geometry import Windows
from .primitive import Primitive

MAX_POOL = Primitive("max_pool")
SCATTER_TO_ARGMAX = Primitive("scatter_to_argmax")
GATHER_AT_ARGMAX = Primitive("gather_at_argmax")
SUM_POOL = Primitive("sum_pool")
SUM_POOL_BACKWARD = Primitive("sum_pool_backward")


def _validate_input(x: Array, size: Shape) -> Array:
    if not 1 <= len(size) <= 3 or x.shape[2:] != size:
        raise ValueError(f"expected (N, C, {', '.join(map(str, size))}), got {x.shape}")
    if math.prod(size) >= 2**31:
        raise ValueError(f"pooling takes fewer than 2^31 elements per channel, got {size}")
    return convert_operands(x)[0]


def _validate_argmax_indices(argmax_indices: Array, x: Array) -> None:
    matches = argmax_indices.shape[:2] == x.shape[:2] and on_gpu(argmax_indices) == on_gpu(x)
    if argmax_indices.dtype != np.int32 or not matches:
        raise ValueError(
            f"the positions of maxima, {argmax_indices.shape}, do not belong to {x.shape}"
        )


def _allocate_output(like: Array, size: Sequence[int], dtype: type | None = None) -> Array:
    order = get_backend(like).choose_pooling_order(like)
    return empty((*like.shape[:2], *size), like, order, dtype)


def max_pool(input: Array, windows: Sequence[Windows]) -> tuple[Array, Array]:
    """Each window's maximum and argmax index. NaN is largest; a tie takes the first in C order."""
    input = _validate_input(input, tuple(axis.size for axis in windows))
    size = list(map(len, windows))
    out, argmax_indices = _allocate_output(input, size), _allocate_output(input, size, np.int32)
    MAX_POOL([out, argmax_indices], [input, tuple(windows)])
    return out, argmax_indices


def scatter_to_argmax(values: Array, argmax_indices: Array, size: Shape) -> Array:
    """Zeros of (N, C, *size), with each value added at its index: the gradient of `max_pool`."""
    _validate_argmax_indices(argmax_indices, values)
    values = _validate_input(values, argmax_indices.shape[2:])
    order = get_backend(values).choose_pooling_order(argmax_indices)
    out = empty((*values.shape[:2], *size), values, order)
    SCATTER_TO_ARGMAX([out], [values, argmax_indices])
    return out


def gather_at_argmax(input: Array, argmax_indices: Array) -> Array:
    """The element of `input` at each index: the transpose of `scatter_to_argmax`."""
    _validate_argmax_indices(argmax_indices, input)
    input = _validate_input(input, input.shape[2:])
    out = _allocate_output(argmax_indices, argmax_indices.shape[2:], input.dtype.type)
    GATHER_AT_ARGMAX([out], [input, argmax_indices])
    return out


def sum_pool(input: Array, windows: Sequence[Windows]) -> Array:
    """Each window's sum, times the product of its scales."""
    input = _validate_input(input, tuple(axis.size for axis in windows))
    out = _allocate_output(input, list(map(len, windows)))
    SUM_POOL([out], [input, tuple(windows)])
    return out


def sum_pool_backward(gradient: Array, windows: Sequence[Windows]) -> Array:
    """The gradient of `sum_pool`."""
    gradient = _validate_input(gradient, tuple(map(len, windows)))
    out = _allocate_output(gradient, [axis.size for axis in windows])
    SUM_POOL_BACKWARD([out], [gradient, tuple(windows)])
    return out
