"""Convolution, Deconvolution and Im2col."""

import math
import string
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optim.runtime import Array, Shape

from ... import kernels
from ... import layers as nn
from ...core.module import Module
from ...layers.convolution.standard import Convolution
from ...layers.convolution.transposed import FullConvolution
from ..registry import BuildResult, Layer, register, validate_blob_shape
from ..schema import Message

MAX_BOTTOM_COUNT = 64


class ConvolutionND(Convolution):
    """A convolution of (N, C, *size) over any number of axes, each named by a letter of `axes`."""

    def __init__(
        self, input_channels: int, output_channels: int, groups: int, axes: str, **geometry: int
    ) -> None:
        self.axes = axes  # type: ignore[misc]
        self._configure_convolution(input_channels, output_channels, groups, **geometry)

    def _format_geometry(self) -> str:
        return "x".join(map(str, self._get_per_axis("k")))


class DeconvolutionND(ConvolutionND, FullConvolution):
    """The transpose of ConvolutionND."""


class Im2col(Module):
    """y[n, (c, *k), *p] = x[n, c, p * stride + k * dilation - pad]: a convolution's patches."""

    takes = "array"
    replayable = True

    def __init__(self, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape) -> None:
        self.kernel = kernel
        self.stride = stride
        self.pad = pad
        self.dilation = dilation

    def infer_shape(self, input_shape: Shape) -> Shape:
        size = self._get_geometry().get_output_size(input_shape[2:], self.kernel)
        return (input_shape[0], input_shape[1] * math.prod(self.kernel), *size)

    def _get_geometry(self) -> kernels.ConvolutionGeometry:
        padding = tuple((size, size) for size in self.pad)
        return kernels.ConvolutionGeometry(self.stride, padding, self.dilation)

    def _iter_taps(self, padded: Array, patches: Array) -> Iterator[tuple[Array, Array]]:
        """For each kernel position, the corresponding views of the padded input and the output."""
        geometry = self._get_geometry()
        tap_count = math.prod(self.kernel)
        for index, position in enumerate(np.ndindex(self.kernel)):
            yield (
                padded[geometry.get_tap_index(position, patches.shape[2:])],
                patches[:, index::tap_count],
            )

    def updateOutput(self, input: Array) -> Array:
        output = kernels.empty(self.infer_shape(input.shape), input)
        padded = kernels.pad(input, self._get_geometry().padding)
        for window, channels in self._iter_taps(padded, output):
            kernels.copy(window, channels)
        self.output = output
        return output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        geometry = self._get_geometry()
        padded = kernels.zeros(
            (*input.shape[:2], *geometry.get_padded_size(input.shape[2:])), input
        )
        for window, channels in self._iter_taps(padded, gradOutput):
            kernels.add_scaled(window, channels)
        self.gradInput = padded[geometry.get_interior_index(input.shape[2:])]
        return self.gradInput


