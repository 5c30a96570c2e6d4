"""Losses that require the labelled classes to outscore the others by a margin."""

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, formula, invalidate_trace, namespace, to_host

from .. import kernels
from ..core.checks import validate_float
from ..core.criterion import KernelCriterion
from ..core.targets import find_vector_axis, reshape_target, validate_labels
from .base import (
    AlignedLabels,
    ClassificationCriterion,
    Operand,
    select_label,
    validate_class_weights,
)
from .margins import hinge, hinge_derivative

__all__ = ["MultiLabelMarginCriterion", "MultiMarginCriterion"]

# Up to this many classes, comparing all pairs is faster than gathering the labelled classes.
_MAX_DENSE_CLASS_COUNT = 48


def _compute_class_scale(criterion: KernelCriterion, input: Array, class_count: int) -> float:
    """1 / C, and with `sizeAverage` 1 / (N * C)."""
    return 1 / max(input.size if criterion.sizeAverage else class_count, 1)


@formula
def _compute_violation(
    x: Array,
    label: Array,
    classes: Array,
    label_score: Array,
    weight: Array | float,
    scale: float,
    margin: float,
    is_squared: bool,
    is_derivative: bool,
) -> Array:
    z = margin - label_score + x
    if is_derivative:
        value = 2 * hinge(z) if is_squared else hinge_derivative(z)
    else:
        value = hinge(z) ** 2 if is_squared else hinge(z)
    return np.where(classes == label, 0, scale * weight * value)


@formula
def _set_label_gradient(gradient: Array, row_sum: Array, label: Array, classes: Array) -> Array:
    return np.where(classes == label, -row_sum, gradient)


class MultiMarginCriterion(ClassificationCriterion):
    """weights[t] * sum(max(0, margin - x[t] + x[c])^p) / C, over all classes c except the label t.

    The input is scores, (C,) or (N, C), and `p` is 1 or 2. The loss of a batch is the mean over its
    samples, or without `sizeAverage` their sum; it is divided by C in both cases.
    """

    replayable = True

    def __init__(
        self,
        p: int = 1,
        weights: ArrayLike | None = None,
        margin: float = 1,
        sizeAverage: bool = True,
    ) -> None:
        super().__init__(sizeAverage)
        if p not in (1, 2):
            raise ValueError(f"{type(self).__name__}: p must be 1 or 2, got {p!r}")
        self.p = int(p)
        self.margin = validate_float(self, "margin", margin)
        self.weights = validate_class_weights(self, weights)

    def loss(self, input: Array, target: Array) -> Array:
        aligned = self._align_labels(input, target)
        return _compute_violation.sum(*self._prepare_operands(input, aligned), False)

    def gradient(self, input: Array, target: Array) -> Array:
        aligned = self._align_labels(input, target)
        gradient = _compute_violation(*self._prepare_operands(input, aligned), True)
        row_sum = kernels.reduce_sum(gradient, aligned.class_axis)
        return _set_label_gradient(gradient, row_sum, aligned.labels, aligned.classes, out=gradient)

    def _prepare_operands(self, input: Array, aligned: AlignedLabels) -> tuple[Operand, ...]:
        axis, labels, classes, weights = aligned
        label_scores = select_label.sum(input, labels, classes, axis=axis)
        if self.weights is not None:
            weights = select_label.sum(weights, labels, classes, axis=axis)
        scale = _compute_class_scale(self, input, input.shape[axis])
        return input, labels, classes, label_scores, weights, scale, self.margin, bool(self.p == 2)


@formula
def _compute_pair_violation(
    label_score: Array,
    label_count: Array,
    other_score: Array,
    other_count: Array,
    scale: float,
    is_derivative: bool,
) -> Array:
    z = 1 - label_score + other_score
    value = hinge_derivative(z) if is_derivative else hinge(z)
    return np.where((label_count > 0) & (other_count == 0), scale * label_count * value, 0)


class MultiLabelMarginCriterion(KernelCriterion):
    """sum(max(0, 1 - x[t] + x[c])) / C, over a sample's labels t and the other classes c.

    The input is scores, (C,) or (N, C). The target has the same shape: each row lists the sample's
    labels, terminated by -1. The loss of a batch is the mean over its samples, or without
    `sizeAverage` their sum.
    """

    replayable = True

    def checkedTarget(self, input: Array, target: object) -> Array:
        """How often each sample lists each class, (N, C)."""
        class_count = input.shape[find_vector_axis(input.shape, input)]
        label_lists = to_host(reshape_target(target, input.shape)).reshape(-1, class_count)
        is_listed = np.logical_and.accumulate(label_lists != -1, axis=1)
        labels = label_lists[is_listed]
        validate_labels(labels, labels.shape, class_count)
        flat_indices = np.nonzero(is_listed)[0] * class_count + labels.astype(int)
        return np.bincount(flat_indices, minlength=label_lists.size).reshape(label_lists.shape)

    def loss(self, input: Array, target: Array) -> Array:
        _, operands = self._prepare_operands(input, target)
        return _compute_pair_violation.sum(*operands, False)

    def gradient(self, input: Array, target: Array) -> Array:
        label_indices, operands = self._prepare_operands(input, target)
        gradient = _compute_pair_violation.sum(*operands, True, axis=1)[:, 0]
        label_gradient = _compute_pair_violation.sum(*operands, True, axis=2)[:, :, 0]
        if label_indices is None:
            gradient = kernels.subtract(gradient, label_gradient)
        else:
            gradient = kernels.contiguous(gradient)
            label_gradient = kernels.reshape(label_gradient, (-1, 1))
            kernels.add_rows(gradient.reshape(-1, 1), label_indices, label_gradient, -1.0)
        return kernels.reshape(gradient, input.shape)

    def _prepare_operands(
        self, input: Array, counts: Array
    ) -> tuple[Array | None, tuple[Operand, ...]]:
        """The indices of the gathered labels, if any, and the operands of the pair formula.

        The operands have the labels on axis 1 and all classes on axis 2.
        """
        scores = kernels.reshape(input, counts.shape)
        sample_count, class_count = scores.shape
        label_indices = None
        label_scores = scores
        label_counts = counts
        if class_count > _MAX_DENSE_CLASS_COUNT and sample_count:
            invalidate_trace()
            xp = namespace(scores)
            max_label_count = max(int((counts > 0).sum(axis=1).max()), 1)
            columns = xp.argsort(counts == 0, kind="stable")[:, :max_label_count]
            label_indices = (xp.arange(sample_count)[:, None] * class_count + columns).ravel()
            flat_scores = kernels.reshape(scores, (-1, 1))
            label_scores = kernels.take_rows(flat_scores, label_indices).reshape(columns.shape)
            label_counts = counts.take(label_indices).reshape(columns.shape)
        return label_indices, (
            label_scores[:, :, None],
            label_counts[:, :, None],
            scores[:, None],
            counts[:, None],
            _compute_class_scale(self, scores, class_count),
        )
