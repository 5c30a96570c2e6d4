"""Layers that convert scores to probabilities."""

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.axes import get_array_roles, is_batched
from ...core.checks import validate_axis
from ...core.module import Module
from ..axes import validate_optional_integer

__all__ = ["LogSoftMax", "SoftMax", "SoftMin", "SpatialLogSoftMax", "SpatialSoftMax"]

DIMENSION_REMEDY = "pass the class axis as `dimension`, such as dimension=-1 for the last axis"

_shifted_exponential = formula(lambda x, maximum: np.exp(x - maximum))
_natural_logarithm = formula(lambda total: np.log(total))
_log_probability = formula(lambda x, maximum, log_total: x - maximum - log_total)
_softmax_probability = formula(lambda x, maximum, total: np.exp(x - maximum) / total)
_softmax_gradient = formula(lambda y, g, mean: y * (g - mean))
_log_softmax_gradient = formula(
    lambda x, g, maximum, total, sum_g: g - np.exp(x - maximum) / total * sum_g
)


def compute_softmax_terms(x: Array, axis: int) -> tuple[Array, Array]:
    """The maximum along `axis`, and the sum of exp(x - maximum), which cannot overflow."""
    maximum = kernels.reduce_max(x, axis)
    return maximum, _shifted_exponential.sum(x, maximum, axis=axis)


class SoftmaxBase(Module):
    """The base of layers that normalize along the class axis."""

    takes = "array"
    dimension: int | None = None

    def __init__(self, dimension: int | None = None) -> None:
        self.dimension = validate_optional_integer(self, "dimension", dimension, None)

    def _format_details(self) -> str:
        return "" if self.dimension is None else f"(dim {self.dimension})"

    def _get_axis(self, input: Array) -> int:
        if self.dimension is not None:
            return validate_axis(self.dimension, input.ndim)
        roles = get_array_roles(input)
        if roles.class_axis is not None:
            return roles.class_axis
        # For three axes Torch7's rule picks the first, which `forward` would also do for a batch.
        if not 1 <= input.ndim <= 4 or (input.ndim == 3 and is_batched()):
            raise ValueError(
                f"no preceding layer determines the class axis of an input of shape {input.shape}; "
                + DIMENSION_REMEDY
            )
        return 0 if input.ndim % 2 else 1

    def _get_validated_axis(self, input: Array) -> int:
        axis = self._get_axis(input)
        get_array_roles(input).reject_batch_axis(axis, remedy=DIMENSION_REMEDY)
        return axis


class SoftMax(SoftmaxBase):
    """y[c] = exp(x[c]) / sum(exp(x)), along the class axis.

    The class axis is `dimension`. By default it comes from the layer that produced the scores: the
    last axis after Linear, LookupTable, recurrent and temporal layers, and the channel axis after a
    convolution. If no layer determines it, it is axis 0 of (C,) and (C, H, W), and axis 1 of (N, C)
    and (N, C, H, W), as in Torch7.
    """

    replayable = True

    def updateOutput(self, input: Array) -> Array:
        return self._normalize_scores(input, self._get_validated_axis(input))

    def _normalize_scores(self, scores: Array, axis: int) -> Array:
        self.output = _softmax_probability(scores, *compute_softmax_terms(scores, axis))
        self._saved = axis, self.output
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        axis, output = self._saved
        mean = kernels.multiply.sum(output, gradOutput, axis=axis)
        self.gradInput = _softmax_gradient(output, gradOutput, mean)
        return self.gradInput


class LogSoftMax(SoftmaxBase):
    """y[c] = x[c] - log(sum(exp(x))), along the same axis as SoftMax."""

    replayable = True

    def updateOutput(self, input: Array) -> Array:
        axis = self._get_validated_axis(input)
        maximum, total = compute_softmax_terms(input, axis)
        self._saved = axis, maximum, total
        self.output = _log_probability(input, maximum, _natural_logarithm(total))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        axis, maximum, total = self._saved
        gradient_sum = kernels.reduce_sum(gradOutput, axis)
        self.gradInput = _log_softmax_gradient(input, gradOutput, maximum, total, gradient_sum)
        return self.gradInput


class SoftMin(SoftMax):
    """y = SoftMax(-x), along the same axis."""

    replayable = True

    def updateOutput(self, input: Array) -> Array:
        return self._normalize_scores(kernels.multiply(input, -1), self._get_validated_axis(input))

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        return super().updateGradInput(input, kernels.multiply(gradOutput, -1))


class SpatialSoftMax(SoftMax):
    """y = SoftMax(x) over the channels at each pixel of (C, H, W) or (N, C, H, W)."""


class SpatialLogSoftMax(LogSoftMax):
    """y = LogSoftMax(x) over the channels at each pixel of (C, H, W) or (N, C, H, W)."""
