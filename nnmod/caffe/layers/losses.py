"""Losses and Accuracy. They are layers in Caffe, so they are modules from a table to a scalar."""

import math

import numpy as np

from optim.runtime import Array, Shape, formula, to_host

from ... import kernels
from ...core.module import Module
from ...core.targets import validate_labels
from ...criterions.base import select_label
from ...layers.activation.functions import sigmoid
from ...layers.activation.softmax import compute_softmax_terms
from ...trees import ArrayTree, Table

type Operands = tuple[Array, ...]

# Caffe's bounds on the argument of the logarithm.
_MAX_SOFTMAX_LOSS = -math.log(np.finfo(np.float32).tiny)
_MIN_PROBABILITY = 1e-20

_divide_by_count = formula(lambda total, count: total / np.maximum(count, 1))
_apply_mask = formula(lambda x, mask: np.where(mask == 0, 0, x * mask))


@formula
def _compute_label_mask(label: Array, ignored: float, class_count: float) -> Array:
    """1, or 0 for an ignored label, or NaN for an invalid one, because a kernel cannot raise."""
    is_valid = (label >= 0) & (label < class_count) & (np.floor(label) == label)
    return np.where(label == ignored, 0, np.where(is_valid, 1, np.nan))


class Loss(Module):
    """The base of losses: the sum of the unmasked terms, divided by a count.

    `normalization` selects the count: all terms ("FULL"), the unmasked terms ("VALID"), the
    samples ("BATCH_SIZE"), or 1 ("NONE"). Only the first input has a gradient.
    """

    takes = "table"
    replayable = True
    normalization = "BATCH_SIZE"
    ignoreLabel: int | None = None

    def validate_shapes(self, shapes: list[Shape]) -> None:
        """Raise ValueError if the loss cannot take inputs of these shapes."""
        _expect_same_size(shapes[0], shapes[1])

    def _prepare_operands(self, input: Table) -> tuple[Array, Operands]:
        """The mask of the terms, with the samples on its first axis, and the operands."""
        raise NotImplementedError

    def _compute_terms(self, operands: Operands) -> Array:
        raise NotImplementedError

    def _compute_gradient(self, operands: Operands) -> Array:
        """The gradient of the sum of all terms with respect to the first input."""
        raise NotImplementedError

    def _get_ignored_label(self) -> float:
        return math.nan if self.ignoreLabel is None else self.ignoreLabel

    def updateOutput(self, input: Table) -> ArrayTree:
        mask, operands = self._prepare_operands(input)
        static_counts = {"FULL": mask.size, "BATCH_SIZE": len(mask), "NONE": 1}
        count = static_counts.get(self.normalization) or kernels.reduce_sum(mask)
        terms = self._compute_terms(operands)
        self._saved = mask, operands, count, terms
        self.output = _divide_by_count(_apply_mask.sum(terms, mask), count).reshape(())
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        mask, operands, count, _ = self._saved
        factors = _divide_by_count(kernels.multiply(mask, gradOutput), count)
        gradient = _apply_mask(self._compute_gradient(operands), factors)
        self.gradInput = [
            kernels.reshape(gradient, input[0].shape),
            *map(kernels.zeros_like, input[1:]),
        ]
        return self.gradInput


