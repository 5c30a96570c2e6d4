"""Margin losses with a target of 1 or -1 per element."""

from typing import ClassVar

import numpy as np

from optim.runtime import Array, formula

from ..core.checks import validate_float
from ..core.targets import validate_signs
from ..layers.activation.functions import sigmoid, softplus
from .base import ElementwiseCriterion, Operand

__all__ = ["HingeEmbeddingCriterion", "MarginCriterion", "SoftMarginCriterion"]

SIMILAR_PAIR = "a similar pair"


def hinge(z: Array) -> Array:
    return np.maximum(z, 0)


def hinge_derivative(z: Array, value_at_zero: float = 0) -> Array:
    """The derivative of `hinge`. NaN propagates."""
    return np.where(z == 0, value_at_zero, np.sign(hinge(z)))


def compute_embedding_loss(distance: Array, y: Array, margin: float) -> Array:
    return np.where(y > 0, distance, hinge(margin - distance))


def compute_embedding_derivative(distance: Array, y: Array, margin: float) -> Array:
    return np.where(y > 0, 1, -hinge_derivative(margin - distance, 1))


class SignCriterion(ElementwiseCriterion):
    """The base of losses with a target of 1 or -1 per element."""

    _positive_meaning: ClassVar[str] = "the positive class"

    def checkedTarget(self, input: Array, target: object) -> Array:
        return validate_signs(target, input.shape, self._positive_meaning)


class SoftMarginCriterion(SignCriterion):
    """The mean of log(1 + exp(-y * x)) for targets y of 1 or -1; without `sizeAverage`, the sum."""

    loss_formula = formula(lambda x, y, scale: scale * softplus(-y * x))
    gradient_formula = formula(lambda x, y, scale: -scale * y * sigmoid(-y * x))


class HingeCriterion(SignCriterion):
    """The base of losses with a target of 1 or -1 per element and a `margin`."""

    def __init__(self, margin: float = 1, sizeAverage: bool = True) -> None:
        super().__init__(sizeAverage)
        self.margin = validate_float(self, "margin", margin)

    def _get_extra_operands(self, input: Array) -> tuple[Operand, ...]:
        return (self.margin,)


class MarginCriterion(HingeCriterion):
    """The mean of max(0, margin - y * x) for targets y of 1 or -1.

    Without `sizeAverage` the loss is the sum.
    """

    loss_formula = formula(lambda x, y, scale, margin: scale * hinge(margin - y * x))
    gradient_formula = formula(
        lambda x, y, scale, margin: -scale * y * hinge_derivative(margin - y * x)
    )


class HingeEmbeddingCriterion(HingeCriterion):
    """The mean of x where the target is 1, and of max(0, margin - x) where it is -1.

    x is usually the distance between the members of a pair. Without `sizeAverage` the loss is the
    sum.
    """

    _positive_meaning = SIMILAR_PAIR
    loss_formula = formula(lambda x, y, scale, margin: scale * compute_embedding_loss(x, y, margin))
    gradient_formula = formula(
        lambda x, y, scale, margin: scale * compute_embedding_derivative(x, y, margin)
    )
