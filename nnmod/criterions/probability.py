"""Losses whose target is a probability per element."""

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, Shape, formula, is_array, to_host

from .. import kernels
from ..core.arrays import as_array, copy_as_floats
from ..core.targets import validate_probabilities
from ..layers.activation.functions import sigmoid, softplus
from ..trees import ArrayTree
from .base import (
    ElementwiseCriterion,
    Operand,
    align_weights,
    find_weights_shape,
    validate_class_weights,
)

__all__ = [
    "BCECriterion",
    "BCEWithLogitsCriterion",
    "DistKLDivCriterion",
    "MultiLabelSoftMarginCriterion",
]

_EPSILON = 1e-12


class BinaryCriterion(ElementwiseCriterion):
    """The base of losses of independent binary outputs, with an optional weight per output."""

    weights: Array | None = None

    def __init__(self, weights: ArrayLike | None = None, sizeAverage: bool = True) -> None:
        super().__init__(sizeAverage)
        self.weights = validate_class_weights(self, weights)

    def checkedTarget(self, input: Array, target: object) -> Array:
        if self.weights is not None:
            find_weights_shape(self.weights, input)
        return validate_probabilities(target, input.shape)

    def _get_extra_operands(self, input: Array) -> tuple[Operand, ...]:
        return (align_weights(self.weights, input),)


def _mask_out_of_range(x: Array, value: Array) -> Array:
    """`value` where x is a probability, and NaN elsewhere."""
    return np.where((x < 0) | (x > 1), np.nan, value)


@formula
def _compute_bce(x: Array, t: Array, scale: float, weight: Array | float) -> Array:
    log_likelihood = t * np.log(x + _EPSILON) + (1 - t) * np.log(1 - x + _EPSILON)
    return _mask_out_of_range(x, -scale * weight * log_likelihood)


@formula
def _compute_bce_gradient(x: Array, t: Array, scale: float, weight: Array | float) -> Array:
    return _mask_out_of_range(x, scale * weight * (x - t) / ((1 - x + _EPSILON) * (x + _EPSILON)))


class BCECriterion(BinaryCriterion):
    """The mean of -weights * (t * log(x) + (1 - t) * log(1 - x)), or without `sizeAverage` the sum.

    Input and target lie between 0 and 1, and there is one weight per output of a sample. 1e-12 is
    added inside each logarithm. For an input outside that range, `forward` raises an error on the
    CPU; the gradient is NaN, and so is the loss on the GPU.
    """

    loss_formula = _compute_bce
    gradient_formula = _compute_bce_gradient

    def _explain_nan(self, input: ArrayTree) -> None:
        values = to_host(as_array(input))
        if (invalid := values[(values < 0) | (values > 1)]).size:
            raise ValueError(
                f"{type(self).__name__}: got the input {invalid[0]}, but inputs lie between 0 and "
                "1. Remove any final activation (such as LogSoftMax, Tanh or ReLU), and then end "
                "the model with nn.Sigmoid or use BCEWithLogitsCriterion"
            )


class MultiLabelSoftMarginCriterion(BinaryCriterion):
    """Sigmoid followed by BCECriterion: it takes scores, and is exact for large ones."""

    loss_formula = formula(lambda x, t, scale, weight: scale * weight * (softplus(x) - t * x))
    gradient_formula = formula(lambda x, t, scale, weight: scale * weight * (sigmoid(x) - t))


@formula
def _compute_logit_bce(
    x: Array, t: Array, scale: float, weight: Array | float, positive_weight: Array | float
) -> Array:
    return scale * weight * (positive_weight * t * softplus(-x) + (1 - t) * softplus(x))


@formula
def _compute_logit_bce_gradient(
    x: Array, t: Array, scale: float, weight: Array | float, positive_weight: Array | float
) -> Array:
    return scale * weight * ((1 - t) * sigmoid(x) - positive_weight * t * sigmoid(-x))


class BCEWithLogitsCriterion(ElementwiseCriterion):
    """The mean of -weights * (posWeight * t * log(p) + (1 - t) * log(1 - p)), with p = sigmoid(x).

    It takes scores of any shape, and is exact for large ones. Targets lie between 0 and 1. As in
    PyTorch, `weights` and `posWeight` broadcast against the last axes of the scores: one value per
    class is (C,) for (N, C) and (N, T, C), and (C, 1, 1) for images. Without `sizeAverage` the
    loss is the sum.
    """

    loss_formula = _compute_logit_bce
    gradient_formula = _compute_logit_bce_gradient

    def __init__(
        self,
        weights: ArrayLike | None = None,
        sizeAverage: bool = True,
        posWeight: ArrayLike | None = None,
    ) -> None:
        super().__init__(sizeAverage)
        self.weights = _validate_factors("weights", weights)
        self.posWeight = _validate_factors("posWeight", posWeight)

    def checkedTarget(self, input: Array, target: object) -> Array:
        for name, factors in (("weights", self.weights), ("posWeight", self.posWeight)):
            if factors is not None and np.size(factors) > 1:
                _validate_broadcast(name, np.shape(factors), input.shape)
        return validate_probabilities(target, input.shape)

    def _get_extra_operands(self, input: Array) -> tuple[Operand, ...]:
        return _align_factors(self.weights, input), _align_factors(self.posWeight, input)


def _validate_factors(name: str, value: ArrayLike | None) -> Array | None:
    if value is None:
        return None
    factors = copy_as_floats(value)
    if not (factors.size and ((factors >= 0) & (factors < np.inf)).all()):
        raise ValueError(
            f"BCEWithLogitsCriterion: {name} must be finite numbers, 0 or more, got {value!r:.60}"
        )
    return factors.reshape(factors.shape or 1)


def _validate_broadcast(name: str, shape: Shape, input_shape: Shape) -> None:
    pairs = zip(shape[::-1], input_shape[::-1], strict=False)
    fits = len(shape) <= len(input_shape) and all(size in (1, other) for size, other in pairs)
    # A vector would weight the columns of images, which is rarely the intention.
    if not fits or (len(shape) == 1 and len(input_shape) > 3):
        raise ValueError(
            f"{name} of shape {shape} does not fit the last axes of scores of shape {input_shape}; "
            "one value per class has the shape (C,), or (C, 1, 1) for images"
        )


def _align_factors(factors: Array | float | None, input: Array) -> Operand:
    if not is_array(factors):
        return 1.0 if factors is None else factors
    converted = kernels.convert_like(factors, input)
    return kernels.reshape(converted, ()) if converted.size == 1 else converted


class DistKLDivCriterion(ElementwiseCriterion):
    """The mean of t * (log(t) - x) over all elements, or their sum without `sizeAverage`.

    The input is log-probabilities and the target is probabilities. Where t is 0, the term is 0.
    """

    _takes_log_probabilities = True

    loss_formula = formula(lambda x, t, scale: np.where(t > 0, scale * t * (np.log(t) - x), 0))
    gradient_formula = formula(lambda x, t, scale: -scale * t)

    def checkedTarget(self, input: Array, target: object) -> Array:
        return validate_probabilities(target, input.shape, maximum=np.inf)