class ClassLoss(Loss):
    """The base of losses of [scores, labels]. If `axis` is None, each sample is flattened.

    The operands start with the scores, the labels and the class indices, which broadcast to
    (samples, classes, positions). An invalid label makes the output NaN; see `validate_labels`.
    """

    axis: int | None = None

    def validate_shapes(self, shapes: list[Shape]) -> None:
        self._get_score_layout(shapes[0], shapes[1])

    def validate_labels(self, scores: Array, labels: Array) -> None:
        """Raise ValueError if a label is neither a class index nor `ignoreLabel`."""
        class_count = self._get_score_layout(scores.shape, labels.shape)[1]
        validate_labels(to_host(labels).reshape(-1), (labels.size,), class_count, self.ignoreLabel)

    def _get_score_layout(self, score_shape: Shape, label_shape: Shape) -> Shape:
        """The shape of the scores as (samples, classes, positions)."""
        start, stop = (1, len(score_shape)) if self.axis is None else (self.axis, self.axis + 1)
        sample_count = math.prod(score_shape[:start])
        position_count = math.prod(score_shape[stop:])
        if math.prod(label_shape) != sample_count * position_count:
            raise ValueError(
                f"scores of {score_shape} need {sample_count * position_count} labels, one per "
                f"prediction, but got {label_shape}. For several labels per sample, use "
                "SigmoidCrossEntropyLoss"
            )
        return sample_count, math.prod(score_shape[start:stop]), position_count

    def _prepare_operands(self, input: Table) -> tuple[Array, Operands]:
        layout = self._get_score_layout(input[0].shape, input[1].shape)
        sample_count, class_count, position_count = layout
        scores = kernels.reshape(input[0], layout)
        labels = kernels.reshape(input[1], (sample_count, 1, position_count))
        classes = kernels.constant(np.arange(class_count), scores)[:, None]
        mask = _compute_label_mask(labels, self._get_ignored_label(), class_count)
        return mask, (scores, labels, classes, *self._prepare_extra_operands(scores, input))

    def _prepare_extra_operands(self, scores: Array, input: Table) -> Operands:
        return ()


@formula
def _softmax_loss(x: Array, maximum: Array, total: Array) -> Array:
    return np.minimum(maximum - x + np.log(total), _MAX_SOFTMAX_LOSS)


@formula
def _softmax_loss_gradient(
    x: Array, label: Array, classes: Array, maximum: Array, total: Array
) -> Array:
    return np.exp(x - maximum) / total - np.where(classes == label, 1, 0)


class SoftmaxWithLoss(ClassLoss):
    """-log softmax(x)[label], capped at about 87.3 as in Caffe. The gradient is not capped."""

    def __init__(self, axis: int, normalization: str, ignoreLabel: int | None) -> None:
        self.axis = axis
        self.normalization = normalization
        self.ignoreLabel = ignoreLabel

    def _prepare_extra_operands(self, scores: Array, input: Table) -> Operands:
        return compute_softmax_terms(scores, 1)

    def _compute_terms(self, operands: Operands) -> Array:
        scores, labels, classes, maximum, total = operands
        return _softmax_loss(select_label.sum(scores, labels, classes, axis=1), maximum, total)

    def _compute_gradient(self, operands: Operands) -> Array:
        return _softmax_loss_gradient(*operands)


@formula
def _infogain_loss(x: Array, row: Array, maximum: Array, total: Array) -> Array:
    return -row * np.maximum(x - maximum - np.log(total), math.log(_MIN_PROBABILITY))


@formula
def _infogain_gradient(x: Array, row: Array, maximum: Array, total: Array, row_sum: Array) -> Array:
    return np.exp(x - maximum) / total * row_sum - row


class InfogainLoss(ClassLoss):
    """-sum(H[label, c] * log softmax(x)[c]). H is the third input if any, or else `matrix`."""

    matrix: Array | None = None

    def __init__(self, axis: int, normalization: str, ignoreLabel: int | None) -> None:
        self.axis = axis
        self.normalization = normalization
        self.ignoreLabel = ignoreLabel

    def _prepare_extra_operands(self, scores: Array, input: Table) -> Operands:
        class_count = scores.shape[1]
        matrix = input[2] if self.matrix is None else self.matrix
        matrix = kernels.reshape(matrix, (class_count, class_count, 1))
        labels = kernels.reshape(input[1], (len(scores), 1, 1, -1))
        classes = kernels.constant(np.arange(class_count), scores)[:, None, None]
        rows = select_label.sum(matrix, labels, classes, axis=1)[:, 0]
        return rows, *compute_softmax_terms(scores, 1)

    def _compute_terms(self, operands: Operands) -> Array:
        scores, _, _, rows, maximum, total = operands
        return _infogain_loss.sum(scores, rows, maximum, total, axis=1)

    def _compute_gradient(self, operands: Operands) -> Array:
        scores, _, _, rows, maximum, total = operands
        return _infogain_gradient(scores, rows, maximum, total, kernels.reduce_sum(rows, 1))


