"""The cross-entropy between the softmax of scores and labels or class probabilities."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, Shape, formula, invalidate_trace, on_gpu, to_host
from optim.runtime.cuda.driver import get_device_id

from .. import kernels
from ..core.axes import AxisRoles, is_batched, run_batched
from ..core.checks import validate_axis, validate_float
from ..core.targets import (
    convert_target,
    drop_unit_axes,
    find_vector_axis,
    get_validator,
    validate_labels,
    validate_probabilities,
)
from ..kernels.conditions import Condition
from ..layers.activation.softmax import compute_softmax_terms
from ..layers.axes import validate_optional_integer
from ..trees import ArrayTree
from .base import Operand, compute_scale
from .likelihood import ClassNLLCriterion, normalize_weight, select_weight

__all__ = ["CrossEntropyCriterion"]

_SUM_TOLERANCE = 1e-2  # probabilities that were stored as bfloat16 pass


@formula
def _weight_labels(
    label: Array,
    classes: Array,
    weights: Array | float,
    ignored_label: float,
    scale: Array | float,
    smoothing: float,
    class_count: float,
) -> Array:
    probability = np.where(classes == label, 1 - smoothing, 0) + smoothing / class_count
    return np.where(label == ignored_label, 0, scale * weights * probability)


@formula
def _weight_probabilities(
    target: Array, weights: Array | float, scale: float, smoothing: float, class_count: float
) -> Array:
    return scale * weights * (target * (1 - smoothing) + smoothing / class_count)


@formula
def _compute_cross_entropy(x: Array, coefficient: Array, maximum: Array, exp_sum: Array) -> Array:
    # A product would give NaN where a class of probability 0 has the score -inf.
    return np.where(coefficient == 0, 0, coefficient * (np.log(exp_sum) - (x - maximum)))


@formula
def _compute_cross_entropy_gradient(
    x: Array, coefficient: Array, maximum: Array, exp_sum: Array, coefficient_sum: Array
) -> Array:
    return coefficient_sum * np.exp(x - maximum) / exp_sum - coefficient


class CrossEntropyCriterion(ClassNLLCriterion):
    """The mean of -sum(weights * p * logSoftMax(x)) over samples, time steps or pixels.

    The scores x are (C,), (N, C), sequences (T, C) or (N, T, C), or images (C, H, W) or
    (N, C, H, W). Any other layout needs `classAxis`; counted from the end, it fits both a sample
    and a batch. So does one call on three axes that fit both (N, T, C) and (C, H, W).

    The target is labels, in the shape of x without the class axis, or probabilities, in the shape
    of x. p = (1 - labelSmoothing) * target + labelSmoothing / C, where a label counts as one-hot.
    As in PyTorch, the mean divides by the total weight of the labels other than `ignoreIndex`, or
    by the number of probability vectors. Without `sizeAverage` the loss is the sum.
    """

    replayable = True
    _takes_log_probabilities = False
    _has_free_target_shape = True  # labels or probabilities
    labelSmoothing = 0.0
    classAxis: int | None = None

    def __init__(
        self,
        weights: ArrayLike | None = None,
        sizeAverage: bool = True,
        ignoreIndex: int | None = None,
        labelSmoothing: float = 0.0,
        classAxis: int | None = None,
    ) -> None:
        super().__init__(weights, sizeAverage, ignoreIndex)
        self.labelSmoothing = validate_float(self, "labelSmoothing", labelSmoothing, 0, 1)
        self.classAxis = validate_optional_integer(self, "classAxis", classAxis, None)

    @property
    def nll(self) -> ClassNLLCriterion:
        """The criterion itself: Torch7 scripts set `sizeAverage` and `weights` on `nll`."""
        return self

    def sumOverSamples(self, input: ArrayTree, target: object) -> tuple[Any, ArrayTree]:
        return run_batched(super().sumOverSamples, input, target)

    def checkedTarget(self, input: Array, target: object) -> Array | float:
        shape = input.shape
        axis = self._list_class_axes(shape, target)[0]
        if self.weights is not None and len(self.weights) != shape[axis]:
            raise ValueError(f"there are {len(self.weights)} weights for {shape[axis]} classes")
        if _has_probability_shape(shape, axis, target):
            return _validate_distributions(target, shape, axis)
        return validate_labels(target, _remove_axis(shape, axis), shape[axis], self.ignoreIndex)

    def _get_valid_labels(self, input: Array, checked_target: Array) -> frozenset[object] | None:
        if input.ndim > 2 or self._has_probabilities(input, checked_target):
            return None
        return super()._get_valid_labels(input, checked_target)

    def loss(self, input: Array, target: Array) -> Array:
        axis = self._find_class_axis(input, target)
        if not (self.labelSmoothing or _has_probability_shape(input.shape, axis, target)):
            return super().loss(input, target)
        coefficients = self._compute_coefficients(input, target, axis)
        return _compute_cross_entropy.sum(input, coefficients, *compute_softmax_terms(input, axis))

    def gradient(self, input: Array, target: Array) -> Array:
        axis = self._find_class_axis(input, target)
        if not (self.labelSmoothing or _has_probability_shape(input.shape, axis, target)):
            return super().gradient(input, target)
        coefficients = self._compute_coefficients(input, target, axis)
        terms = *compute_softmax_terms(input, axis), kernels.reduce_sum(coefficients, axis)
        return _compute_cross_entropy_gradient(input, coefficients, *terms)

    def _compute_normalizer(self, input: Array, axis: int) -> tuple[Operand, Operand]:
        return compute_softmax_terms(input, axis)

    def _has_probabilities(self, input: Array, target: object) -> bool:
        return _has_probability_shape(input.shape, self._find_class_axis(input, target), target)

    def _compute_coefficients(self, input: Array, target: Array, axis: int) -> Array:
        """The factor of each negative log-probability in the loss."""
        _, labels, classes, weights = self._align_labels(input, target)
        smoothing = self.labelSmoothing, input.shape[axis]
        scale: Operand = compute_scale(self, input.size // input.shape[axis])
        if _has_probability_shape(input.shape, axis, target):
            return _weight_probabilities(target, weights, scale, *smoothing)
        ignored_label = np.nan if self.ignoreIndex is None else self.ignoreIndex
        if self._shares_divisor:
            total_weight = select_weight.sum(labels, classes, weights, ignored_label)
            scale = normalize_weight(1.0, total_weight)
        return _weight_labels(labels, classes, weights, ignored_label, scale, *smoothing)

    # The class axis

    def _validate_roles(self, shape: Shape, roles: AxisRoles) -> None:
        if self.classAxis is not None or roles.class_axis is None or len(shape) < 3:
            return
        axis = len(shape) - 1 if len(shape) == 3 else 1
        # With other sizes, the shape of the labels reveals a wrong layout.
        is_ambiguous = _remove_axis(shape, axis) == _remove_axis(shape, roles.class_axis)
        if axis != roles.class_axis and is_ambiguous and shape[axis] > 1:
            raise ValueError(
                f"{type(self).__name__}: in scores of shape {shape} the classes are on axis {axis} "
                f"by default, but the model's layers compute them on axis {roles.class_axis}; pass "
                f"classAxis={roles.class_axis - len(shape)} or classAxis={axis - len(shape)}"
            )

    def _find_class_axis(self, input: Array, target: object) -> int:
        axis, *alternatives = self._list_class_axes(input.shape, target)
        if alternatives:
            raise ValueError(
                f"scores of shape {input.shape} and their target fit both sequences (N, T, C) and "
                "one image (C, H, W); pass classAxis=-1 for sequences, or classAxis=-3 for images"
            )
        return axis

    def _list_class_axes(self, shape: Shape, target: object) -> list[int]:
        """The one or two axes that may hold the classes, judging by the target."""
        if self.classAxis is not None:
            axis = validate_axis(self.classAxis, len(shape))
            if axis == 0 and len(shape) > 1 and is_batched():
                raise ValueError(f"classAxis={self.classAxis} is the batch axis of {shape}")
            return [axis]
        if len(shape) < 3:
            return [find_vector_axis(shape, target)]
        target_sizes = drop_unit_axes(_get_shape(target))
        default_axes = [1] if len(shape) > 3 else [2] if is_batched() else [2, 0]
        if len(drop_unit_axes(shape)) <= 2:  # (C,) or (N, C), with extra axes of size 1
            vector_axis = find_vector_axis(shape, target)
            if vector_axis == 0 and is_batched():
                vector_axis = default_axes[0]
            axes = [1, vector_axis] if len(shape) > 3 and shape[1] > 1 else [vector_axis]
            if target_sizes == drop_unit_axes(shape):
                return axes[:1]
            matches = (a for a in axes + default_axes if _fits_labels(shape, a, target_sizes))
            return [next(matches, vector_axis)]
        if target_sizes == drop_unit_axes(shape):
            if len(default_axes) == 1 or 0 in shape:
                return default_axes[:1]
            invalidate_trace()  # only the values of the probabilities show their axis
            values = to_host(convert_target(target)).reshape(shape)
            return [a for a in default_axes if not _find_invalid_sums(values, a).size] or [2]
        if axes := [axis for axis in default_axes if _fits_labels(shape, axis, target_sizes)]:
            return axes
        message = (
            f"for scores of shape {shape}, expected a target of labels "
            f"{_remove_axis(shape, default_axes[0])} or of probabilities {shape}, "
            f"got {None if target is None else _get_shape(target)}"
        )
        for axis in range(is_batched(), len(shape)):
            if _fits_labels(shape, axis, target_sizes):
                message += f"; for classes on axis {axis}, pass classAxis={axis - len(shape)}"
        raise ValueError(message)


def _get_shape(target: object) -> Shape:
    shape = getattr(target, "shape", None)
    if shape is None:
        return convert_target(target).shape if isinstance(target, list | tuple) else ()
    return shape


def _remove_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _fits_labels(shape: Shape, class_axis: int, target_sizes: Shape) -> bool:
    return drop_unit_axes(_remove_axis(shape, class_axis)) == target_sizes


def _has_probability_shape(shape: Shape, class_axis: int, target: object) -> bool:
    target_shape = _get_shape(target)
    if len(shape) == 2 and target_shape == shape[:1] and class_axis == 1:  # the usual case
        return False
    return shape[class_axis] > 1 and drop_unit_axes(target_shape) == drop_unit_axes(shape)


def _find_invalid_sums(probabilities: np.ndarray, axis: int) -> np.ndarray:
    """The sums along `axis` other than 1 and 0. A vector of zeros marks padding."""
    sums = np.ravel(probabilities.sum(axis, dtype=np.float64))
    return sums[(abs(sums - 1) > _SUM_TOLERANCE) & (sums != 0)]


def _format_sum_error(total: float, shape: Shape, axis: int) -> str:
    return (
        f"a target with the shape {shape} of the scores holds probabilities, which must sum to "
        f"1 along the class axis {axis}, got the sum {total:.4g}; for another axis pass "
        "classAxis, and for several labels per sample use BCEWithLogitsCriterion"
    )


def _validate_distributions(target: object, shape: Shape, axis: int) -> Array:
    probabilities = validate_probabilities(target, shape)
    if on_gpu(probabilities):
        bounds = 1 - _SUM_TOLERANCE, 1 + _SUM_TOLERANCE
        condition = Condition(*bounds, False, 0, _format_sum_error, (shape, axis))
        sums = kernels.reduce_sum(probabilities, axis)
        get_validator(get_device_id(sums)).check_values(sums, condition)
    elif (sums := _find_invalid_sums(probabilities, axis)).size:
        raise ValueError(_format_sum_error(sums[0], shape, axis))
    return probabilities
