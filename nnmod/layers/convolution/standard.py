"""Convolutions. Arguments have the width first, as in Torch7; array axes have the height first."""

import math
from typing import Self

from optim.runtime import Array, Shape

from ... import kernels
from ...core.checks import validate_integer
from ..spatial import SpatialModule, sum_per_channel

__all__ = ["SpatialConvolution", "SpatialConvolutionMM"]


class Convolution(SpatialModule):
    """The base of convolutions. A subclass's constructor calls `_configure_convolution`."""

    replayable = True
    weight: Array
    gradWeight: Array
    bias: Array | None = None
    gradBias: Array | None = None
    groups = 1

    def _configure_convolution(
        self, nInputPlane: int, nOutputPlane: int, groups: int = 1, **geometry: int
    ) -> None:
        """Set attributes such as kW, dW, padW and dilationW, and initialize the parameters."""
        self.nInputPlane = validate_integer(self, "nInputPlane", nInputPlane)
        self.nOutputPlane = validate_integer(self, "nOutputPlane", nOutputPlane)
        self.groups = validate_integer(self, "groups", groups)
        if self.nInputPlane % self.groups or self.nOutputPlane % self.groups:
            raise ValueError(
                f"{type(self).__name__}: {groups} groups do not divide "
                f"{nInputPlane} input channels and {nOutputPlane} output channels"
            )
        self._set_geometry(geometry)
        self.addParameter("weight", self._get_weight_shape())
        self.addParameter("bias", (self.nOutputPlane,))
        self.reset()

    def _get_filter_shape(self) -> Shape:
        """The shape of the filters that the kernels take."""
        return (self.nOutputPlane, self.nInputPlane // self.groups, *self._get_per_axis("k"))

    def _get_weight_shape(self) -> Shape:
        """The shape in which `weight` is stored."""
        return self._get_filter_shape()

    def _as_filters(self, weight: Array) -> Array:
        """A view of the weight, or its gradient, as (F, C / groups, *kernel)."""
        return kernels.reshape(weight, self._get_filter_shape())

    def _get_geometry(self) -> kernels.ConvolutionGeometry:
        stride = self._get_per_axis("d")
        dilation = self._get_per_axis("dilation", 1)
        return kernels.ConvolutionGeometry(stride, self._get_padding(), dilation, self.groups)

    def reset(self, stdv: float | None = None) -> Self:
        fan_in = math.prod(self._get_filter_shape()[1:])
        self._initialize_uniform(stdv, fan_in, self.weight, self.bias)
        return self

    def noBias(self) -> Self:
        """Remove the bias."""
        self.bias = None
        self.gradBias = None
        return self

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input, self.nInputPlane)
        filters = self._as_filters(self.weight)
        output = kernels.convolve(batch, filters, self.bias, self._get_geometry())
        self.output = self._restore_layout(output, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        grad = self._as_batch(gradOutput)
        size = self._as_batch(input).shape[2:]
        filters = self._as_filters(self.weight)
        gradInput = kernels.convolve_transposed(grad, filters, self._get_geometry(), size)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        batch = self._as_batch(input)
        grad = self._as_batch(gradOutput)
        grad_filters = self._as_filters(self.gradWeight)
        kernels.accumulate_weight_gradient(grad_filters, batch, grad, self._get_geometry(), scale)
        self._accumulate_bias_gradient(grad, scale)

    def _accumulate_bias_gradient(self, grad: Array, scale: float) -> None:
        if self.gradBias is not None:
            kernels.add_scaled(self.gradBias, sum_per_channel(grad), scale)

    def _format_arguments(self) -> list[str]:
        """The parts of the printed form that follow the channel counts."""
        geometry = self._format_geometry()
        if not any(self._get_per_axis("pad", 0)) and set(self._get_per_axis("d")) == {1}:
            geometry = geometry.partition(",")[0]  # only the kernel size
        return [geometry, f"{self.groups} groups"] if self.groups > 1 else [geometry]

    def _format_details(self) -> str:
        arguments = ", ".join(self._format_arguments())
        suffix = " without bias" if self.bias is None else ""
        return f"({self.nInputPlane} -> {self.nOutputPlane}, {arguments}){suffix}"


class SpatialConvolution(Convolution):
    """2-D convolution of (nInputPlane, H, W) or a batch of such, to (nOutputPlane, H', W').

        y[f, i, j] = bias[f] + sum of weight[f, c, u, v] * x[c, i dH + u - padH, j dW + v - padW]
        H' = (H + 2 padH - kH) // dH + 1

    `weight` is (nOutputPlane, nInputPlane / groups, kH, kW): each group of output channels reads
    only its own group of input channels. `padH` defaults to `padW`.
    """

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
        groups: int = 1,
    ) -> None:
        padH = padW if padH is None else padH
        self._configure_convolution(
            nInputPlane, nOutputPlane, groups, kW=kW, kH=kH, dW=dW, dH=dH, padW=padW, padH=padH
        )


class SpatialConvolutionMM(SpatialConvolution):
    """2-D convolution whose `weight` is stored as a (nOutputPlane, nInputPlane * kH * kW) matrix.

    It computes the same function as SpatialConvolution.
    """

    def _get_weight_shape(self) -> Shape:
        return self.nOutputPlane, math.prod(self._get_filter_shape()[1:])