_negative_log = formula(lambda p: -np.log(np.maximum(p, _MIN_PROBABILITY)))


@formula
def _negative_log_gradient(p: Array, label: Array, classes: Array) -> Array:
    return np.where(classes == label, -1 / np.maximum(p, _MIN_PROBABILITY), 0)


class MultinomialLogisticLoss(ClassLoss):
    """-log p[label], for probabilities p."""

    def _compute_terms(self, operands: Operands) -> Array:
        return _negative_log(select_label.sum(*operands, axis=1))

    def _compute_gradient(self, operands: Operands) -> Array:
        return _negative_log_gradient(*operands)


@formula
def _hinge_loss(x: Array, label: Array, classes: Array, squared: bool) -> Array:
    violation = np.maximum(1 + np.where(classes == label, -1, 1) * x, 0)
    return violation**2 if squared else violation


@formula
def _hinge_gradient(x: Array, label: Array, classes: Array, squared: bool) -> Array:
    sign = np.where(classes == label, -1, 1)
    violation = np.maximum(1 + sign * x, 0)
    return sign * (2 * violation if squared else np.sign(violation))


class HingeLoss(ClassLoss):
    """The sum of max(0, 1 - x[label]) and of max(0, 1 + x[c]) for the other classes.

    With `squared`, each term is squared.
    """

    def __init__(self, squared: bool) -> None:
        self.squared = squared

    def _compute_terms(self, operands: Operands) -> Array:
        return _hinge_loss(*operands, self.squared)

    def _compute_gradient(self, operands: Operands) -> Array:
        return _hinge_gradient(*operands, self.squared)


@formula
def _rank_contribution(x: Array, label_score: Array) -> Array:
    """Sums to the label's rank, from 1. A NaN score makes the rank infinite."""
    return np.where(np.isnan(x), np.inf, np.where(x < label_score, 0, 1))


_is_within_top_k = formula(lambda rank, top_k: np.where(rank <= top_k, 1, 0))
_select_class = formula(lambda x, mask, label, classes: np.where(classes == label, x * mask, 0))


class Accuracy(ClassLoss):
    """The fraction of labels that are among the `top_k` highest scores.

    A tie counts against the label, and a prediction with a NaN score is an error. With `perClass`,
    the output is a table that also has the accuracy of each class. The gradient is zero.
    """

    replayable = True
    normalization = "VALID"

    def __init__(self, axis: int, ignoreLabel: int | None, top_k: int, perClass: bool) -> None:
        self.axis = axis
        self.ignoreLabel = ignoreLabel
        self.top_k = top_k
        self.perClass = perClass

    def _compute_terms(self, operands: Operands) -> Array:
        scores, labels, classes = operands
        label_scores = select_label.sum(scores, labels, classes, axis=1)
        return _is_within_top_k(_rank_contribution.sum(scores, label_scores, axis=1), self.top_k)

    def updateOutput(self, input: Table) -> ArrayTree:
        accuracy = super().updateOutput(input)
        if self.perClass:
            mask, (_, labels, classes), _, is_correct = self._saved
            correct_counts = _select_class.sum(is_correct, mask, labels, classes, axis=(0, 2))
            label_counts = _select_class.sum(1.0, mask, labels, classes, axis=(0, 2))
            self.output = [accuracy, _divide_by_count(correct_counts, label_counts).reshape(-1)]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: ArrayTree) -> list[Array]:
        self.gradInput = [kernels.zeros_like(array) for array in input]
        return self.gradInput


def _expect_same_size(first: Shape, second: Shape) -> None:
    if first[:1] != second[:1] or math.prod(first) != math.prod(second):
        raise ValueError(
            f"the bottoms need the same batch size and element count, got {first} and {second}"
        )


