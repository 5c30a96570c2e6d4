"""Convolution and pooling in the configurations that no built-in layer has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optim.runtime import Array, Shape

from .... import kernels
from ....layers.spatial import broadcast_per_channel, sum_per_channel
from .base import Gradients, Operator, register_operator, validate_size
from .indexing import pad_or_crop, take_along_axis, upload_array

type Padding = tuple[tuple[int, int], ...]


@dataclass
class WindowOperator(Operator):
    """The attributes that convolution and pooling share."""

    auto_pad: str = "NOTSET"
    dilations: Sequence[int] = ()
    kernel_shape: Sequence[int] = ()
    pads: Sequence[int] = ()
    strides: Sequence[int] = ()
    is_host_evaluable = False

    def __post_init__(self) -> None:
        if self.auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise ValueError(f"auto_pad is {self.auto_pad!r}, which is not supported")
        for name in ("dilations", "kernel_shape", "strides", "pads"):
            minimum = int(name != "pads")
            if not all(minimum <= value < 2**24 for value in getattr(self, name)):
                raise ValueError(
                    f"{name} must be from {minimum} to 2^24, got {getattr(self, name)}"
                )

    @property
    def pads_to_same_size(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def get_strides(self, rank: int) -> Shape:
        return tuple(self.strides) or (1,) * rank

    def get_dilations(self, rank: int) -> Shape:
        return tuple(self.dilations) or (1,) * rank

    def get_spans(self, kernel: Sequence[int]) -> Array:
        """The extent of the dilated kernel along each axis."""
        if self.kernel_shape and tuple(self.kernel_shape) != tuple(kernel):
            raise ValueError(f"kernel_shape is {self.kernel_shape}, but the weight has {kernel}")
        return (np.array(kernel) - 1) * self.get_dilations(len(kernel)) + 1

    def get_explicit_padding(self, rank: int) -> Padding:
        pads = self.pads or (0,) * 2 * rank
        return tuple(zip(pads[:rank], pads[rank:], strict=True))

    def _split_padding(self, totals: Array) -> Padding:
        halves = [(total // 2, total - total // 2) for total in totals.tolist()]
        return tuple(pair if self.auto_pad == "SAME_UPPER" else pair[::-1] for pair in halves)

    def _get_padding(self, size: Shape, kernel: Sequence[int]) -> Padding:
        spans = self.get_spans(kernel)
        if not self.pads_to_same_size:
            return self.get_explicit_padding(len(size))
        remainders = (np.array(size) - 1) % self.get_strides(len(size))
        return self._split_padding(np.maximum(spans - 1 - remainders, 0))


@register_operator
class Conv(WindowOperator):
    group: int = 1

    def _get_geometry(self, x: Array, weight: Array) -> kernels.ConvolutionGeometry:
        rank = weight.ndim - 2
        padding = self._get_padding(x.shape[2:], weight.shape[2:])
        strides = self.get_strides(rank)
        return kernels.ConvolutionGeometry(strides, padding, self.get_dilations(rank), self.group)

    def compute(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        geometry = self._get_geometry(x, weight)
        validate_size(x.shape[:2] + geometry.get_padded_size(x.shape[2:]))
        return kernels.convolve(x, weight, bias, geometry)

    def backpropagate(
        self, gradient: Array, output: Array, x: Array, weight: Array, bias: Array | None = None
    ) -> Gradients:
        geometry = self._get_geometry(x, weight)
        weight_gradient = kernels.zeros(weight.shape, gradient)
        kernels.accumulate_weight_gradient(weight_gradient, x, gradient, geometry)
        input_gradient = kernels.convolve_transposed(gradient, weight, geometry, x.shape[2:])
        return input_gradient, weight_gradient, sum_per_channel(gradient)


@register_operator
class ConvTranspose(WindowOperator):
    """Computes the output without padding, and then crops it or extends it with zeros."""

    group: int = 1
    output_padding: Sequence[int] = ()
    output_shape: Sequence[int] = ()

    def _get_layout(
        self, x: Array, weight: Array
    ) -> tuple[kernels.ConvolutionGeometry, Shape, Padding]:
        """The geometry and the output size without padding, and the amounts to add to that."""
        rank = weight.ndim - 2
        strides = self.get_strides(rank)
        size = (np.array(x.shape[2:]) - 1) * strides + self.get_spans(weight.shape[2:])
        extra = np.array(self.output_padding or (0,) * rank)
        if self.output_shape or self.pads_to_same_size:
            expected = self.output_shape[-rank:] or np.array(x.shape[2:]) * strides
            totals = size + extra - expected
            padding = self._split_padding(np.maximum(totals, 0))
            extra = extra - np.minimum(totals, 0)
        else:
            padding = self.get_explicit_padding(rank)
        validate_size([len(x), weight.shape[1] * self.group, *(size + extra).tolist()])
        amounts = tuple((-a, n - b) for (a, b), n in zip(padding, extra.tolist(), strict=True))
        dilations = self.get_dilations(rank)
        geometry = kernels.ConvolutionGeometry(strides, ((0, 0),) * rank, dilations, self.group)
        return geometry, tuple(size.tolist()), ((0, 0), (0, 0), *amounts)

    def compute(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        geometry, size, amounts = self._get_layout(x, weight)
        y = pad_or_crop(kernels.convolve_transposed(x, weight, geometry, size), amounts, 0.0)
        return y if bias is None else kernels.add(y, broadcast_per_channel(bias, y.ndim))

    def backpropagate(
        self, gradient: Array, output: Array, x: Array, weight: Array, bias: Array | None = None
    ) -> Gradients:
        geometry, _, amounts = self._get_layout(x, weight)
        full = pad_or_crop(gradient, [(-before, -after) for before, after in amounts], 0.0)
        weight_gradient = kernels.zeros(weight.shape, gradient)
        kernels.accumulate_weight_gradient(weight_gradient, full, x, geometry)
        input_gradient = kernels.convolve(full, weight, None, geometry)
        return input_gradient, weight_gradient, sum_per_channel(gradient)


@dataclass
class PoolingOperator(WindowOperator):
    ceil_mode: int = 0

    def _create_windows(self, x: Array) -> list[kernels.Windows]:
        size = x.shape[2:]
        padding = self._get_padding(size, self.kernel_shape)
        validate_size([*x.shape[:2], *(n + sum(p) for n, p in zip(size, padding, strict=True))])
        strides = self.get_strides(len(size))
        dilations = self.get_dilations(len(size))
        axes = zip(size, self.kernel_shape, strides, padding, dilations, strict=True)
        return [self._create_axis_windows(*axis) for axis in axes]

    def _create_axis_windows(
        self, size: int, kernel: int, stride: int, padding: tuple[int, int], dilation: int
    ) -> kernels.Windows:
        rounds_up = bool(self.ceil_mode) and self.auto_pad == "NOTSET"
        return kernels.create_pooling_windows(size, kernel, stride, padding, dilation, rounds_up)


@register_operator
class MaxPool(PoolingOperator):
    storage_order: int = 0  # of MaxPoolIndices

    def compute(self, x: Array) -> Array:
        return kernels.max_pool(x, self._create_windows(x))[0]

    def backpropagate(self, gradient: Array, output: Array, x: Array) -> Gradients:
        argmax_indices = kernels.max_pool(x, self._create_windows(x))[1]
        return [kernels.scatter_to_argmax(gradient, argmax_indices, x.shape[2:])]


@register_operator
class MaxPoolIndices(MaxPool):
    """MaxPool's second output: the index of each maximum in the flattened input."""

    def compute(self, x: Array) -> Array:
        argmax_indices = kernels.max_pool(x, self._create_windows(x))[1]
        channel_size = math.prod(x.shape[2:])
        offsets = np.arange(channel_size).reshape(
            x.shape[2:], order="F" if self.storage_order else "C"
        )
        positions = kernels.copy(
            argmax_indices, kernels.empty(argmax_indices.shape, x, dtype=np.int64)
        )
        table = upload_array(offsets.ravel().astype(np.float64), x)
        selected = take_along_axis(table, kernels.reshape(positions, (-1,)), 0)
        starts = upload_array(np.arange(0, x.size, channel_size, dtype=np.float64)[:, None], x)
        indices = kernels.add(kernels.reshape(selected, (len(starts), -1)), starts)
        result = kernels.empty(positions.shape, positions)
        return kernels.copy(kernels.reshape(indices, result.shape), result)

    def infer_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        return np.dtype(np.int64)


@register_operator
class AveragePool(PoolingOperator):
    count_include_pad: int = 0

    def _create_axis_windows(
        self, size: int, kernel: int, stride: int, padding: tuple[int, int], dilation: int
    ) -> kernels.Windows:
        count = len(super()._create_axis_windows(size, kernel, stride, padding, dilation))
        starts = np.arange(count) * stride - padding[0]
        bounds = (-padding[0], size + padding[1]) if self.count_include_pad else (0, size)
        first, stop = (np.clip(-((starts - bound) // dilation), 0, kernel) for bound in bounds)
        stops = starts + (kernel - 1) * dilation + 1
        return kernels.Windows(size, starts, stops, dilation, 1 / np.maximum(stop - first, 1))

    def compute(self, x: Array) -> Array:
        return kernels.sum_pool(x, self._create_windows(x))

    def backpropagate(self, gradient: Array, output: Array, x: Array) -> Gradients:
        return [kernels.sum_pool_backward(gradient, self._create_windows(x))]
