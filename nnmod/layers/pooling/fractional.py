"""Max pooling with random, uneven strides (Graham, 2014)."""

import math
from typing import Self

import numpy as np

from optim.runtime import Array, Shape, namespace
from optim.runtime.context import TRACER

from ... import kernels
from ...core.checks import validate_float, validate_integer
from ...kernels.random import generator
from ..spatial import SpatialModule

__all__ = ["SpatialFractionalMaxPooling", "VolumetricFractionalMaxPooling"]


class FractionalMaxPooling(SpatialModule):
    """The base of fractional pooling. It pools at stride 1, then selects windows per channel."""

    newRandomPool = False  # Torch7's name, although True keeps the previous windows
    randomSamples: Array | None = None
    poolSizeT: int
    poolSizeW: int
    poolSizeH: int
    outT: int | None = None
    outW: int | None = None
    outH: int | None = None
    ratioT: float | None = None
    ratioW: float | None = None
    ratioH: float | None = None

    def _configure_axes(self, **axes: tuple[int, float]) -> None:
        """From W=(window, output), set poolSizeW and outW or ratioW; likewise for other axes."""
        outputs = [
            validate_float(self, f"out{axis}", output, 0) for axis, (_, output) in axes.items()
        ]
        are_ratios = all(0 < output < 1 for output in outputs)
        for axis, (window, output) in axes.items():
            setattr(self, f"poolSize{axis}", validate_integer(self, f"poolSize{axis}", window))
            if are_ratios:
                setattr(self, f"ratio{axis}", float(output))
            elif output >= 1:
                setattr(self, f"out{axis}", validate_integer(self, f"out{axis}", output))
            else:
                raise ValueError(
                    f"{type(self).__name__}: give all output sizes as integers, or all as ratios "
                    f"between 0 and 1; got {outputs}"
                )

    def fixPoolingRegions(self, val: bool = True) -> Self:
        """Keep the latest windows while the numbers of samples and channels are unchanged."""
        self.newRandomPool = val
        return self

    def clearState(self) -> Self:
        self.randomSamples = None
        return super().clearState()

    def _draw_offsets(self, batch: Array) -> Array:
        """A value from [0, 1) per sample, channel and axis, in the order time, width, height."""
        shape = (*batch.shape[:2], len(self.axes))
        if self.randomSamples is None or self.randomSamples.shape != shape:
            self.randomSamples = kernels.constant(generator.random(shape, np.float32), batch)
        elif not self.newRandomPool and TRACER.get() is None:  # curvature keeps the windows
            self.randomSamples[...] = kernels.constant(generator.random(shape, np.float32), batch)
        return self.randomSamples

    def _select_windows(self, batch: Array, window_counts: Shape) -> Array:
        """The selected windows, as flat indices among the `window_counts` windows at stride 1."""
        xp = namespace(batch)
        offsets = self._draw_offsets(batch).astype(np.float64)
        rank = len(self.axes)
        flat_indices = xp.zeros((), np.int32)
        for index, axis in enumerate(self.axes):
            size = batch.shape[2 + index]
            window_count = window_counts[index]
            count = getattr(self, f"out{axis}") or math.floor(size * getattr(self, f"ratio{axis}"))
            if not 1 <= count <= window_count:
                raise ValueError(
                    f"the output size along {axis} must be from 1 to {window_count} for an input "
                    f"size of {size}, got {count}"
                )
            offset = offsets[..., self._get_argument_axes().index(axis), None]
            stride = (window_count - 1) / max(count - 1, 1)
            starts = xp.floor((xp.arange(count) + offset) * stride) - xp.floor(offset * stride)
            starts[..., -1] = window_count - 1
            shape = (*batch.shape[:2], *(count if other == index else 1 for other in range(rank)))
            flat_indices = flat_indices * window_count + starts.astype(np.int32).reshape(shape)
        return flat_indices

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input)
        size = batch.shape[2:]
        windows = [
            kernels.create_pooling_windows(extent, window, 1)
            for extent, window in zip(size, self._get_per_axis("poolSize"), strict=True)
        ]
        maxima, argmax_indices = kernels.max_pool(batch, windows)
        window_indices = self._select_windows(batch, maxima.shape[2:])
        self._saved = window_indices, argmax_indices, size
        self.output = self._restore_layout(kernels.gather_at_argmax(maxima, window_indices), input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        window_indices, argmax_indices, size = self._saved
        grad = self._as_batch(gradOutput)
        grad_maxima = kernels.scatter_to_argmax(grad, window_indices, argmax_indices.shape[2:])
        gradInput = kernels.scatter_to_argmax(grad_maxima, argmax_indices, size)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput

    def _format_details(self) -> str:
        outputs = self._format_per_axis("ratio" if self.outW is None else "out", "x")
        return f"({outputs}, {self._format_per_axis('poolSize')})"


class SpatialFractionalMaxPooling(FractionalMaxPooling):
    """2-D max pooling over poolSizeH x poolSizeW windows at random, uneven strides.

    Takes (C, H, W) or a batch of such, and gives (C, outH, outW). If both are between 0 and 1 they
    are ratios: H' = floor(H outH). Each channel draws new windows at every call, in evaluation mode
    too, until `fixPoolingRegions()`.
    """

    def __init__(self, poolSizeW: int, poolSizeH: int, outW: float, outH: float) -> None:
        self._configure_axes(W=(poolSizeW, outW), H=(poolSizeH, outH))


class VolumetricFractionalMaxPooling(FractionalMaxPooling):
    """3-D max pooling of (C, T, H, W) or a batch of such, at random, uneven strides.

    Each axis follows the rules of SpatialFractionalMaxPooling.
    """

    axes = "THW"

    def __init__(
        self, poolSizeT: int, poolSizeW: int, poolSizeH: int, outT: float, outW: float, outH: float
    ) -> None:
        self._configure_axes(T=(poolSizeT, outT), W=(poolSizeW, outW), H=(poolSizeH, outH))
