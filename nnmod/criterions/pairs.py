"""Losses of a pair of arrays, for ranking and metric learning."""

from typing import Any, ClassVar

import numpy as np

from optim.runtime import Array, Formula, Shape, formula

from .. import kernels
from ..core.checks import expect_arrays, validate_float
from ..core.criterion import KernelCriterion, scale_tree
from ..core.targets import drop_unit_axes, find_vector_axis, validate_signs
from ..layers.activation.functions import sigmoid, softplus
from ..layers.table.products import compute_cosine_gradients, compute_cosine_terms
from ..trees import ArrayTree, Table, iter_leaves
from .base import Operand, compute_scale
from .margins import (
    SIMILAR_PAIR,
    compute_embedding_derivative,
    compute_embedding_loss,
    hinge,
    hinge_derivative,
)

__all__ = [
    "CosineEmbeddingCriterion",
    "DistanceRatioCriterion",
    "L1HingeEmbeddingCriterion",
    "MarginRankingCriterion",
]


class PairCriterion(KernelCriterion):
    """The base of losses of [a, b], whose shapes may differ only by axes of size 1."""

    takes = "table"
    replayable = True
    margin = 0.0

    def loss(self, input: Table, target: ArrayTree) -> Array:
        a, b = input
        return self._compute_loss(a, kernels.reshape(b, a.shape), target)

    def gradient(self, input: Table, target: ArrayTree) -> Table:
        a, b = input
        gradient_a, gradient_b = self._compute_gradients(a, kernels.reshape(b, a.shape), target)
        return [gradient_a, kernels.reshape(gradient_b, b.shape)]

    def _compute_loss(self, a: Array, b: Array, target: Any) -> Array:
        raise NotImplementedError

    def _compute_gradients(self, a: Array, b: Array, target: Any) -> tuple[Array, Array]:
        raise NotImplementedError


def _validate_pair(input: Table) -> Shape:
    """The shape of the first array of the pair `input`."""
    expect_arrays(input, 2)
    a, b = input
    if a.shape != b.shape and drop_unit_axes(a.shape) != drop_unit_axes(b.shape):
        raise ValueError(f"expected two arrays of one shape, got {a.shape} and {b.shape}")
    return a.shape


def _pair_with_negation(gradient: Array) -> tuple[Array, Array]:
    """The gradients of a and b for a function of a - b."""
    return gradient, -gradient


def _get_leading_size(shape: Shape) -> int:
    """The size of the first axis that is not of size 1, or 1."""
    return next((size for size in shape if size != 1), 1)


class RankingCriterion(PairCriterion):
    """The base of losses that sum `loss_formula(a, b, target, scale, margin)` over the elements.

    Torch7 averages these over the first axis only. The relation between the loss of a batch and
    those of its samples therefore depends on their shape, and no `batchReduction` describes it.
    """

    loss_formula: ClassVar[Formula]
    gradient_formula: ClassVar[Formula]

    @property
    def batchReduction(self) -> str | None:
        return None if self.sizeAverage else "sum"

    def sumOverSamples(self, input: ArrayTree, target: object) -> tuple[float, ArrayTree]:
        loss, gradient = self(input, target)
        shape = next(iter_leaves(gradient)).shape
        factor = _get_leading_size(shape) / _get_leading_size(shape[1:]) if self.sizeAverage else 1
        return loss * factor, scale_tree(gradient, factor)

    def _compute_loss(self, a: Array, b: Array, target: Array | None) -> Array:
        scale = compute_scale(self, _get_leading_size(a.shape))
        return self.loss_formula.sum(a, b, target, scale, self.margin)

    def _compute_gradients(self, a: Array, b: Array, target: Array | None) -> tuple[Array, Array]:
        scale = compute_scale(self, _get_leading_size(a.shape))
        return self.gradient_formula(a, b, target, scale, self.margin)


@formula
def _compute_ranking_gradients(
    a: Array, b: Array, y: Array, scale: float, margin: float
) -> tuple[Array, Array]:
    return _pair_with_negation(-scale * y * hinge_derivative(margin - y * (a - b), 1))


class MarginRankingCriterion(RankingCriterion):
    """sum(max(0, margin - y * (a - b))) / N, for scores [a, b] and targets y, each (N,).

    y is 1 where a should rank higher, and -1 where b should. Without `sizeAverage` there is no
    divisor.
    """

    loss_formula = formula(lambda a, b, y, scale, margin: scale * hinge(margin - y * (a - b)))
    gradient_formula = _compute_ranking_gradients

    def __init__(self, margin: float = 1, sizeAverage: bool = True) -> None:
        super().__init__(sizeAverage)
        self.margin = validate_float(self, "margin", margin)

    def checkedTarget(self, input: Table, target: object) -> Array:
        return validate_signs(target, _validate_pair(input), "a first input that ranks higher")


class DistanceRatioCriterion(RankingCriterion):
    """sum(-log(exp(-a) / (exp(-a) + exp(-b)))) / N, for [a, b], each (N,). It needs no target.

    a is the distances between similar samples, and b those between dissimilar ones (Hoffer and
    Ailon, "Deep metric learning using triplet network"). Without `sizeAverage` there is no divisor.
    """

    loss_formula = formula(lambda a, b, _, scale, margin: scale * softplus(a - b))
    gradient_formula = formula(
        lambda a, b, _, scale, margin: _pair_with_negation(scale * sigmoid(a - b))
    )

    def checkedTarget(self, input: Table, target: object) -> None:
        _validate_pair(input)


