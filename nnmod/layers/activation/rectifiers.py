"""Activations with a learned or random slope, and those that change the number of channels."""

from typing import Self

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import validate_axis, validate_float, validate_integer
from ...core.module import Module
from ..axes import build_index, replace_axis, validate_optional_integer
from ..broadcasting import accumulate_broadcast_gradient
from .functions import LeakyReLU, sigmoid

__all__ = ["CReLU", "GatedLinearUnit", "PReLU", "RReLU"]


@formula
def _compute_slope_gradient(x: Array, grad: Array) -> Array:
    return np.where(x > 0, 0, grad * x)


class PReLU(Module):
    """A rectifier with a learned slope: y = x where x > 0, and otherwise weight * x.

    The slope starts at 0.25. By default all elements share it. With `nOutputPlane`, each channel of
    (C,) or (N, C, ...) has its own. Axis 0 of any input with several axes is the batch, so pass one
    image as (1, C, H, W).
    """

    takes = "array"
    replayable = True
    weight: Array
    gradWeight: Array

    def __init__(self, nOutputPlane: int = 0) -> None:
        self.nOutputPlane = validate_integer(self, "nOutputPlane", nOutputPlane, 0)
        self.addParameter("weight", (self.nOutputPlane or 1,))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        """Set every slope to 0.25. `stdv` has no effect, as nothing is random."""
        self.weight.fill(0.25)
        return self

    def _broadcast_slopes(self, input: Array) -> Array:
        """A view of `weight` that broadcasts to `input`."""
        size = self.nOutputPlane
        if not size:
            return self.weight.reshape(())
        if (input.shape[1:2] or input.shape) != (size,):
            raise ValueError(f"expected ({size},) or (N, {size}, ...), got {input.shape}")
        return self.weight.reshape((size,) + (1,) * (input.ndim - 2))

    def updateOutput(self, input: Array) -> Array:
        self.output = LeakyReLU.function(input, self._broadcast_slopes(input))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = LeakyReLU.gradient(input, gradOutput, self._broadcast_slopes(input))
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        shape = self._broadcast_slopes(input).shape
        accumulate_broadcast_gradient(
            self.gradWeight, shape, scale, _compute_slope_gradient, input, gradOutput
        )


@formula
def _scale_to_interval(uniform: Array, lower: float, upper: float) -> Array:
    return lower + uniform * (upper - lower)


class RReLU(Module):
    """A rectifier with a random slope a: y = x where x > 0, and otherwise a * x.

    In training, each element draws its slope uniformly from `lower` to `upper`. In evaluation the
    slope is their mean. Takes any shape. `inplace` is only a hint.
    """

    takes = "array"
    replayable = True

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        self.lower = validate_float(self, "lower", lower, 0)
        self.upper = validate_float(self, "upper", upper, self.lower)
        self.inplace = inplace

    def updateOutput(self, input: Array) -> Array:
        if self.train:
            uniform = kernels.uniform(input)
            slopes = _scale_to_interval(uniform, self.lower, self.upper, out=uniform)
        else:
            slopes = (self.lower + self.upper) / 2
        self._saved = slopes
        self.output = LeakyReLU.function(input, slopes)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = LeakyReLU.gradient(input, gradOutput, self._saved)
        return self.gradInput

    def _format_details(self) -> str:
        return f" (l:{self.lower:f}, u:{self.upper:f})"


def _split_in_half(x: Array, axis: int) -> tuple[Array, Array]:
    if x.shape[axis] % 2:
        raise ValueError(f"axis {axis} of {x.shape} must have an even size, to be split in half")
    half = x.shape[axis] // 2
    return x[build_index(axis, slice(half))], x[build_index(axis, slice(half, None))]


@formula
def _rectify_both_signs(x: Array) -> tuple[Array, Array]:
    return np.maximum(x, 0), np.maximum(-x, 0)


@formula
def _compute_crelu_gradient(x: Array, grad_positive: Array, grad_negative: Array) -> Array:
    return np.where(x <= 0, 0, grad_positive) - np.where(x >= 0, 0, grad_negative)


class CReLU(Module):
    """Concatenates max(x, 0) and max(-x, 0) along the channels, from (C, ...) to (2 C, ...).

    A sample has `nInputDims` axes, and a further leading axis is the batch. `inplace` is only a
    hint.
    """

    takes = "array"
    replayable = True

    def __init__(self, nInputDims: int, inplace: bool = False) -> None:
        self.nInputDims = validate_integer(self, "nInputDims", nInputDims)
        self.inplace = inplace

    def updateOutput(self, input: Array) -> Array:
        axis = validate_axis(0, input.ndim, self.nInputDims)
        shape = replace_axis(input.shape, axis, 2 * input.shape[axis])
        self.output = kernels.empty_like(input, shape)
        _rectify_both_signs(input, out=_split_in_half(self.output, axis))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        axis = validate_axis(0, input.ndim, self.nInputDims)
        self.gradInput = _compute_crelu_gradient(input, *_split_in_half(gradOutput, axis))
        return self.gradInput

    def _format_details(self) -> str:
        return "()"


@formula
def _apply_gate(value: Array, gate: Array) -> Array:
    return value * sigmoid(gate)


@formula
def _compute_gate_gradients(value: Array, gate: Array, grad: Array) -> tuple[Array, Array]:
    return grad * sigmoid(gate), grad * sigmoid(gate) * (1 - sigmoid(gate)) * value


class GatedLinearUnit(Module):
    """The gated linear unit: y = a * sigmoid(b), where a and b are the halves of x along `dim`.

    `dim` defaults to the last axis, and its size must be even.
    """

    takes = "array"
    replayable = True
    dim: int | None = None

    def __init__(self, dim: int | None = None) -> None:
        self.dim = validate_optional_integer(self, "dim", dim, None)

    def _split_value_and_gate(self, x: Array) -> tuple[Array, Array]:
        return _split_in_half(x, validate_axis(-1 if self.dim is None else self.dim, x.ndim))

    def updateOutput(self, input: Array) -> Array:
        self.output = _apply_gate(*self._split_value_and_gate(input))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.empty_like(input)
        out = self._split_value_and_gate(self.gradInput)
        _compute_gate_gradients(*self._split_value_and_gate(input), gradOutput, out=out)
        return self.gradInput
