"""Transposed convolutions, which Torch7 calls full convolutions and Caffe deconvolutions."""

import math
from typing import Any, Self

from optim.runtime import Array, Shape

from ... import kernels
from ...core.checks import expect_arrays, validate_integer
from ...trees import ArrayTree, is_table
from ..spatial import broadcast_per_channel
from .standard import Convolution

__all__ = ["SpatialFullConvolution", "VolumetricFullConvolution"]


def _unpack_input(input: ArrayTree) -> tuple[Array, Array | None]:
    """The data, and the optional reference array that gives the output size."""
    if not is_table(input):
        return input, None
    expect_arrays(input, 2)
    return input[0], input[1]


class FullConvolution(Convolution):
    """The base of transposed convolutions, whose forward pass is a convolution's backward pass."""

    takes: Any = "either"
    replayable = True

    # Elements that are added at the end of each output axis.
    adjT: int
    adjW: int
    adjH: int

    def _set_output_padding(self, **output_padding: int) -> None:
        """Set attributes such as adjW. The strides must already be set."""
        for name, value in output_padding.items():
            setattr(self, name, validate_integer(self, name, value, 0))
            stride = getattr(self, f"d{name[-1]}")
            if value >= stride:
                raise ValueError(
                    f"{type(self).__name__}: {name} must be less than the stride {stride}, "
                    f"got {value}"
                )

    def _get_filter_shape(self) -> Shape:
        return (self.nInputPlane, self.nOutputPlane // self.groups, *self._get_per_axis("k"))

    def reset(self, stdv: float | None = None) -> Self:
        fan_in = self.nInputPlane // self.groups * math.prod(self._get_per_axis("k"))
        self._initialize_uniform(stdv, fan_in, self.weight, self.bias)
        return self

    def _compute_output_size(self, size: Shape, reference: Array | None) -> Shape:
        """The output size. With a `reference`, its size determines the output padding."""
        rank = len(size)
        if reference is not None and reference.ndim < rank:
            raise ValueError(
                f"the second input gives the output's size in its last {rank} axes, "
                f"but has shape {reference.shape}"
            )
        stride = self._get_per_axis("d")
        kernel = self._get_per_axis("k")
        dilation = self._get_per_axis("dilation", 1)
        padding = self._get_per_axis("pad", 0)
        output_padding = self._get_per_axis("adj", 0)
        output_size = []
        for axis in range(rank):
            span = (kernel[axis] - 1) * dilation[axis] + 1 - 2 * padding[axis]
            if reference is None:
                extra = output_padding[axis]
            else:
                extra = (reference.shape[axis - rank] - span) % stride[axis]
            output_size.append((size[axis] - 1) * stride[axis] + span + extra)
        if min(output_size) < 1:
            raise ValueError(f"the padding {padding} leaves no output for an input of size {size}")
        return tuple(output_size)

    def updateOutput(self, input: ArrayTree) -> Array:
        x, reference = _unpack_input(input)
        batch = self._as_batch(x, self.nInputPlane)
        size = self._compute_output_size(batch.shape[2:], reference)
        filters = self._as_filters(self.weight)
        output = kernels.convolve_transposed(batch, filters, self._get_geometry(), size)
        if self.bias is not None:
            kernels.add(output, broadcast_per_channel(self.bias, output.ndim), out=output)
        self.output = self._restore_layout(output, x)
        return self.output

    def updateGradInput(self, input: ArrayTree, gradOutput: Array) -> Any:
        x, reference = _unpack_input(input)
        filters = self._as_filters(self.weight)
        grad_x = kernels.convolve(self._as_batch(gradOutput), filters, None, self._get_geometry())
        grad_x = self._restore_layout(grad_x, x)
        self.gradInput = grad_x if reference is None else [grad_x, kernels.zeros_like(reference)]
        return self.gradInput

    def accGradParameters(self, input: ArrayTree, gradOutput: Array, scale: float = 1.0) -> None:
        batch = self._as_batch(_unpack_input(input)[0])
        grad = self._as_batch(gradOutput)
        grad_filters = self._as_filters(self.gradWeight)
        # The input and the output gradient exchange the roles that they have in a convolution.
        kernels.accumulate_weight_gradient(grad_filters, grad, batch, self._get_geometry(), scale)
        self._accumulate_bias_gradient(grad, scale)

    def _format_arguments(self) -> list[str]:
        arguments = super()._format_arguments()
        if set(self._get_per_axis("dilation", 1)) != {1}:
            arguments.append(self._format_per_axis("dilation"))
        if any(self._get_per_axis("adj", 0)):
            arguments.append(self._format_per_axis("adj"))
        return arguments


class SpatialFullConvolution(FullConvolution):
    """Transposed 2-D convolution of (nInputPlane, H, W) or a batch of such: learned upsampling.

        y = bias, then y[f, i dH + u - padH, j dW + v - padW] += weight[c, f, u, v] * x[c, i, j]
        H' = (H - 1) dH - 2 padH + (kH - 1) dilationH + 1 + adjH

    `weight` is (nInputPlane, nOutputPlane / groups, kH, kW). For the input [x, other], adjH and
    adjW are chosen to match the height and width of `other`. Unlike in other convolutions, `padH`
    defaults to 0.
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
        padH: int = 0,
        adjW: int = 0,
        adjH: int = 0,
        groups: int = 1,
        dilationW: int = 1,
        dilationH: int = 1,
    ) -> None:
        window = {"kW": kW, "kH": kH, "dilationW": dilationW, "dilationH": dilationH}
        self._configure_convolution(
            nInputPlane, nOutputPlane, groups, dW=dW, dH=dH, padW=padW, padH=padH, **window
        )
        self._set_output_padding(adjW=adjW, adjH=adjH)


class VolumetricFullConvolution(FullConvolution):
    """Transposed 3-D convolution of (nInputPlane, T, H, W) or a batch of such.

    Each axis follows the formulas of SpatialFullConvolution. Arguments are in the order time,
    width, height. `weight` is (nInputPlane, nOutputPlane / groups, kT, kH, kW).
    """

    axes = "THW"

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kT: int,
        kW: int,
        kH: int,
        dT: int = 1,
        dW: int = 1,
        dH: int = 1,
        padT: int = 0,
        padW: int = 0,
        padH: int = 0,
        adjT: int = 0,
        adjW: int = 0,
        adjH: int = 0,
        groups: int = 1,
    ) -> None:
        padding = {"padT": padT, "padW": padW, "padH": padH}
        self._configure_convolution(
            nInputPlane, nOutputPlane, groups, kT=kT, kW=kW, kH=kH, dT=dT, dW=dW, dH=dH, **padding
        )
        self._set_output_padding(adjT=adjT, adjW=adjW, adjH=adjH)