def _flatten_pair(input: Table) -> tuple[Array, Array]:
    """The first two inputs as (N, D)."""
    first, second = input[:2]
    _expect_same_size(first.shape, second.shape)
    shape = (len(first) if first.ndim else 1, -1)
    return kernels.reshape(first, shape), kernels.reshape(second, shape)


_compute_target_mask = formula(lambda target, ignored: np.where(target == ignored, 0, 1))
_sigmoid_loss = formula(lambda x, t: np.maximum(x, 0) - x * t + np.log1p(np.exp(-abs(x))))
_sigmoid_loss_gradient = formula(lambda x, t: sigmoid(x) - t)


class SigmoidCrossEntropyLoss(Loss):
    """-t log sigmoid(x) - (1 - t) log(1 - sigmoid(x)), for [x, t] of the same size."""

    def __init__(self, normalization: str, ignoreLabel: int | None) -> None:
        self.normalization = normalization
        self.ignoreLabel = ignoreLabel

    def _prepare_operands(self, input: Table) -> tuple[Array, Operands]:
        scores, targets = _flatten_pair(input)
        return _compute_target_mask(targets, self._get_ignored_label()), (scores, targets)

    def _compute_terms(self, operands: Operands) -> Array:
        return _sigmoid_loss(*operands)

    def _compute_gradient(self, operands: Operands) -> Array:
        return _sigmoid_loss_gradient(*operands)


_half_square = formula(lambda difference: difference**2 / 2)


class EuclideanLoss(Loss):
    """sum((a - b)^2) / (2 N), for [a, b] of the same size. Both inputs have a gradient."""

    replayable = True

    def _prepare_operands(self, input: Table) -> tuple[Array, Operands]:
        difference = kernels.subtract(*_flatten_pair(input))
        return kernels.constant(np.ones((len(difference), 1)), difference), (difference,)

    def _compute_terms(self, operands: Operands) -> Array:
        (difference,) = operands
        return _half_square(difference)

    def _compute_gradient(self, operands: Operands) -> Array:
        (difference,) = operands
        return difference

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        first, _, *others = super().updateGradInput(input, gradOutput)
        second = kernels.reshape(kernels.multiply(first, -1), input[1].shape)
        self.gradInput = [first, second, *others]
        return self.gradInput


@formula
def _contrastive_loss(
    half_square: Array, similar: Array, margin: float, legacy: bool
) -> tuple[Array, Array]:
    """A pair's loss, from half its squared distance, and the factor on a - b in its gradient."""
    distance = np.sqrt(2 * half_square)
    violation = np.maximum(margin - (2 * half_square if legacy else distance), 0)
    loss = violation if legacy else violation**2
    slope = np.sign(violation) if legacy else violation / (distance + 1e-4)
    is_similar = abs(similar) >= 1
    return np.where(is_similar, half_square, loss / 2), np.where(is_similar, 1, -slope)


class ContrastiveLoss(EuclideanLoss):
    """For [a, b, similar] with d = |a - b|: d^2 / 2 if similar, else max(margin - d, 0)^2 / 2.

    With `legacy`, the loss of a dissimilar pair is max(margin - d^2, 0) / 2.
    """

    def __init__(self, margin: float, legacy: bool) -> None:
        self.margin = margin
        self.legacy = legacy

    def validate_shapes(self, shapes: list[Shape]) -> None:
        _expect_same_size(shapes[0][:1], shapes[2])
        super().validate_shapes(shapes)

    def _prepare_operands(self, input: Table) -> tuple[Array, Operands]:
        mask, (difference,) = super()._prepare_operands(input)
        half_square = _half_square.sum(difference, axis=1)
        similar = kernels.reshape(input[2], mask.shape)
        losses, factors = _contrastive_loss(half_square, similar, self.margin, self.legacy)
        return mask, (difference, losses, factors)

    def _compute_terms(self, operands: Operands) -> Array:
        _, losses, _ = operands
        return losses

    def _compute_gradient(self, operands: Operands) -> Array:
        difference, _, factors = operands
        return kernels.multiply(difference, factors)