class _Window(NamedTuple):
    """One value per spatial axis in each field."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape


def read_per_axis(options: Message, field: str, axis_count: int, default: int | None) -> Shape:
    """A setting that is written once, once per axis, or as a pair of `_h` and `_w` fields."""
    values = getattr(options, field)
    if isinstance(values, int):  # not a repeated field in pooling_param
        values = [values] if options.HasField(field) else []
    stem = field.removesuffix("_size")
    pair_fields = [] if field == "dilation" else [f"{stem}_h", f"{stem}_w"]
    if any(map(options.HasField, pair_fields)):
        if values or axis_count != 2:
            raise ValueError(
                f"{' and '.join(pair_fields)} need 2 spatial axes and no {field}, "
                f"got {axis_count} axes and {field} {list(values)}"
            )
        values = [getattr(options, name) for name in pair_fields]
    if not values and default is None:
        raise ValueError(f"{field} is missing")
    values = list(values) or [default]
    if len(values) not in (1, axis_count) or (field != "pad" and 0 in values):
        raise ValueError(
            f"expected one positive {field}, or one for each of {axis_count} axes; got {values}"
        )
    return tuple(values * (axis_count // len(values)))


def _read_window(layer: Layer, channel_axis: int) -> _Window:
    options = layer.spec.convolution_param
    axis_count = len(layer.shape) - channel_axis - 1
    if not axis_count:
        raise ValueError(f"the bottom {layer.shape} has no axes after the channel axis")
    return _Window(
        kernel=read_per_axis(options, "kernel_size", axis_count, None),
        stride=read_per_axis(options, "stride", axis_count, 1),
        pad=read_per_axis(options, "pad", axis_count, 0),
        dilation=read_per_axis(options, "dilation", axis_count, 1),
    )


def _merge_batch_axes(module: Module, channel_axis: int, rank: int) -> Module:
    """Caffe treats all axes before the channel axis as the batch."""
    return module if channel_axis <= 1 else nn.Bottle(module, rank - channel_axis + 1)


def _create_convolution(
    input_channels: int, output_channels: int, groups: int, window: _Window, transposed: bool
) -> Convolution:
    axis_count = len(window.kernel)
    axes = "THW"[-axis_count:] if axis_count <= 3 else string.ascii_letters[:axis_count]
    is_dilated = max(window.dilation) > 1
    settings = {"k": window.kernel, "d": window.stride, "pad": window.pad}
    if is_dilated:
        settings["dilation"] = window.dilation
    arguments = {  # Torch7's argument names, such as kW and padH
        prefix + letter: value
        for prefix, values in settings.items()
        for letter, value in zip(axes, values, strict=True)
    }
    if axes != "HW":
        general_class = DeconvolutionND if transposed else ConvolutionND
        return general_class(input_channels, output_channels, groups, axes, **arguments)
    spatial_class: type[Convolution]
    if transposed:
        spatial_class = nn.SpatialFullConvolution
    else:
        spatial_class = nn.SpatialDilatedConvolution if is_dilated else nn.SpatialConvolution
    return spatial_class(input_channels, output_channels, groups=groups, **arguments)


@register("Convolution", (1, MAX_BOTTOM_COUNT), (1, MAX_BOTTOM_COUNT))
@register("Deconvolution", (1, MAX_BOTTOM_COUNT), (1, MAX_BOTTOM_COUNT))
def build_convolution(layer: Layer) -> BuildResult:
    options = layer.spec.convolution_param
    bottom_count = len(layer.shapes)
    if bottom_count != len(layer.spec.top) or len(set(layer.shapes)) > 1:
        raise ValueError(
            "expected bottoms of equal shape and one top for each, "
            f"got {layer.shapes} and {len(layer.spec.top)} tops"
        )
    axis = layer.axis(options.axis)
    window = _read_window(layer, axis)
    if not options.num_output or not options.group:
        raise ValueError(
            f"num_output and group must be at least 1, got {options.num_output} and {options.group}"
        )
    channels = layer.shape[axis]
    validate_blob_shape((channels, max(options.num_output // options.group, 1), *window.kernel))
    transposed = layer.spec.type == "Deconvolution"
    convolution = _create_convolution(
        channels, options.num_output, options.group, window, transposed
    )
    layer.blob(convolution, "weight", options.weight_filler)
    if options.bias_term:
        layer.blob(convolution, "bias", options.bias_filler)
    else:
        convolution.noBias()
    input_size = layer.shape[axis + 1 :]
    if isinstance(convolution, FullConvolution):
        output_size = convolution._compute_output_size(input_size, None)
    else:
        output_size = convolution._get_geometry().get_output_size(input_size, window.kernel)
    module = _merge_batch_axes(convolution, axis, len(layer.shape))
    if bottom_count > 1:
        module = nn.ParallelTable(*[module] * bottom_count)
    return module, [(*layer.shape[:axis], options.num_output, *output_size)] * bottom_count


@register("ConvolutionDepthwise")
@register("DepthwiseConvolution")
def build_depthwise_convolution(layer: Layer) -> BuildResult:
    """One group per channel. ConvolutionDepthwise also has one output for each, whatever is set."""
    options = layer.spec.convolution_param
    channel_count = layer.shape[layer.axis(options.axis)]
    for field in ("group", "num_output"):
        if layer.spec.type == "ConvolutionDepthwise" or not options.HasField(field):
            setattr(options, field, channel_count)
    return build_convolution(layer)


@register("Im2col")
def build_im2col(layer: Layer) -> BuildResult:
    axis = layer.axis(layer.spec.convolution_param.axis)
    module = Im2col(*_read_window(layer, axis))
    top_shape = (*layer.shape[:axis], *module.infer_shape((1, *layer.shape[axis:]))[1:])
    if axis == 0:
        return nn.Sequential(nn.Unsqueeze(0), module, nn.Select(0, 0)), [top_shape]
    return _merge_batch_axes(module, axis, len(layer.shape)), [top_shape]
