"""Pooling and SPP (spatial pyramid pooling)."""

import functools
import math
from typing import Any

import numpy as np

from optim.runtime import Array, Shape, formula

from ... import kernels
from ... import layers as nn
from ...core.checks import expect_shape
from ...layers.pooling.standard import AveragePooling, MaxPooling, Pooling
from ..registry import BuildResult, Layer, chain_modules, register, validate_blob_shape
from ..schema import get_enum_name, is_train_phase
from .convolution import read_per_axis
from .shape import create_flatten

_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
_FLOAT32_MIN = float(np.finfo(np.float32).min)
_MAX_PYRAMID_HEIGHT = 16


class PyramidLevel(Pooling):
    """The base of SPP's levels, whose windows are sized to give `bins` outputs along each axis."""

    ceil_mode = True

    def __init__(self, bins: int) -> None:
        self.bins = bins

    def _create_windows(self, size: Shape) -> list[kernels.Windows]:
        windows = []
        for extent in size:
            kernel = math.ceil(extent / self.bins)
            padding = (kernel * self.bins - extent + 1) // 2
            if padding >= kernel:
                raise ValueError(f"an image of {size} is too small for {self.bins} bins per axis")
            windows.append(self._create_axis_windows(extent, kernel, kernel, (padding, padding)))
        return windows

    def _format_details(self) -> str:
        return f"({self.bins}x{self.bins})"


class MaxBins(PyramidLevel, MaxPooling):
    """The maximum in each of `bins` x `bins` windows of (N, C, H, W): one level of SPP."""


class AverageBins(PyramidLevel, AveragePooling):
    """The mean, padding included, in each of `bins` x `bins` windows: one level of SPP."""


@functools.lru_cache(1024)
def _create_untrimmed_windows(
    size: int, kernel: int, stride: int, is_average: bool
) -> kernels.Windows:
    """Unpadded windows in ceil mode, of which the last may start outside the axis."""
    count = max(math.ceil((size - kernel) / stride), 0) + 1
    starts = np.arange(count) * stride
    with np.errstate(divide="ignore"):
        scales = 1 / np.minimum(kernel, size - starts) if is_average else 1
    return kernels.Windows(size, starts, starts + kernel, 1, scales)


class UntrimmedPooling(Pooling):
    """The base of pooling whose stride may exceed the kernel size.

    Without padding, Caffe then keeps a last window that is entirely outside the image.
    """

    def _create_windows(self, size: Shape) -> list[kernels.Windows]:
        trimmed = super()._create_windows(size)  # also validates the size
        if not self.ceil_mode or any(self._get_per_axis("pad")):
            return trimmed
        is_average = self._get_average_mode() is not None
        axes = zip(size, self._get_per_axis("k"), self._get_per_axis("d"), strict=True)
        return [_create_untrimmed_windows(*axis, is_average) for axis in axes]


class SkippingAveragePooling(UntrimmedPooling, nn.SpatialAveragePooling):
    """Caffe's average pooling with a stride that exceeds the kernel size.

    As in Caffe, a window that starts exactly at the image's end gives NaN, and a later one 0.
    """


@formula
def _clamp_to_float32_min(x: Array) -> Array:
    return np.where(x < _FLOAT32_MIN, _FLOAT32_MIN, x)


class SkippingMaxPooling(UntrimmedPooling, nn.SpatialMaxPooling):
    """Caffe's max pooling with a stride that exceeds the kernel size.

    As in Caffe, a window outside the image gives the lowest finite float32.
    """

    def updateOutput(self, input: Array) -> Array:
        self.output = _clamp_to_float32_min(super().updateOutput(input))
        return self.output


class MaskedMaxPooling(SkippingMaxPooling):
    """Max pooling with two outputs: the maxima, and the index i * W + j of each."""

    def updateOutput(self, input: Array) -> Any:
        maxima = super().updateOutput(input)
        argmax_indices, _ = self._saved
        self.output = [maxima, argmax_indices.astype(input.dtype)]
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array | list[Array]) -> Array:
        return super().updateGradInput(input, gradOutput[0])


@formula
def _compute_sampling_keys(x: Array, uniform: Array) -> Array:
    """x divided by exponential noise. A key is the largest with probability proportional to x."""
    return x / -np.log(uniform + _FLOAT32_TINY)


@formula
def _divide_safely(numerator: Array, denominator: Array) -> Array:
    return numerator / (denominator + _FLOAT32_TINY)


@formula
def _compute_weighted_mean_gradient(x: Array, grad_squares: Array, grad_divisor: Array) -> Array:
    return 2 * x * grad_squares - grad_divisor


