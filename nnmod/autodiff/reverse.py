"""Reverse-mode differentiation of an evaluated expression graph."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from optim.runtime import Array, Shape

from .. import kernels
from ..core.call import Call
from ..trees import iter_leaves, map_arrays
from .graph import MAX_FUSED_ARRAYS, ExpressionGraph
from .operations import Gradients, MatrixProduct, SliceGradient, Step, select_view


class Evaluation(NamedTuple):
    """What the backward pass needs from a forward pass. The integers are value indices."""

    steps: list[Step]
    shapes: list[Shape]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: dict[int, int]
    """For each parameter's value index, its position in `parameters()`."""

    @classmethod
    def from_graph(
        cls,
        graph: ExpressionGraph,
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        parameters: dict[int, int],
    ) -> Evaluation:
        shapes = [getattr(value, "shape", ()) for value in graph.values]
        return cls(graph.steps, shapes, inputs, outputs, parameters)

    def count_multiply_adds(self) -> int:
        """Those of the matrix products, without the children's."""
        return sum(
            math.prod(self.shapes[step.inputs[0]]) * self.shapes[step.inputs[1]][-1]
            for step in self.steps
            if isinstance(step.operation, MatrixProduct)
        )


class ReversePass:
    """Computes the gradients of the values `sources`. Children accumulate with `scale`."""

    def __init__(
        self, evaluation: Evaluation, sources: Collection[int], scale: float | None, like: Array
    ) -> None:
        self._evaluation = evaluation
        self._scale = scale
        self._like = like
        self._terms: dict[int, list[Array | SliceGradient]] = {}
        self._needed = set(sources)
        for step in evaluation.steps:
            may_accumulate = step.operation is None and scale is not None
            if may_accumulate or not self._needed.isdisjoint(step.inputs):
                self._needed.update(step.outputs)

    def propagate_gradients(self, gradOutput: object) -> None:
        self._add_terms(self._evaluation.outputs, list(iter_leaves(gradOutput)))
        for operation, inputs, outputs, state in reversed(self._evaluation.steps):
            if not any(map(self.has_gradient, outputs)):
                continue
            needed = [index in self._needed for index in inputs]
            if operation is not None:
                gradients = operation.backward(state, self.pop_gradient(outputs[0]), needed)
            else:
                assert isinstance(state, Call)
                gradient_tree = self.pop_gradients(outputs, state.output)
                gradInput = state.backward(gradient_tree, self._scale, any(needed))
                gradients = list(iter_leaves(gradInput))
            self._add_terms(inputs, gradients)

    def _add_terms(self, indices: Iterable[int], gradients: Gradients) -> None:
        for index, gradient in zip(indices, gradients, strict=False):
            if gradient is not None and index in self._needed:
                self._terms.setdefault(index, []).append(gradient)

    def has_gradient(self, index: int) -> bool:
        return index in self._terms

    def pop_gradient(self, index: int) -> Array:
        """The sum of a value's gradient terms. All slices of a value share one array."""
        terms = self._terms.pop(index, [])
        slices = [term for term in terms if isinstance(term, SliceGradient)]
        arrays = [term for term in terms if not isinstance(term, SliceGradient)]
        if slices or not arrays:
            total = kernels.zeros(self._evaluation.shapes[index], self._like)
            for selection, values in slices:
                kernels.add_scaled(select_view(total, selection), values)
            arrays.append(total)
        while len(arrays) > 1:
            arrays[-MAX_FUSED_ARRAYS:] = [kernels.add(*arrays[-MAX_FUSED_ARRAYS:])]
        return kernels.convert_like(arrays[0], self._like)

    def pop_gradients(self, indices: Iterable[int], structure: object) -> Any:
        """The gradients of the values `indices`, as a tree like `structure`."""
        remaining = iter(indices)
        return map_arrays(lambda _: self.pop_gradient(next(remaining)), structure)
