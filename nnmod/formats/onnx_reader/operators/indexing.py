"""Operators that select elements by index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from optim.runtime import Array, formula, invalidate_trace, namespace

from .... import kernels
from ....layers.axes import replace_axis, select_along_axis
from ....layers.rows import checked_indices, sum_by_index
from .base import Gradients, Operator, register_operator, to_integer, to_integers, validate_size

_wrap_index = formula(lambda index, size: np.where(index < 0, index + size, index))
# ONNX leaves repeated indices undefined.
_replace_by_mean = formula(lambda x, total, count: np.where(count > 0, total / count, x))
_add_offset = formula(lambda offset, index, stride: offset + index * stride)


def take_along_axis(x: Array, indices: Array, axis: int) -> Array:
    """`np.take` for a vector of valid int64 indices."""
    validate_size(shape := replace_axis(x.shape, axis, len(indices)))
    table_shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return kernels.reshape(kernels.take_rows(kernels.reshape(x, table_shape), indices), shape)


def scatter_along_axis(gradient: Array, indices: Array, axis: int, size: int) -> Array:
    """The gradient of `take_along_axis` for an axis of `size` elements."""
    shape = gradient.shape
    rows_shape = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    sums = sum_by_index(kernels.reshape(gradient, rows_shape), indices, size)
    return kernels.reshape(sums, replace_axis(shape, axis, size))


def upload_array(values: Array, like: Array) -> Array:
    """Host values, in their own dtype, on the device of `like`."""
    return namespace(like).asarray(np.array(values, order="C"))


def _normalize_indices(indices: Array, size: int) -> Array:
    """Validated indices counted from the start, as float64, which formulas take."""
    validated = checked_indices(indices, 2 * size, -size)
    floats = kernels.empty(indices.shape, indices, dtype=np.float64)
    return _wrap_index(kernels.copy(validated, floats), size)


class Gathering(Operator):
    """The base of operators that take indices along one axis of a reshaped input."""

    integer_inputs = (0, 1)

    def _locate_elements(
        self, x: Array, indices: Array
    ) -> tuple[Sequence[int], int, Array, Sequence[int]]:
        """The shape to view `x` in, its axis to index, the indices there, and the output shape."""
        raise NotImplementedError

    def compute(self, x: Array, indices: Array) -> Array:
        shape, axis, offsets, output_shape = self._locate_elements(x, indices)
        positions = checked_indices(kernels.reshape(offsets, (-1,)), shape[axis])
        result = take_along_axis(kernels.reshape(x, shape), positions, axis)
        return kernels.reshape(result, output_shape)

    def backpropagate(self, gradient: Array, output: Array, x: Array, indices: Array) -> Gradients:
        return [self.scatter_values(gradient, x, indices)]

    def scatter_values(self, values: Array, x: Array, indices: Array) -> Array:
        """The transpose of `compute`: zeros like `x`, with each value added at its index."""
        shape, axis, offsets, _ = self._locate_elements(x, indices)
        positions = checked_indices(kernels.reshape(offsets, (-1,)), shape[axis])
        rows = kernels.reshape(values, replace_axis(tuple(shape), axis, len(positions)))
        return kernels.reshape(scatter_along_axis(rows, positions, axis, shape[axis]), x.shape)


@register_operator
class Gather(Gathering):
    axis: int = 0

    def _locate_elements(
        self, x: Array, indices: Array
    ) -> tuple[Sequence[int], int, Array, Sequence[int]]:
        axis = normalize_axis_index(self.axis, x.ndim)
        offsets = _normalize_indices(kernels.reshape(indices, (-1,)), x.shape[axis])
        return x.shape, axis, offsets, replace_axis(x.shape, axis, *indices.shape)

    def evaluate(self, *inputs: Array) -> Array:
        x, indices = inputs
        validate_size(replace_axis(x.shape, normalize_axis_index(self.axis, x.ndim), indices.size))
        return np.take(x, indices, self.axis)


@register_operator
class GatherElements(Gathering):
    axis: int = 0

    def _locate_elements(
        self, x: Array, indices: Array
    ) -> tuple[Sequence[int], int, Array, Sequence[int]]:
        axis = normalize_axis_index(self.axis, x.ndim)
        extents = replace_axis(indices.shape, axis, 1)
        if indices.ndim != x.ndim or any(map(int.__gt__, extents, x.shape)):
            raise ValueError(f"indices of shape {indices.shape} do not fit an input of {x.shape}")
        starts = np.ravel_multi_index(tuple(np.indices(extents)), x.shape).astype(np.float64)
        offsets = _add_offset(
            upload_array(starts, x),
            _normalize_indices(indices, x.shape[axis]),
            math.prod(x.shape[axis + 1 :]),
        )
        return (x.size,), 0, offsets, indices.shape


@register_operator
class GatherND(Gathering):
    batch_dims: int = 0

    def _locate_elements(
        self, x: Array, indices: Array
    ) -> tuple[Sequence[int], int, Array, Sequence[int]]:
        batch_shape = x.shape[: self.batch_dims]
        stop = self.batch_dims + indices.shape[-1]
        if not self.batch_dims < stop <= x.ndim or indices.shape[: self.batch_dims] != batch_shape:
            raise ValueError(f"indices of shape {indices.shape} do not fit an input of {x.shape}")
        tuples = kernels.reshape(indices, (math.prod(batch_shape), -1, indices.shape[-1]))
        offsets = upload_array(np.arange(len(tuples), dtype=np.float64)[:, None], x)
        for column, size in enumerate(x.shape[self.batch_dims : stop]):
            offsets = _add_offset(_normalize_indices(tuples[..., column], size), offsets, size)
        shape = math.prod(x.shape[:stop]), math.prod(x.shape[stop:])
        return shape, 0, offsets, indices.shape[:-1] + x.shape[stop:]


@register_operator
class Pad(Operator):
    mode: str = "constant"
    host_inputs = (1, 2, 3)

    def __post_init__(self) -> None:
        if self.mode not in ("constant", "reflect", "edge", "wrap"):
            raise ValueError(f"mode is {self.mode!r}, which is not supported")

    def get_amounts(self, rank: int, pads: Array, axes: Array | None) -> list[tuple[int, int]]:
        """(before, after) for every axis. A negative amount removes elements."""
        padded_axes = range(rank) if axes is None else to_integers(axes)
        amounts = [(0, 0)] * rank
        pairs = pads.reshape(2, -1).T
        for axis, (before, after) in zip(padded_axes, map(to_integers, pairs), strict=True):
            amounts[axis] = before, after
        return amounts

    def _get_source_indices(self, x: Array, axis: int, before: int, after: int) -> Array:
        indices = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        mode: Any = self.mode
        return upload_array(np.pad(indices, (max(before, 0), max(after, 0)), mode), x)

    def compute(
        self, x: Array, pads: Array, value: Array | None = None, axes: Array | None = None
    ) -> Array:
        amounts = self.get_amounts(x.ndim, pads, axes)
        validate_size(
            [n + max(a, 0) + max(b, 0) for n, (a, b) in zip(x.shape, amounts, strict=True)]
        )
        if self.mode == "constant":
            return pad_or_crop(x, amounts, 0.0 if value is None else value.item())
        for axis, pair in enumerate(amounts):
            if any(pair):
                x = take_along_axis(x, self._get_source_indices(x, axis, *pair), axis)
        return x

    def backpropagate(
        self,
        gradient: Array,
        output: Array,
        x: Array,
        pads: Array,
        value: Array | None = None,
        axes: Array | None = None,
    ) -> Gradients:
        amounts = self.get_amounts(x.ndim, pads, axes)
        if self.mode == "constant":
            return [pad_or_crop(gradient, [(-before, -after) for before, after in amounts], 0.0)]
        for axis, pair in enumerate(amounts):
            if any(pair):
                indices = self._get_source_indices(x, axis, *pair)
                gradient = scatter_along_axis(gradient, indices, axis, x.shape[axis])
        return [gradient]


def pad_or_crop(x: Array, amounts: Sequence[tuple[int, int]], value: float) -> Array:
    x = kernels.pad(x, [(max(before, 0), max(after, 0)) for before, after in amounts], value * 1.0)
    for axis, (before, after) in enumerate(amounts):
        x = select_along_axis(x, axis, slice(max(-before, 0), min(after, 0) or None))
    return x


class Scattering(Operator):
    """The base of operators that write or add `updates` to `x`: the transpose of gathering."""

    reduction: str
    integer_inputs = (1,)
    is_host_evaluable = False

    def __post_init__(self) -> None:
        if self.reduction not in ("none", "add"):
            raise ValueError(f"reduction is {self.reduction!r}, which is not supported")

    def _create_gathering(self) -> Gathering:
        raise NotImplementedError

    def _sum_updates(self, x: Array, indices: Array, updates: Array) -> Array:
        gathering = self._create_gathering()
        if updates.shape != (expected := tuple(gathering._locate_elements(x, indices)[3])):
            raise ValueError(f"expected updates of shape {expected}, got {updates.shape}")
        return gathering.scatter_values(updates, x, indices)

    def _count_updates(self, x: Array, indices: Array, updates: Array) -> Array:
        return self._sum_updates(x, indices, kernels.fill(kernels.empty_like(updates), 1.0))

    def compute(self, x: Array, indices: Array, updates: Array) -> Array:
        sums = self._sum_updates(x, indices, updates)
        if self.reduction == "add":
            return kernels.add(x, sums)
        return _replace_by_mean(x, sums, self._count_updates(x, indices, updates))

    def backpropagate(
        self, gradient: Array, output: Array, x: Array, indices: Array, updates: Array
    ) -> Gradients:
        gather = self._create_gathering().compute
        if self.reduction == "add":
            return gradient, None, gather(gradient, indices)
        counts = self._count_updates(x, indices, updates)
        means = _replace_by_mean(0.0, gradient, counts)
        return _replace_by_mean(gradient, 0.0, counts), None, gather(means, indices)


@register_operator
class ScatterElements(Scattering):
    axis: int = 0
    reduction: str = "none"

    def _create_gathering(self) -> Gathering:
        return GatherElements(self.axis)


@register_operator
class ScatterND(Scattering):
    reduction: str = "none"

    def _create_gathering(self) -> Gathering:
        return GatherND()


@register_operator
class TopK(Operator):
    """The operator's second output, the indices. No kernel sorts, so it runs in Python."""

    axis: int = -1
    largest: int = 1
    sorted: int = 1  # 0 permits any order
    host_inputs = (1,)
    integer_inputs = (0,)

    def compute(self, x: Array, k: Array) -> Array:
        axis = normalize_axis_index(self.axis, x.ndim)
        if not 0 <= (count := to_integer(k)) <= x.shape[axis]:
            raise ValueError(f"k is {count}, but axis {axis} has {x.shape[axis]} elements")
        invalidate_trace()
        keys = (-x if x.dtype.kind == "f" else ~x) if self.largest else x
        order = namespace(x).argsort(keys, axis, kind="stable").astype(np.int64, copy=False)
        return select_along_axis(order, axis, slice(count))

    def infer_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        return np.dtype(np.int64)