class StochasticPooling(UntrimmedPooling):
    """Pooling that samples an element of each window in proportion to its value.

    Training picks x with probability x / sum(x), and evaluation gives sum(x^2) / sum(x) (Zeiler and
    Fergus, 2013). The input must not be negative. `draws`, unless None, overrides the mode.
    """

    replayable = True
    draws: bool | None = None

    def __init__(self, kW: int, kH: int, dW: int, dH: int) -> None:
        self._configure_windows(kW=kW, kH=kH, dW=dW, dH=dH, padW=0, padH=0)

    def updateOutput(self, input: Array) -> Array:
        windows = self._create_windows(input.shape[2:])
        if self.train if self.draws is None else self.draws:
            keys = _compute_sampling_keys(input, kernels.uniform(input))
            sampled_indices = kernels.max_pool(keys, windows)[1]
            self.output = kernels.gather_at_argmax(input, sampled_indices)
            self._saved = sampled_indices, None, None
        else:
            sums = kernels.sum_pool(input, windows)
            square_sums = kernels.sum_pool(kernels.multiply(input, input), windows)
            self.output = _divide_safely(square_sums, sums)
            self._saved = None, sums, self.output
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        sampled_indices, sums, output = self._saved
        size = input.shape[2:]
        if sampled_indices is not None:
            self.gradInput = kernels.scatter_to_argmax(gradOutput, sampled_indices, size)
            return self.gradInput
        windows = self._create_windows(size)
        grad_square_sums = _divide_safely(gradOutput, sums)
        self.gradInput = _compute_weighted_mean_gradient(
            input,
            kernels.sum_pool_backward(grad_square_sums, windows),
            kernels.sum_pool_backward(kernels.multiply(grad_square_sums, output), windows),
        )
        return self.gradInput


def expect_images(layer: Layer) -> None:
    """Require the first bottom to be (N, C, H, W)."""
    expect_shape(np.broadcast_to(0, layer.shape), ("N", "C", "H", "W"))


def _compute_top_shape(module: Pooling, shape: Shape) -> Shape:
    return (*shape[:2], *map(len, module._create_windows(shape[2:])))


def _create_pooling(method: str, kernel: Shape, stride: Shape, has_mask: bool) -> Pooling:
    """The module for Caffe's `pool` method, without padding."""
    kH, kW = kernel
    dH, dW = stride
    skips_elements = dH > kH or dW > kW
    if has_mask:
        return MaskedMaxPooling(kW, kH, dW, dH)
    if method == "MAX":
        return (SkippingMaxPooling if skips_elements else nn.SpatialMaxPooling)(kW, kH, dW, dH)
    if method == "AVE":
        module_class = SkippingAveragePooling if skips_elements else nn.SpatialAveragePooling
        return module_class(kW, kH, dW, dH)
    return StochasticPooling(kW, kH, dW, dH)


@register("Pooling", tops=(1, 2))
def build_pooling(layer: Layer) -> BuildResult:
    expect_images(layer)
    options = layer.spec.pooling_param
    top_count = len(layer.spec.top)
    method = get_enum_name(options, "pool")
    stride = read_per_axis(options, "stride", 2, 1)
    padding = read_per_axis(options, "pad", 2, 0)
    if top_count == 2 and method != "MAX":
        raise ValueError(f"only MAX pooling has a second top, got pool: {method}")
    if options.global_pooling:
        if any(map(options.HasField, ("kernel_size", "kernel_h", "kernel_w"))) or any(padding):
            raise ValueError("global_pooling takes no kernel size and no padding")
        global_shape = (*layer.shape[:2], 1, 1)
        if method == "MAX" and top_count == 1:
            return nn.SpatialAdaptiveMaxPooling(1, 1), [global_shape]
        if method == "AVE":
            return nn.SpatialAdaptiveAveragePooling(1, 1), [global_shape]
        kernel = layer.shape[2:]
    else:
        kernel = read_per_axis(options, "kernel_size", 2, None)
    exceeds_kernel = padding[0] >= kernel[0] or padding[1] >= kernel[1]
    if exceeds_kernel or (any(padding) and method == "STOCHASTIC"):
        raise ValueError(
            "pad must be less than the kernel size, and 0 for STOCHASTIC pooling; "
            f"got pad {padding} and kernel size {kernel}"
        )
    validate_blob_shape(size + 2 * pad for size, pad in zip(layer.shape[2:], padding, strict=True))

    module = _create_pooling(method, kernel, stride, has_mask=top_count == 2)
    module.padH, module.padW = padding  # the constructors reject more than half a window
    module.ceil_mode = options.ceil_mode and get_enum_name(options, "round_mode") == "CEIL"
    if isinstance(module, StochasticPooling):
        module.draws = is_train_phase(layer.spec)
    return module, [_compute_top_shape(module, layer.shape)] * top_count


@register("SPP")
def build_pyramid_pooling(layer: Layer) -> BuildResult:
    expect_images(layer)
    options = layer.spec.spp_param
    method = get_enum_name(options, "pool")
    height = options.pyramid_height
    if method not in ("MAX", "AVE") or not 1 <= height <= _MAX_PYRAMID_HEIGHT:
        raise ValueError(
            f"SPP takes a pyramid_height from 1 to {_MAX_PYRAMID_HEIGHT}, and MAX or AVE pooling; "
            f"got {height} and {method}"
        )
    level_class = MaxBins if method == "MAX" else AverageBins
    levels = [level_class(2**level) for level in range(height)]
    shapes = [_compute_top_shape(level, layer.shape) for level in levels]
    if height == 1:
        return levels[0], shapes
    module = nn.Concat(1)
    for level in levels:
        module.add(chain_modules(level, create_flatten(4, 1)))
    return module, [(layer.shape[0], sum(math.prod(shape[1:]) for shape in shapes))]
