"""Base classes of the elementwise and the classification losses, and their weights."""

from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, Formula, Shape, formula

from .. import kernels
from ..core.arrays import copy_as_floats
from ..core.criterion import KernelCriterion
from ..core.targets import (
    drop_unit_axes,
    find_vector_axis,
    get_label_condition,
    get_label_set,
    reshape_target,
    validate_labels,
)
from ..kernels.conditions import Condition
from ..layers.axes import build_index

type Operand = Array | float | None


def compute_scale(criterion: KernelCriterion, count: int) -> float:
    """The factor that turns a sum of `count` terms into their mean, if `sizeAverage` is set."""
    return 1 / max(count, 1) if criterion.sizeAverage else 1.0


class ElementwiseCriterion(KernelCriterion):
    """The sum of `loss_formula(x, target, scale, ...)`, where `scale` is 1 / size or 1.

    A subclass defines that formula and `gradient_formula`, and overrides `_get_extra_operands` if
    they take more arguments.
    """

    replayable = True
    loss_formula: ClassVar[Formula]
    gradient_formula: ClassVar[Formula]

    def checkedTarget(self, input: Array, target: object) -> Array | None:
        return reshape_target(target, input.shape)

    def _get_extra_operands(self, input: Array) -> tuple[Operand, ...]:
        return ()

    def loss(self, input: Array, target: Array) -> Array:
        scale = compute_scale(self, input.size)
        return self.loss_formula.sum(input, target, scale, *self._get_extra_operands(input))

    def gradient(self, input: Array, target: Array) -> Array:
        scale = compute_scale(self, input.size)
        return self.gradient_formula(input, target, scale, *self._get_extra_operands(input))


class AlignedLabels(NamedTuple):
    """The operands of a classification loss, shaped to broadcast against its input."""

    class_axis: int
    labels: Array
    classes: Array
    weights: Array | float


class ClassificationCriterion(KernelCriterion):
    """The base of losses that take a score per class, and a label per sample."""

    weights: Array | None = None
    ignoreIndex: int | None = None

    def _find_class_axis(self, input: Array, target: object) -> int:
        return find_vector_axis(input.shape, target)

    def checkedTarget(self, input: Array, target: object) -> Array | float:
        axis = self._find_class_axis(input, target)
        shape = input.shape
        class_count = shape[axis]
        if self.weights is not None and len(self.weights) != class_count:
            raise ValueError(f"there are {len(self.weights)} weights for {class_count} classes")
        label_shape = shape[:axis] + shape[axis + 1 :]
        return validate_labels(target, label_shape, class_count, self.ignoreIndex)

    def _get_valid_labels(self, input: Array, checked_target: Array) -> frozenset[object] | None:
        class_count = input.shape[self._find_class_axis(input, checked_target)]
        return get_label_set(class_count, self.ignoreIndex)

    def _get_label_condition(self, input: Array, checked_target: Array) -> Condition:
        """What a GPU checks instead, if there are `_get_valid_labels`."""
        class_count = input.shape[self._find_class_axis(input, checked_target)]
        return get_label_condition(class_count, self.ignoreIndex)

    def _align_labels(self, input: Array, target: Array) -> AlignedLabels:
        axis = self._find_class_axis(input, target)
        trailing_axes = (..., *(None for _ in input.shape[axis + 1 :]))
        classes = kernels.constant(np.arange(input.shape[axis]), input)[trailing_axes]
        weights: Array | float = 1.0
        if self.weights is not None:
            weights = kernels.convert_like(self.weights, input)[trailing_axes]
        return AlignedLabels(axis, target[build_index(axis, None)], classes, weights)


@formula
def select_label(x: Array, label: Array, classes: Array) -> Array:
    """`x` where the class is the label, and 0 elsewhere."""
    return np.where(classes == label, x, 0)


def validate_class_weights(owner: object, weights: ArrayLike | None) -> Array | None:
    """A copy of the constructor argument `weights`, which is a vector or None."""
    if weights is None:
        return None
    if np.ndim(weights) != 1:
        raise ValueError(
            f"{type(owner).__name__}: weights must be a vector with one weight per class, "
            f"got {weights}"
        )
    return copy_as_floats(weights)


def find_weights_shape(weights: Array, input: Array) -> Shape:
    """The shape in which one weight per element of a sample broadcasts against `input`."""
    weight_sizes = drop_unit_axes(weights.shape)
    input_sizes = drop_unit_axes(input.shape)
    if weight_sizes == input_sizes:
        return input.shape
    if weight_sizes != input_sizes[1:]:
        raise ValueError(
            f"weights of shape {weights.shape} do not fit an input of {input.shape}; "
            "expected one weight per element of a sample"
        )
    batch_axis = input.shape.index(input_sizes[0])
    return input.shape[batch_axis + 1 :]


def align_weights(weights: Array | None, input: Array) -> Array | float:
    """Per-element `weights` in the dtype and on the device of `input`, ready to broadcast."""
    if weights is None:
        return 1.0
    return kernels.reshape(kernels.convert_like(weights, input), find_weights_shape(weights, input))
