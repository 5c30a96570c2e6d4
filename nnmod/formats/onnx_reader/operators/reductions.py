"""Operators that combine the elements along some axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from optim.runtime import Array, Shape, formula

from .... import kernels
from .base import Gradients, Operator, register_operator, to_integer, to_integers

_multiply_if_equal = formula(lambda x, extremum, factor: np.where(x == extremum, factor, 0))
_take_square_root = formula(lambda x: np.sqrt(x))
_compute_norm_gradient = formula(lambda g, x, norm: np.where(norm == 0, 0, g * x / norm))
_select_position = formula(
    lambda x, sign, maximum, position: np.where(
        (x * sign == maximum) | np.isnan(x), position, -np.inf
    )
)


@dataclass
class Reduction(Operator):
    """A subclass works on arrays whose reduced axes keep size 1."""

    keepdims: int = 1
    noop_with_empty_axes: int = 0
    host_inputs = (1,)
    empty_value: ClassVar[float] = 0.0
    host_function: ClassVar[Callable[..., Array]]

    def _reduce_axes(self, x: Array, axes: Shape) -> Array:
        raise NotImplementedError

    def _compute_gradient(self, gradient: Array, output: Array, x: Array, axes: Shape) -> Array:
        raise NotImplementedError

    def get_axes(self, rank: int, axes: Array | None) -> Shape:
        if axes is None or not axes.size:
            return () if self.noop_with_empty_axes else tuple(range(rank))
        return normalize_axis_tuple(to_integers(axes), rank)

    def compute(self, x: Array, axes: Array | None = None) -> Array:
        reduced = self.get_axes(x.ndim, axes)
        if x.size:
            result = self._reduce_axes(x, reduced)
        else:
            result = kernels.fill(kernels.empty(_collapse_axes(x, reduced), x), self.empty_value)
        return result if self.keepdims else result.squeeze(reduced)

    def evaluate(self, *inputs: Array) -> Array:
        x = inputs[0]
        axes = inputs[1] if len(inputs) > 1 else None
        if not x.size:
            return self.compute(x.astype(np.float64), axes)
        reduced = self.get_axes(x.ndim, axes)
        return type(self).host_function(x, axis=reduced, keepdims=bool(self.keepdims))

    def backpropagate(
        self, gradient: Array, output: Array, x: Array, axes: Array | None = None
    ) -> Gradients:
        if not x.size:
            return []
        reduced = self.get_axes(x.ndim, axes)
        shape = _collapse_axes(x, reduced)
        arrays = kernels.reshape(gradient, shape), kernels.reshape(output, shape)
        return [self._compute_gradient(*arrays, x, reduced)]


def _collapse_axes(x: Array, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


@register_operator
class ReduceSum(Reduction):
    host_function = np.sum

    def _reduce_axes(self, x: Array, axes: Shape) -> Array:
        return kernels.reduce_sum(x, axes)

    def _compute_gradient(self, gradient: Array, output: Array, x: Array, axes: Shape) -> Array:
        return kernels.copy(gradient, kernels.empty_like(x))


@register_operator
class ReduceMean(Reduction):
    host_function = np.mean
    needs_truncation = True
    empty_value = math.nan

    def _reduce_axes(self, x: Array, axes: Shape) -> Array:
        total = kernels.reduce_sum(x, axes)
        return kernels.divide(total, x.size // total.size)

    def _compute_gradient(self, gradient: Array, output: Array, x: Array, axes: Shape) -> Array:
        return kernels.multiply(gradient, gradient.size / x.size, out=kernels.empty_like(x))


@register_operator
class ReduceL2(Reduction):
    is_host_evaluable = False
    needs_truncation = True

    def _reduce_axes(self, x: Array, axes: Shape) -> Array:
        return _take_square_root(kernels.multiply.sum(x, x, axis=axes))

    def _compute_gradient(self, gradient: Array, output: Array, x: Array, axes: Shape) -> Array:
        return _compute_norm_gradient(gradient, x, output)


@register_operator
class ReduceMax(Reduction):
    """Equal extrema share the gradient evenly."""

    host_function: ClassVar[Callable[..., Array]] = np.max
    empty_value = -math.inf

    def _reduce_axes(self, x: Array, axes: Shape) -> Array:
        return kernels.reduce_max(x, axes)

    def _compute_gradient(self, gradient: Array, output: Array, x: Array, axes: Shape) -> Array:
        count = _multiply_if_equal.sum(x, output, 1.0, axis=axes)
        return _multiply_if_equal(x, output, kernels.divide(gradient, count))


@register_operator
class ReduceMin(ReduceMax):
    host_function = np.min
    empty_value = math.inf

    def _reduce_axes(self, x: Array, axes: Shape) -> Array:
        return kernels.multiply(kernels.multiply.max(x, -1.0, axis=axes), -1.0)


@register_operator
class ReduceProd(Reduction):
    host_function = np.prod
    empty_value = 1.0

    def _merge_axes(self, x: Array, axes: Shape) -> Array:
        """`x` as a matrix whose first axis is the reduced ones."""
        moved = np.moveaxis(x, axes, range(len(axes)))
        return kernels.reshape(moved, (math.prod(moved.shape[: len(axes)]), -1))

    def _reduce_axes(self, x: Array, axes: Shape) -> Array:
        products = _scan_rows(self._merge_axes(x, axes), kernels.multiply)
        return kernels.reshape(products[-1], _collapse_axes(x, axes))

    def _compute_gradient(self, gradient: Array, output: Array, x: Array, axes: Shape) -> Array:
        rows = self._merge_axes(x, axes)
        before = _shift_rows(_scan_rows(rows, kernels.multiply), 1.0)
        after = _shift_rows(_scan_rows(rows[::-1], kernels.multiply), 1.0)[::-1]
        shape = np.moveaxis(x, axes, range(len(axes))).shape
        others = kernels.reshape(kernels.multiply(before, after), shape)
        return kernels.multiply(np.moveaxis(others, range(len(axes)), axes), gradient)


def _scan_rows(x: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """The cumulative sums or products along the first axis, in a logarithmic number of passes."""
    distance = 1
    while distance < len(x):
        x = kernels.concatenate([x[:distance], combine(x[distance:], x[:-distance])], 0)
        distance *= 2
    return x


def _shift_rows(x: Array, first_value: float) -> Array:
    return kernels.pad(x, [(1, 0)] + [(0, 0)] * (x.ndim - 1), first_value)[:-1]


@register_operator
class CumSum(Operator):
    exclusive: int = 0
    reverse: int = 0
    host_inputs = (1,)
    is_host_evaluable = False

    def compute(self, x: Array, axis: Array) -> Array:
        direction = -1 if self.reverse else 1
        sums = _scan_rows(np.moveaxis(x, to_integer(axis), 0)[::direction], kernels.add)
        sums = _shift_rows(sums, 0.0) if self.exclusive else sums
        return np.moveaxis(sums[::direction], 0, to_integer(axis))

    def backpropagate(self, gradient: Array, output: Array, x: Array, axis: Array) -> Gradients:
        return [CumSum(self.exclusive, not self.reverse).compute(gradient, axis)]


@register_operator
class ArgMax(Operator):
    axis: int = 0
    keepdims: int = 1
    select_last_index: int = 0
    is_host_evaluable = False
    sign: ClassVar[float] = 1.0

    def compute(self, x: Array) -> Array:
        axis = normalize_axis_index(self.axis, x.ndim)
        direction = 1.0 if self.select_last_index else -1.0
        positions = direction * np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
        maximum = kernels.multiply.max(x, self.sign, axis=axis)
        best = _select_position.max(
            x, self.sign, maximum, kernels.constant(positions, x), axis=axis
        )
        indices = kernels.multiply(best, direction)
        return indices if self.keepdims else indices.squeeze(axis)

    def infer_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        return np.dtype(np.int64)


@register_operator
class ArgMin(ArgMax):
    sign = -1.0
