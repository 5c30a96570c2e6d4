"""Weighted sums of criterions."""

from collections.abc import Iterable
from typing import Any, Self

from ..core.arrays import sum_trees
from ..core.checks import expect_table, validate_float
from ..core.criterion import Criterion, scale_tree
from ..trees import ArrayTree
from .nesting import call_with_error_prefix, validate_criterion

__all__ = ["MultiCriterion", "ParallelCriterion"]


class WeightedSum(Criterion):
    """The base of losses that sum `criterions`, each multiplied by its entry of `weights`."""

    def __init__(self) -> None:
        self.criterions: list[Criterion] = []
        self.weights: list[float] = []

    def add(self, criterion: Criterion, weight: float = 1) -> Self:
        """Add `weight` times `criterion`. Returns self, so that calls can be chained."""
        criterion = validate_criterion(self, criterion)
        weight = validate_float(self, "weight", weight)
        self.criterions = [*self.criterions, criterion]
        self.weights = [*self.weights, weight]
        return self

    @property
    def batchReduction(self) -> str | None:
        reductions = {criterion.batchReduction for criterion in self.criterions}
        return reductions.pop() if len(reductions) == 1 else None

    def updateOutput(self, input: ArrayTree, target: object = None) -> float:
        self.output = self._combine_losses(self._call_criterions("forward", input, target))
        return self.output

    def updateGradInput(self, input: ArrayTree, target: object = None) -> ArrayTree:
        self.gradInput = self._combine_gradients(self._call_criterions("backward", input, target))
        return self.gradInput

    def sumOverSamples(self, input: ArrayTree, target: object) -> tuple[float, ArrayTree]:
        results = self._call_criterions("sumOverSamples", self._convert_input(input), target)
        losses, gradients = zip(*results, strict=True)
        return self._combine_losses(losses), self._combine_gradients(gradients)

    def _split_arguments(
        self, input: ArrayTree, target: object
    ) -> Iterable[tuple[ArrayTree, object]]:
        """The input and the target of each criterion."""
        raise NotImplementedError

    def _merge_gradients(self, gradients: list[ArrayTree]) -> ArrayTree:
        """The gradient of the input, from the weighted gradient of each criterion."""
        raise NotImplementedError

    def _call_criterions(self, method_name: str, input: ArrayTree, target: object) -> list[Any]:
        name = type(self).__name__
        if not self.criterions:
            raise ValueError(f"{name}: it contains no criterion; call add(criterion) first")
        arguments = call_with_error_prefix(f"{name}: ", self._split_arguments, input, target)
        return [
            call_with_error_prefix(f"{name}[{index}] ", getattr(criterion, method_name), *pair)
            for index, (criterion, pair) in enumerate(zip(self.criterions, arguments, strict=True))
        ]

    def _combine_losses(self, losses: Iterable[float]) -> float:
        return sum(float(weight) * loss for loss, weight in zip(losses, self.weights, strict=True))

    def _combine_gradients(self, gradients: Iterable[ArrayTree]) -> ArrayTree:
        pairs = zip(gradients, self.weights, strict=True)
        weighted = [scale_tree(gradient, float(weight)) for gradient, weight in pairs]
        return self._merge_gradients(weighted)


class MultiCriterion(WeightedSum):
    """`sum(weights[i] * criterions[i](x, target))`: several losses of the same input and target."""

    def _split_arguments(
        self, input: ArrayTree, target: object
    ) -> Iterable[tuple[ArrayTree, object]]:
        return [(input, target)] * len(self.criterions)

    def _merge_gradients(self, gradients: list[ArrayTree]) -> ArrayTree:
        return sum_trees(gradients)


class ParallelCriterion(WeightedSum):
    """`sum(weights[i] * criterions[i](x[i], target[i]))`, for lists of inputs and of targets.

    With `repeatTarget`, every criterion receives the same target.
    """

    repeatTarget = False

    def __init__(self, repeatTarget: bool = False) -> None:
        super().__init__()
        self.repeatTarget = bool(repeatTarget)

    def _split_arguments(self, input: ArrayTree, target: Any) -> Iterable[tuple[ArrayTree, object]]:
        count = len(self.criterions)
        expect_table(input, count)
        targets = [target] * count if self.repeatTarget or target is None else target
        call_with_error_prefix("for the target, ", expect_table, targets, count)
        return zip(input, targets, strict=True)

    def _merge_gradients(self, gradients: list[ArrayTree]) -> ArrayTree:
        return gradients
