"""LeNet's subsampling: sum pooling with one learned gain and bias for each channel."""

import math
from typing import Self

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import validate_integer
from ..spatial import broadcast_per_channel, get_non_channel_axes
from .standard import Pooling

__all__ = ["SpatialSubSampling", "TemporalSubSampling"]


@formula
def _scale_and_shift(sums: Array, weight: Array, bias: Array) -> Array:
    return weight * sums + bias


@formula
def _compute_parameter_terms(sums: Array, grad: Array) -> tuple[Array, Array]:
    """The summands of the weight gradient and of the bias gradient."""
    return sums * grad, grad


class SubSampling(Pooling):
    """The base of subsampling layers."""

    replayable = True
    weight: Array
    bias: Array
    gradWeight: Array
    gradBias: Array

    def _add_parameters(self, channel_count: int) -> None:
        self.addParameter("weight", (channel_count,))
        self.addParameter("bias", (channel_count,))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, math.prod(self._get_per_axis("k")), self.weight, self.bias)
        return self

    def _broadcast_per_channel(self, vector: Array) -> Array:
        return broadcast_per_channel(vector, len(self.axes) + 2)

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input, len(self.weight))
        sums = kernels.sum_pool(batch, self._create_windows(batch.shape[2:]))
        weight = self._broadcast_per_channel(self.weight)
        bias = self._broadcast_per_channel(self.bias)
        self._saved = sums
        self.output = self._restore_layout(_scale_and_shift(sums, weight, bias), input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        weight = self._broadcast_per_channel(self.weight)
        grad_sums = kernels.multiply(self._as_batch(gradOutput), weight)
        windows = self._create_windows(self._as_batch(input).shape[2:])
        self.gradInput = self._restore_layout(kernels.sum_pool_backward(grad_sums, windows), input)
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        grad = self._as_batch(gradOutput)
        grad_weight, grad_bias = _compute_parameter_terms.sum(
            self._saved, grad, axis=get_non_channel_axes(grad)
        )
        kernels.add_scaled(self._broadcast_per_channel(self.gradWeight), grad_weight, scale)
        kernels.add_scaled(self._broadcast_per_channel(self.gradBias), grad_bias, scale)


class SpatialSubSampling(SubSampling):
    """2-D sum pooling with a learned gain and bias for each channel, as in LeNet.

        y[c, i, j] = bias[c] + weight[c] * sum of x[c] over the kH x kW window at (i dH, j dW)

    Takes (nInputPlane, H, W) or a batch of such. The stride defaults to 1.
    """

    def __init__(self, nInputPlane: int, kW: int, kH: int, dW: int = 1, dH: int = 1) -> None:
        self.nInputPlane = validate_integer(self, "nInputPlane", nInputPlane)
        self._configure_windows(kW=kW, kH=kH, dW=dW, dH=dH)
        self._add_parameters(self.nInputPlane)


class TemporalSubSampling(SubSampling):
    """1-D sum pooling over time, with a learned gain and bias for each feature.

        y[t, c] = bias[c] + weight[c] * sum of x[t dW + k, c] over k < kW

    Takes (T, inputFrameSize) or a batch of such. The stride defaults to 1.
    """

    axes = "W"
    channels_last = True

    def __init__(self, inputFrameSize: int, kW: int, dW: int = 1) -> None:
        self.inputFrameSize = validate_integer(self, "inputFrameSize", inputFrameSize)
        self._configure_windows(kW=kW, dW=dW)
        self._add_parameters(self.inputFrameSize)
