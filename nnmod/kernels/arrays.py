"""NumPy's copying, filling and basic arithmetic, as primitives that a graph can record.

Slices and transposes need none, as they are views. A `reshape` may have to copy, so it is here.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import (
    Array,
    Shape,
    empty,
    empty_like,
    formula,
    invalidate_trace,
    namespace,
    on_gpu,
    to_host,
)
from optim.runtime.arrays import FLOATS, SymbolicArray
from optim.runtime.axes import merge_axes
from optim.runtime.context import LAUNCH_RECORDER, TRACER
from optim.runtime.formula import Axes
from optim.runtime.memory import CACHE_LINE

from .dispatch import has_kernels_for, load_backend
from .primitive import Primitive

MAX_WHOLLY_FILLED_BYTES = 32 << 10


@formula
def identity(x: Array) -> Array:
    return x


@formula
def add(*terms: Array) -> Array:
    return sum(terms[1:], terms[0])


@formula
def subtract(a: Array, b: Array) -> Array:
    return a - b


@formula
def divide(a: Array, b: Array) -> Array:
    return a / b


@formula
def multiply(a: Array, b: Array) -> Array:
    return a * b


@formula
def _add_scaled(base: Array, x: Array, scale: float) -> Array:
    return base + scale * x


def add_scaled(destination: Array, x: Array, scale: float = 1.0) -> None:
    """destination += scale * x."""
    _add_scaled(destination, x, scale, out=destination)


def reduce_sum(x: Array, axis: Axes = None) -> Array:
    """The sum over `axis`, which keeps size 1."""
    return identity.sum(x, axis=axis)


def reduce_max(x: Array, axis: Axes = None) -> Array:
    """The maximum over `axis`, which keeps size 1."""
    return identity.max(x, axis=axis)


class _CopyIntegers(Primitive):
    """`out[...] = x` for the dtypes that formulas do not take."""

    def run(self, outputs: Sequence[Array], inputs: Sequence[Any]) -> None:
        (out,), (x,) = outputs, inputs
        is_same_dtype = type(x) is np.ndarray and x.dtype == out.dtype
        is_recording = LAUNCH_RECORDER.get() is not None
        if is_recording and is_same_dtype and has_kernels_for(x) and has_kernels_for(out):
            load_backend("cpu").copy_integers(x, out)
        else:
            invalidate_trace()
            out[...] = x


COPY_INTEGERS = _CopyIntegers("copy_integers")


def copy(x: Array | float, out: Array | None = None) -> Array:
    """A copy of `x` in the same memory order, or broadcast into `out`."""
    if out is None:
        assert not isinstance(x, float | int), "copying a number needs `out`"
        out = empty_like(x)
    if out.dtype in FLOATS:
        return identity(x, out=out)
    COPY_INTEGERS([out], [x])
    return out


def fill(out: Array, value: float) -> Array:
    return copy(value, out)


def zeros(shape: Shape, like: Array, order: Sequence[int] | None = None) -> Array:
    return fill(empty(shape, like, order), 0.0)


def zeros_like(like: Array) -> Array:
    return fill(empty_like(like), 0.0)


def constant(values: ArrayLike, like: Array) -> Array:
    """A copy of host values, on the device and in the dtype of `like`. A replay reuses it."""
    return namespace(like).asarray(np.array(values, like.dtype))


def convert_like(x: Array, like: Array) -> Array:
    """`x` on the device and in the dtype of `like`."""
    if on_gpu(x) == on_gpu(like):
        return x if x.dtype == like.dtype else copy(x, empty(x.shape, like))
    invalidate_trace()
    return constant(to_host(x), like)


def contiguous(x: Array) -> Array:
    """`x` if it is in C order, or else such a copy."""
    return x if x.flags.c_contiguous else copy(x, empty(x.shape, x))


def reshape(x: Array, shape: Sequence[int]) -> Array:
    """`x.reshape(shape)`: a view where the strides allow one."""
    if not x.flags.c_contiguous:
        known_size = abs(math.prod(shape))
        sizes = [x.size // max(known_size, 1) if size < 0 else size for size in shape]
        runs = [axis.extent for axis in merge_axes(x.shape, [x.strides], tuple(range(x.ndim)))]
        if not set(np.cumprod(runs).tolist()) <= set(np.cumprod(sizes).tolist()):
            x = contiguous(x)
    return x.reshape(shape)


def as_strided(x: Array, shape: Shape, strides: Shape) -> Array:
    """A view from the first element of `x`, with strides in bytes. The caller checks its bounds."""
    if isinstance(x, SymbolicArray):
        return x.as_strided(shape, strides)  # type: ignore[attr-defined]
    return namespace(x).lib.stride_tricks.as_strided(x, shape, strides)


def read_values(x: Array) -> Array:
    """`x` as a real array, for a choice without a derivative. It prevents replay of the graph."""
    tracer = TRACER.get()
    return x if tracer is None else tracer.read_values(x)


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    first = parts[0]
    axis = range(first.ndim)[axis]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if part.ndim != first.ndim or part.shape != (*before, part.shape[axis], *after):
            raise ValueError(f"cannot join shapes {[p.shape for p in parts]} along axis {axis}")
    result = empty_like(first, (*before, sum(part.shape[axis] for part in parts), *after))
    start = 0
    for part in parts:
        copy(part, result[(slice(None),) * axis + (slice(start, start + part.shape[axis]),)])
        start += part.shape[axis]
    return result


def pad(x: Array, amounts: Sequence[tuple[int, int]], value: float = 0.0) -> Array:
    """`x` with `value` before and after it on its last `len(amounts)` axes; `x` itself if none."""
    if not any(before or after for before, after in amounts):
        return x
    amounts = [(0, 0)] * (x.ndim - len(amounts)) + list(amounts)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True))
    interior = padded = empty_like(x, shape)
    if not x.size:
        return fill(padded, value)
    # Filling everything is faster than filling a border that consists of short runs.
    has_short_runs = amounts[-1] != (0, 0) and padded.strides[-1] < CACHE_LINE
    fills_all = has_short_runs or padded.nbytes <= MAX_WHOLLY_FILLED_BYTES
    if fills_all:
        fill(padded, value)
    for axis, (before, after) in enumerate(amounts):
        leading = (slice(None),) * axis
        stop = shape[axis] - after
        for border in (slice(0, before), slice(stop, shape[axis])):
            if border.stop > border.start and not fills_all:
                fill(interior[(*leading, border)], value)
        interior = interior[(*leading, slice(before, stop))]
    copy(x, interior)
    return padded
