"""The steps of an expression graph, each with its forward and its backward computation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optim.runtime import Array, Shape, formula, namespace
from optim.runtime.formula import as_tuple

from .. import kernels
from ..core.call import Call
from .formulas import Program, get_gradient_formula, get_output_formula, is_differentiable

type BasicIndex = tuple[int | slice, ...]


class SliceGradient(NamedTuple):
    """A gradient that is zero outside `selection`."""

    selection: BasicIndex
    values: Array


type Gradients = Sequence[Array | SliceGradient | None]


class Operation:
    """A function of arrays. It holds no array itself: `forward` returns what `backward` needs."""

    selects_elements = True
    """Whether each output element is a copy of an input element, so that booleans stay so."""

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        """The output, and the state for `backward`."""
        raise NotImplementedError

    def backward(self, state: Any, gradient: Array, needed: Sequence[bool]) -> Gradients:
        """The gradient of each input that is `needed`. None stands for zero."""
        raise NotImplementedError


def _find_broadcast_axes(shape: Shape, full_shape: Shape) -> Shape:
    padded_shape = (1,) * (len(full_shape) - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(padded_shape) if size != full_shape[axis])


class Elementwise(Operation):
    """A program on arrays and numbers, summed over `summed_axes`, which keep size 1."""

    def __init__(self, program: Program, shape: Shape, summed_axes: Shape = ()) -> None:
        self.program = program
        self.shape = shape
        self.summed_axes = summed_axes

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        compute = get_output_formula(self.program)
        if self.summed_axes:
            return compute.sum(*inputs, axis=self.summed_axes), inputs
        return compute(*inputs), inputs

    def backward(
        self, state: Sequence[Array], gradient: Array, needed: Sequence[bool]
    ) -> Gradients:
        # One formula serves all operands that broadcast along the same axes.
        groups: dict[Shape, list[int]] = {}
        for position, operand in enumerate(state):
            if needed[position] and is_differentiable(self.program, position):
                axes = _find_broadcast_axes(operand.shape, self.shape)
                groups.setdefault(axes, []).append(position)
        gradients: list[Array | None] = [None] * len(state)
        for axes, positions in groups.items():
            compute = get_gradient_formula(self.program, tuple(positions))
            operands = *state, gradient
            results = compute.sum(*operands, axis=axes) if axes else compute(*operands)
            for position, result in zip(positions, as_tuple(results), strict=True):
                gradients[position] = kernels.reshape(result, state[position].shape)
        return gradients


_mark_maximum = formula(lambda x, maximum: np.where(x == maximum, 1.0, 0.0))
_maximum_gradient = formula(lambda x, maximum, g, count: np.where(x < maximum, 0.0, g / count))


class Maximum(Operation):
    """The maximum over `axes`, which keep size 1. Tied elements share the gradient equally."""

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        maximum = kernels.reduce_max(inputs[0], self.axes)
        return maximum, (inputs[0], maximum)

    def backward(
        self, state: Sequence[Array], gradient: Array, needed: Sequence[bool]
    ) -> Gradients:
        return [_maximum_gradient(*state, gradient, _mark_maximum.sum(*state, axis=self.axes))]


class Reshape(Operation):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        return kernels.reshape(inputs[0], self.shape), inputs[0].shape

    def backward(self, state: Shape, gradient: Array, needed: Sequence[bool]) -> Gradients:
        return [kernels.reshape(gradient, state)]


class Transpose(Operation):
    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        return inputs[0].transpose(self.axes), None

    def backward(self, state: None, gradient: Array, needed: Sequence[bool]) -> Gradients:
        return [gradient.transpose(tuple(map(self.axes.index, range(len(self.axes)))))]


class Broadcast(Operation):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        # A copy, since a consumer may take the output's memory order from its strides.
        return kernels.copy(inputs[0], kernels.empty(self.shape, inputs[0])), inputs[0].shape

    def backward(self, state: Shape, gradient: Array, needed: Sequence[bool]) -> Gradients:
        total = kernels.reduce_sum(gradient, _find_broadcast_axes(state, self.shape))
        return [kernels.reshape(total, state)]


def select_view(array: Array, selection: BasicIndex) -> Array:
    """`array[selection]`, as a view even if it is a single element."""
    return array[(*selection, ...)]


class Slice(Operation):
    """Basic indexing, with one entry for each axis."""

    def __init__(self, selection: BasicIndex) -> None:
        self.selection = selection

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        return select_view(inputs[0], self.selection), None

    def backward(self, state: None, gradient: Array, needed: Sequence[bool]) -> Gradients:
        return [SliceGradient(self.selection, gradient)]


class Concatenate(Operation):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        return kernels.concatenate(inputs, self.axis), [part.shape[self.axis] for part in inputs]

    def backward(self, state: list[int], gradient: Array, needed: Sequence[bool]) -> Gradients:
        leading = (slice(None),) * self.axis
        stops = np.cumsum(state).tolist()
        return [
            gradient[(*leading, slice(stop - size, stop))]
            for size, stop in zip(state, stops, strict=True)
        ]


class MatrixProduct(Operation):
    """(M, K) by (K, N), or (B, M, K) by (B, K, N)."""

    selects_elements = False

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        return kernels.matmul(inputs[0], inputs[1]), inputs

    def backward(
        self, state: Sequence[Array], gradient: Array, needed: Sequence[bool]
    ) -> Gradients:
        left, right = state
        return [
            kernels.matmul(gradient, right.swapaxes(-1, -2)) if needed[0] else None,
            kernels.matmul(left.swapaxes(-1, -2), gradient) if needed[1] else None,
        ]


def describe_invalid_index(values: Array, count: int) -> str | None:
    """The error message for the first value that is no index into `count` elements, if any."""
    is_valid = (values >= -count) & (values < count) & (namespace(values).rint(values) == values)
    if is_valid.all():
        return None
    return (
        f"got the index {values[~is_valid][0]:g} for an axis of size {count}, "
        f"but it must be an integer from {-count} to {count - 1}"
    )


def validate_indices(values: Array, count: int) -> Array:
    """`values` as a vector of int64. A replay checks them too."""
    vector = kernels.reshape(values, (values.size,))
    return kernels.as_indices(vector, -count, count, describe_invalid_index, count)


class TakeRows(Operation):
    """table[indices], for a table of (R, D) and a vector of non-negative indices."""

    def forward(self, *inputs: Array) -> tuple[Array, object]:
        table, values = inputs
        indices = validate_indices(values, len(table))
        return kernels.take_rows(table, indices), (table.shape, indices)

    def backward(
        self, state: tuple[Shape, Array], gradient: Array, needed: Sequence[bool]
    ) -> Gradients:
        if not needed[0]:
            return [None, None]
        shape, indices = state
        total = kernels.zeros(shape, gradient)
        kernels.add_rows(total, indices, gradient)
        return [total, None]


class Step(NamedTuple):
    """One evaluated operation or child call. `inputs` and `outputs` are the indices of values.

    A child call has no `operation`, and its `state` is the `Call`.
    """

    operation: Operation | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    state: Call | object
