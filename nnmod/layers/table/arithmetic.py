"""Layers that combine the arrays of a table elementwise."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from optim.runtime import Array, Formula, formula

from ... import kernels
from ...core.arrays import sum_trees
from ...core.checks import expect_array, expect_arrays, expect_shape, expect_table, validate_axis
from ...core.module import Module
from ...trees import ArrayTree, Table, is_table
from ..axes import insert_unit_axis, select_along_axis, validate_optional_integer
from ..broadcasting import reduce_to_shape

__all__ = [
    "CAddTable",
    "CAddTensorTable",
    "CDivTable",
    "CMaxTable",
    "CMinTable",
    "CMulTable",
    "CSubTable",
    "MixtureTable",
]

# The time to compile a kernel grows faster than its operand count.
MAX_SUM_OPERANDS = 16


def sum_in_groups(terms: Sequence[ArrayTree]) -> ArrayTree:
    """The sum of one or more trees from left to right, in time linear in their number."""
    total = terms[0]
    for start in range(1, len(terms), MAX_SUM_OPERANDS - 1):
        total = sum_trees([total, *terms[start : start + MAX_SUM_OPERANDS - 1]])
    return total


def expect_equal_shapes(table: Table, length: int | None = None) -> None:
    """Require a list of arrays of one shape."""
    expect_table(table, length)
    for entry in table:
        expect_array(entry)
        if entry.shape != table[0].shape:
            expect_shape(entry, table[0].shape, hint="all entries must have the same shape")


def expect_broadcastable(table: Table, length: int | None = None) -> None:
    """Require a list of arrays whose shapes broadcast by NumPy's rules."""
    expect_arrays(table, length)
    shapes = list(dict.fromkeys(entry.shape for entry in table))
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"all entries must have the same shape, or shapes that broadcast; got {shapes}"
        ) from None


class CAddTable(Module):
    """y = x[0] + x[1] + ..., for arrays that broadcast. `inplace` is only a hint."""

    takes = "table"
    replayable = True

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def updateOutput(self, input: list[Array]) -> Array:
        expect_broadcastable(input)
        self.output = sum_in_groups(input)
        return self.output

    def updateGradInput(self, input: list[Array], gradOutput: Array) -> list[Array]:
        self.gradInput = [reduce_to_shape(gradOutput, entry.shape) for entry in input]
        return self.gradInput


class CAddTensorTable(Module):
    """From [a, [b0, b1, ...]] to [a + b0, a + b1, ...], for arrays of one shape."""

    takes = "table"
    replayable = True

    def updateOutput(self, input: Table) -> list[Array]:
        expect_table(input, 2)
        expect_table(input[1])
        expect_equal_shapes([input[0], *input[1]])
        self.output = [kernels.add(input[0], term) for term in input[1]]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: list[Array]) -> Table:
        self.gradInput = [sum_in_groups(gradOutput), list(gradOutput)]
        return self.gradInput


class ElementwiseTable(Module):
    """The base of layers that compute `function(*x)` from a list of arrays that broadcast.

    `gradient(gradOutput, *x)` returns the gradients of all of them.
    """

    takes = "table"
    replayable = True
    operand_count: ClassVar[int | None] = None  # None accepts any number
    function: ClassVar[Formula]
    gradient: ClassVar[Formula]

    def updateOutput(self, input: list[Array]) -> Array:
        expect_broadcastable(input, self.operand_count)
        self.output = self.function(*input)
        return self.output

    def updateGradInput(self, input: list[Array], gradOutput: Array) -> list[Array]:
        pairs = zip(self.gradient(gradOutput, *input), input, strict=True)
        self.gradInput = [reduce_to_shape(gradient, entry.shape) for gradient, entry in pairs]
        return self.gradInput


class CSubTable(ElementwiseTable):
    """y = x[0] - x[1], for two arrays that broadcast."""

    operand_count = 2
    function = formula(lambda a, b: a - b)
    gradient = formula(lambda grad, a, b: (grad, -grad))


class CDivTable(ElementwiseTable):
    """y = x[0] / x[1], for two arrays that broadcast."""

    operand_count = 2
    function = formula(lambda a, b: a / b)
    gradient = formula(lambda grad, a, b: (grad / b, -(grad / b) * (a / b)))


def _compute_product_gradients(grad: Array, *factors: Array) -> tuple[Array, ...]:
    # Uses prefix and suffix products, since dividing the product by a factor would fail at zero.
    prefixes = itertools.accumulate(factors[:-1], operator.mul, initial=grad)
    suffixes = list(itertools.accumulate(factors[:0:-1], operator.mul, initial=1))
    return tuple(map(operator.mul, prefixes, suffixes[::-1]))