@formula
def _compute_cosine_loss(cosine: Array, y: Array, scale: float, margin: float) -> Array:
    return scale * np.where(y > 0, 1 - cosine, hinge(cosine - margin))


@formula
def _compute_cosine_derivative(cosine: Array, y: Array, scale: float, margin: float) -> Array:
    return scale * np.where(y > 0, -1, hinge_derivative(cosine - margin))


class CosineEmbeddingCriterion(PairCriterion):
    """1 - cos(a, b) where the target is 1, and max(0, cos(a, b) - margin) where it is -1.

    The input is [a, b], each (D,) or (N, D). The loss of a batch is the mean over its pairs, or
    without `sizeAverage` their sum.
    """

    def __init__(self, margin: float = 0, sizeAverage: bool = True) -> None:
        super().__init__(sizeAverage)
        self.margin = validate_float(self, "margin", margin)

    def checkedTarget(self, input: Table, target: object) -> Array:
        shape = _validate_pair(input)
        axis = find_vector_axis(shape, target)
        return validate_signs(target, shape[:axis] + shape[axis + 1 :], SIMILAR_PAIR)

    def _prepare_operands(self, cosine: Array, target: Array) -> tuple[Operand, ...]:
        y = kernels.reshape(target, cosine.shape)
        return cosine, y, compute_scale(self, y.size), self.margin

    def _compute_loss(self, a: Array, b: Array, target: Array) -> Array:
        cosine, *_ = compute_cosine_terms(a, b, find_vector_axis(a.shape, target))
        return _compute_cosine_loss.sum(*self._prepare_operands(cosine, target))

    def _compute_gradients(self, a: Array, b: Array, target: Array) -> tuple[Array, Array]:
        cosine, *inverse_norms = compute_cosine_terms(a, b, find_vector_axis(a.shape, target))
        derivative = _compute_cosine_derivative(*self._prepare_operands(cosine, target))
        return compute_cosine_gradients(a, b, derivative, cosine, *inverse_norms)


@formula
def _compute_absolute_difference(a: Array, b: Array) -> Array:
    return abs(a - b)


@formula
def _select_distance(row_distance: Array, total_distance: Array, is_single_pair: Array) -> Array:
    return np.where(is_single_pair > 0, total_distance, row_distance)


@formula
def _compute_l1_loss(
    distance: Array, y: Array, is_single_pair: Array, scale: float, margin: float, row_count: int
) -> Array:
    row_scale = np.where(is_single_pair > 0, 1 / row_count, scale)
    return row_scale * compute_embedding_loss(distance, y, margin)


@formula
def _compute_l1_gradients(
    a: Array,
    b: Array,
    distance: Array,
    y: Array,
    is_single_pair: Array,
    scale: float,
    margin: float,
) -> tuple[Array, Array]:
    row_scale = np.where(is_single_pair > 0, 1, scale)
    derivative = row_scale * compute_embedding_derivative(distance, y, margin)
    return _pair_with_negation(derivative * np.sign(a - b))


class L1HingeEmbeddingCriterion(PairCriterion):
    """d = sum(|a - b|) where the target is 1, and max(0, margin - d) where it is -1.

    With one target, [a, b] is one pair of any shape. With N targets, the first axis is the batch,
    and the loss is the mean over its pairs, or without `sizeAverage` their sum.
    """

    def __init__(self, margin: float = 1, sizeAverage: bool = True) -> None:
        super().__init__(sizeAverage)
        self.margin = validate_float(self, "margin", margin)

    def checkedTarget(self, input: Table, target: Any) -> Table:
        """A sign per row, and whether all rows form one pair. One traced graph serves both."""
        row_count = _get_leading_size(_validate_pair(input))
        is_single_pair = np.size(target) == 1
        signs = validate_signs(target, (1 if is_single_pair else row_count, 1), SIMILAR_PAIR)
        return [signs.repeat(row_count, axis=0) if is_single_pair else signs, is_single_pair]

    def _prepare_operands(self, a: Array, b: Array, target: Table) -> tuple[Operand, ...]:
        y, is_single_pair = target
        row_count = y.shape[0]
        a, b = (kernels.reshape(x, (row_count, x.size // max(row_count, 1))) for x in (a, b))
        row_distances = _compute_absolute_difference.sum(a, b, axis=1)
        total_distance = kernels.reduce_sum(row_distances)
        distances = _select_distance(row_distances, total_distance, is_single_pair)
        return a, b, distances, y, is_single_pair, compute_scale(self, row_count), self.margin

    def _compute_loss(self, a: Array, b: Array, target: Table) -> Array:
        _, _, *operands = self._prepare_operands(a, b, target)
        return _compute_l1_loss.sum(*operands, max(target[0].shape[0], 1))

    def _compute_gradients(self, a: Array, b: Array, target: Table) -> tuple[Array, Array]:
        gradient_a, gradient_b = _compute_l1_gradients(*self._prepare_operands(a, b, target))
        return kernels.reshape(gradient_a, a.shape), kernels.reshape(gradient_b, a.shape)
