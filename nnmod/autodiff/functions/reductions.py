"""Sums, extrema and statistics over axes."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from optim.runtime import Shape
from optim.runtime.formula import Axes
from optim.runtime.trace import Traced

from .. import operations
from ..symbol import IMPLEMENTATIONS, Symbol, implements
from .arguments import require_float_dtype
from .shapes import remove_axes, slice_axis


def _resolve_axes(name: str, a: Symbol, axis: Axes) -> Shape:
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    a.graph.reject_batch_axis(f"np.{name}", a, axes)
    return tuple(sorted(axes))


def _finish_reduction(result: Symbol, axes: Shape, keepdims: bool) -> Symbol:
    result.roles = result.roles.map_axes(lambda axis: None if axis in axes else axis)
    return result if keepdims else remove_axes(result, axes)


@implements("sum")
def compute_sum(
    a: Symbol, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Symbol:
    require_float_dtype("sum", dtype)
    axes = _resolve_axes("sum", a, axis)
    return _finish_reduction(a.graph.evaluate_run(a, axes), axes, keepdims)


@implements("mean")
def compute_mean(
    a: Symbol, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Symbol:
    require_float_dtype("mean", dtype)
    axes = _resolve_axes("mean", a, axis)
    count = math.prod(a.shape[axis] for axis in axes)
    return compute_sum(a * (1 / count if count else math.nan), axes, keepdims=keepdims)


@implements("var")
def compute_variance(
    a: Symbol, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False
) -> Symbol:
    axes = _resolve_axes("var", a, axis)
    count = math.prod(a.shape[axis] for axis in axes) - ddof
    squares = (a - compute_mean(a, axes, keepdims=True)) ** 2
    return compute_sum(squares * (1 / count if count > 0 else math.nan), axes, keepdims=keepdims)


@implements("std")
def compute_deviation(
    a: Symbol, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False
) -> Symbol:
    axes = _resolve_axes("std", a, axis)
    return _compute_root(compute_variance(a, axes, ddof=ddof, keepdims=keepdims), 2)


def _compute_root(total: Traced, degree: float) -> Traced:
    """The root of a sum of powers, with the subgradient 0 where all terms are 0."""
    return np.where(total == 0, 0.0, total ** (1 / degree))


@implements("max", "amax")
def compute_maximum(a: Symbol, axis: Axes = None, *, keepdims: bool = False) -> Symbol:
    axes = _resolve_axes("max", a, axis)
    if any(a.shape[axis] == 0 for axis in axes):
        raise ValueError(f"there is no extremum over the empty axes {axes} of shape {a.shape}")
    if not axes:
        return a
    maximum = a.graph.apply_operation(operations.Maximum(axes), [a], a.roles)
    return _finish_reduction(maximum, axes, keepdims)


@implements("min", "amin")
def compute_minimum(a: Symbol, axis: Axes = None, *, keepdims: bool = False) -> Symbol:
    return -compute_maximum(-a, _resolve_axes("min", a, axis), keepdims=keepdims)


@implements("argmax")
def find_maximum(a: Traced, axis: int | None = None, *, keepdims: bool = False) -> Symbol:
    axes = _resolve_axes("argmax", a, axis)
    shape = [size if index in axes else 1 for index, size in enumerate(a.shape)]
    indices = np.arange(math.prod(shape)).reshape(shape)
    is_maximum = (a == compute_maximum(a, axes, keepdims=True)) | np.isnan(a)
    candidates: Traced = np.where(is_maximum, indices, np.inf)
    return compute_minimum(candidates, axes, keepdims=keepdims)


def _scan_axis(a: Traced, axis: int, combine: Callable[..., Traced]) -> Traced:
    """The running `combine` along `axis`, in a logarithmic number of steps."""
    distance = 1
    while distance < a.shape[axis]:
        tail = combine(slice_axis(a, axis, distance, None), slice_axis(a, axis, None, -distance))
        a = np.concatenate([slice_axis(a, axis, None, distance), tail], axis)
        distance *= 2
    return a


@implements("cumsum")
def compute_running_sum(a: Symbol, axis: int | None = None) -> Symbol:
    if axis is None:
        return compute_running_sum(a.reshape(-1), 0)
    return _scan_axis(a, _resolve_axes("cumsum", a, axis)[0], np.add)


@implements("cumprod")
def compute_running_product(a: Symbol, axis: int | None = None) -> Symbol:
    if axis is None:
        return compute_running_product(a.reshape(-1), 0)
    return _scan_axis(a, _resolve_axes("cumprod", a, axis)[0], np.multiply)


@implements("prod")
def compute_product(a: Traced, axis: Axes = None, *, keepdims: bool = False) -> Symbol:
    axes = _resolve_axes("prod", a, axis)
    for reduced in axes:
        if a.shape[reduced] == 0:
            a = compute_sum(a, reduced, keepdims=True) + 1
        # Pairwise products need no division in the gradient, so zeros are allowed.
        while (size := a.shape[reduced]) > 1:
            half = size // 2
            pairs = slice_axis(a, reduced, 0, half) * slice_axis(a, reduced, half, 2 * half)
            rest = [slice_axis(a, reduced, -1, None)] if size % 2 else []
            a = np.concatenate([pairs, *rest], reduced) if rest else pairs
    return _finish_reduction(a * 1.0, axes, keepdims)


@implements("linalg.norm")
def compute_norm(
    x: Symbol, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Symbol:
    axes = _resolve_axes("linalg.norm", x, axis)
    if ord is None or ord == "fro":
        ord = 2
    elif isinstance(ord, str) or len(axes) != 1:
        raise TypeError(f"np.linalg.norm with ord={ord!r} is supported only over one axis")
    if abs(ord) == np.inf:
        return (compute_maximum if ord > 0 else compute_minimum)(abs(x), axes, keepdims=keepdims)
    if ord == 0:
        return compute_sum(x != 0, axes, keepdims=keepdims)
    powers = x * x if ord == 2 else abs(x) ** ord
    return _compute_root(compute_sum(powers, axes, keepdims=keepdims), ord)


IMPLEMENTATIONS.update(
    all=lambda a, axis=None, *, keepdims=False: compute_sum(a == 0, axis, keepdims=keepdims) == 0,
    any=lambda a, axis=None, *, keepdims=False: compute_sum(a != 0, axis, keepdims=keepdims) > 0,
    argmin=lambda a, axis=None, *, keepdims=False: find_maximum(-a, axis, keepdims=keepdims),
    count_nonzero=lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims),
)