class CMulTable(ElementwiseTable):
    """y = x[0] * x[1] * ..., for arrays that broadcast."""

    function = formula(lambda *factors: math.prod(factors[1:], start=factors[0]))
    gradient = formula(_compute_product_gradients)


def _route_gradient(selected: Array, grad: Array, entries: tuple[Array, ...]) -> tuple[Array, ...]:
    """The first entry that equals `selected`, or is NaN, gets `grad`. The others get zero."""
    gradients = []
    for entry in entries:
        is_selected = (entry == selected) | np.isnan(entry)
        gradients.append(np.where(is_selected, grad, 0))
        grad = np.where(is_selected, 0, grad)
    return tuple(gradients)


class CMaxTable(ElementwiseTable):
    """y = max(x[0], x[1], ...), for arrays that broadcast. A tie selects the first."""

    function = formula(lambda *x: functools.reduce(np.maximum, x))
    gradient = formula(lambda grad, *x: _route_gradient(functools.reduce(np.maximum, x), grad, x))


class CMinTable(ElementwiseTable):
    """y = min(x[0], x[1], ...), for arrays that broadcast. A tie selects the first."""

    function = formula(lambda *x: functools.reduce(np.minimum, x))
    gradient = formula(lambda grad, *x: _route_gradient(functools.reduce(np.minimum, x), grad, x))


@formula
def _add_product(total: Array, a: Array, b: Array) -> Array:
    return total + a * b


class MixtureTable(Module):
    """y = sum(gater[e] * experts[e]) over the experts e, from [gater, experts].

    `gater` is (E,), or (N, E) for a batch. `experts` is a list of E arrays of the output's shape,
    or one array that has them along axis `dim`, by default the same axis as in `gater`.
    """

    takes = "table"
    replayable = True
    dim: int | None = None

    def __init__(self, dim: int | None = None) -> None:
        self.dim = validate_optional_integer(self, "dim", dim, None)

    def _align_gater(self, input: Table) -> tuple[Array, int]:
        """A view of the gater that broadcasts to the stacked experts, and the experts' axis."""
        expect_table(input, 2)
        gater, experts = input
        expect_array(gater)
        expect_shape(gater, ("E",), ("N", "E"))
        batch_rank = gater.ndim - 1
        if is_table(experts):
            expect_equal_shapes(experts)
            axis = batch_rank
            shape = (*experts[0].shape[:axis], len(experts), *experts[0].shape[axis:])
        else:
            axis = validate_axis(batch_rank if self.dim is None else self.dim, experts.ndim)
            shape = experts.shape
        if axis < batch_rank or (*shape[:batch_rank], *shape[axis : axis + 1]) != gater.shape:
            raise ValueError(
                f"a gater of shape {gater.shape} does not fit the experts, "
                f"which are stacked along axis {axis} of {shape}"
            )
        index = (slice(None) if i < batch_rank or i == axis else None for i in range(len(shape)))
        return gater[tuple(index)], axis

    def updateOutput(self, input: Table) -> Array:
        gates, axis = self._align_gater(input)
        if is_table(experts := input[1]):
            output = kernels.multiply(select_along_axis(gates, axis, 0), experts[0])
            for index, expert in enumerate(experts[1:], 1):
                _add_product(output, select_along_axis(gates, axis, index), expert, out=output)
        else:
            output = select_along_axis(kernels.multiply.sum(gates, experts, axis=axis), axis, 0)
        self.output = output
        return output

    def updateGradInput(self, input: Table, gradOutput: Array) -> Table:
        gater, experts = input
        gates, axis = self._align_gater(input)
        grad = insert_unit_axis(gradOutput, axis)
        feature_axes = tuple(i for i in range(gater.ndim - 1, gates.ndim) if i != axis)

        def compute_gate_gradient(stacked_experts: Array) -> Array:
            if not feature_axes:
                return kernels.multiply(grad, stacked_experts)
            return kernels.multiply.sum(grad, stacked_experts, axis=feature_axes)

        if is_table(experts):
            parts = [compute_gate_gradient(insert_unit_axis(expert, axis)) for expert in experts]
            grad_gater = kernels.concatenate(parts, axis)
            grad_experts = [
                kernels.multiply(select_along_axis(gates, axis, index), gradOutput)
                for index in range(len(experts))
            ]
        else:
            grad_gater = compute_gate_gradient(experts)
            grad_experts = kernels.multiply(gates, grad)
        self.gradInput = [kernels.reshape(grad_gater, gater.shape), grad_experts]
        return self.gradInput
