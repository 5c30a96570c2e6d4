"""The negative log-likelihood of class labels, which count from 0."""

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, formula

from .. import kernels
from ..core.checks import expect_shape
from ..core.targets import find_vector_axis
from ..layers.axes import validate_optional_integer
from .base import ClassificationCriterion, Operand, compute_scale, validate_class_weights

__all__ = ["ClassNLLCriterion", "SpatialClassNLLCriterion"]

_IMAGE_HINT = (
    "; for images (N, C, H, W), use SpatialClassNLLCriterion after SpatialLogSoftMax. "
    "CrossEntropyCriterion takes the scores of both, without a final LogSoftMax"
)


@formula
def select_weight(label: Array, classes: Array, weights: Array, ignored_label: float) -> Array:
    return np.where((classes == label) & (label != ignored_label), weights, 0)


@formula
def normalize_weight(weight: Array, total_weight: Array) -> Array:
    return np.where(total_weight == 0, 0, weight / total_weight)


@formula
def _compute_nll(
    x: Array, label: Array, classes: Array, scale: Array, maximum: Array | None, exp_sum: Array
) -> Array:
    """With `maximum` and `exp_sum`, x is a score; without them, a log-probability."""
    log_probability = x if maximum is None else x - maximum - np.log(exp_sum)
    # A product would give NaN where another class or an ignored sample has -inf.
    return np.where((classes == label) & (scale != 0), -scale * log_probability, 0)


@formula
def _compute_nll_gradient(
    x: Array, label: Array, classes: Array, scale: Array, maximum: Array | None, exp_sum: Array
) -> Array:
    gradient = np.where(classes == label, -scale, 0)
    return gradient if maximum is None else gradient + scale * np.exp(x - maximum) / exp_sum


class ClassNLLCriterion(ClassificationCriterion):
    """-sum(weights[t] * x[t]) / sum(weights[t]) over the samples' labels t.

    The input is log-probabilities, (C,) or (N, C), and the target is a label per sample. Without
    `sizeAverage` there is no divisor. Samples with the label `ignoreIndex` have a weight of 0.
    """

    _takes_log_probabilities = True

    replayable = True

    def __init__(
        self,
        weights: ArrayLike | None = None,
        sizeAverage: bool = True,
        ignoreIndex: int | None = None,
    ) -> None:
        super().__init__(sizeAverage)
        self.weights = validate_class_weights(self, weights)
        self.ignoreIndex = validate_optional_integer(self, "ignoreIndex", ignoreIndex, None)

    @property
    def _shares_divisor(self) -> bool:
        return self.sizeAverage and not (self.weights is None and self.ignoreIndex is None)

    def loss(self, input: Array, target: Array) -> Array:
        return _compute_nll.sum(*self._prepare_operands(input, target))

    def gradient(self, input: Array, target: Array) -> Array:
        return _compute_nll_gradient(*self._prepare_operands(input, target))

    def _find_class_axis(self, input: Array, target: object) -> int:
        return find_vector_axis(input.shape, target, _IMAGE_HINT)

    def _compute_normalizer(self, input: Array, axis: int) -> tuple[Operand, Operand]:
        """The softmax's maximum and sum of exponentials; None if `input` is already normalized."""
        return None, None

    def _prepare_operands(self, input: Array, target: Array) -> tuple[Operand, ...]:
        axis, labels, classes, weights = self._align_labels(input, target)
        scale: Operand
        if self.weights is None and self.ignoreIndex is None:
            scale = compute_scale(self, labels.size)
        else:
            ignored_label = np.nan if self.ignoreIndex is None else self.ignoreIndex
            scale = sample_weights = select_weight.sum(
                labels, classes, weights, ignored_label, axis=axis
            )
            if self.sizeAverage:
                scale = normalize_weight(sample_weights, kernels.reduce_sum(sample_weights))
        return input, labels, classes, scale, *self._compute_normalizer(input, axis)


class SpatialClassNLLCriterion(ClassNLLCriterion):
    """ClassNLLCriterion with every pixel as a sample.

    The input is log-probabilities, (C, H, W) or (N, C, H, W), and the target is labels, (H, W) or
    (N, H, W).
    """

    def _find_class_axis(self, input: Array, target: object) -> int:
        if input.ndim not in (3, 4):
            expect_shape(input, ("C", "H", "W"), ("N", "C", "H", "W"))
        return input.ndim - 3
