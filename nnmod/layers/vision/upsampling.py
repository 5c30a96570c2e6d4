"""Upsampling of images and volumes, by nearest-neighbour or linear interpolation."""

import functools
from collections.abc import Mapping

import numpy as np

from optim.runtime import Array, Shape

from ... import kernels
from ...core.checks import expect_shape, validate_integer
from ..spatial import SpatialModule

__all__ = ["SpatialUpSamplingBilinear", "SpatialUpSamplingNearest", "UpSampling"]

_SIZE_NAMES = ("odepth", "oheight", "owidth")

type _InterpolationWindows = tuple[list[kernels.Windows], list[kernels.Windows]]


@functools.lru_cache(256)
def _create_interpolation_windows(size: Shape, axis: int, count: int) -> _InterpolationWindows:
    """The windows that weight the lower and the upper neighbour of `count` points along `axis`."""
    coordinates = np.linspace(0, size[axis] - 1, count)
    lower = np.floor(coordinates)
    fraction = coordinates - lower
    lower_windows = [kernels.create_pooling_windows(extent, 1, 1) for extent in size]
    upper_windows = lower_windows.copy()
    lower_windows[axis] = kernels.Windows(size[axis], lower, lower + 1, 1, 1 - fraction)
    upper_windows[axis] = kernels.Windows(size[axis], np.ceil(coordinates), lower + 2, 1, fraction)
    return lower_windows, upper_windows


class UpSamplingBase(SpatialModule):
    """The base of upsampling layers. Nearest-neighbour mode is the transpose of sum pooling."""

    replayable = True
    mode = "nearest"
    scale_factor: int | None = None
    odepth: int | None = None
    oheight: int | None = None
    owidth: int | None = None

    def _set_output_size(self, params: int | Mapping[str, int], keys: tuple[str, ...]) -> None:
        """Set `scale_factor`, or the output sizes from a mapping that may have the `keys`."""
        if not isinstance(params, Mapping):
            self.scale_factor = validate_integer(self, "the scale factor", params)
            return
        if self.mode == "nearest":
            raise ValueError(
                f"{type(self).__name__}: nearest mode takes a scale factor, got {params}"
            )
        if not {"oheight", "owidth"} <= params.keys() <= set(keys):
            raise ValueError(f"{type(self).__name__}: expected the keys {keys}, got {params}")
        for name, value in params.items():
            setattr(self, name, validate_integer(self, name, value))

    def _compute_output_size(self, size: Shape) -> Shape:
        if 0 in size:
            raise ValueError(f"cannot upsample an empty image of size {size}")
        if self.scale_factor is not None:
            return tuple(extent * self.scale_factor for extent in size)
        if (len(size) == 3) != (self.odepth is not None):
            raise ValueError(
                f"odepth is required for volumes and invalid for images, got odepth={self.odepth} "
                f"and an input of size {size}"
            )
        return tuple(getattr(self, name) for name in _SIZE_NAMES[-len(size) :])

    def _create_nearest_windows(self, size: Shape) -> list[kernels.Windows]:
        """The block of the output that repeats each input element."""
        return [
            kernels.create_pooling_windows(new, new // old, new // old)
            for old, new in zip(size, self._compute_output_size(size), strict=True)
        ]

    def _create_linear_stages(self, size: Shape) -> list[_InterpolationWindows]:
        """One interpolation for each axis in turn."""
        output_size = self._compute_output_size(size)
        return [
            _create_interpolation_windows((*output_size[:axis], *size[axis:]), axis, count)
            for axis, count in enumerate(output_size)
        ]

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input)
        size = batch.shape[2:]
        if self.mode == "nearest":
            batch = kernels.sum_pool_backward(batch, self._create_nearest_windows(size))
        else:
            for stage in self._create_linear_stages(size):
                lower, upper = (kernels.sum_pool(batch, windows) for windows in stage)
                batch = kernels.add(lower, upper, out=lower)
        self.output = self._restore_layout(batch, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        grad = self._as_batch(gradOutput)
        size = self._as_batch(input).shape[2:]
        if self.mode == "nearest":
            grad = kernels.sum_pool(grad, self._create_nearest_windows(size))
        else:
            for stage in reversed(self._create_linear_stages(size)):
                lower, upper = (kernels.sum_pool_backward(grad, windows) for windows in stage)
                grad = kernels.add(lower, upper, out=lower)
        self.gradInput = self._restore_layout(grad, input)
        return self.gradInput

    def _format_details(self) -> str:
        sizes = self.scale_factor, self.odepth, self.oheight, self.owidth
        return f"({', '.join(str(size) for size in sizes if size)})"


class SpatialUpSamplingNearest(UpSamplingBase):
    """Enlarges (C, H, W) or a batch of such by an integer factor, repeating each pixel.

    y[c, i, j] = x[c, i // scale, j // scale].
    """

    def __init__(self, scale: int) -> None:
        self._set_output_size(scale, ())


class SpatialUpSamplingBilinear(UpSamplingBase):
    """Resizes (C, H, W) or a batch of such by bilinear interpolation, with aligned corners.

    y[c, i, j] = x[c] interpolated at (i (H - 1) / (H' - 1), j (W - 1) / (W' - 1)). `params` is an
    integer factor, or the output size as {"oheight": H', "owidth": W'}.
    """

    mode = "linear"

    def __init__(self, params: int | Mapping[str, int]) -> None:
        self._set_output_size(params, _SIZE_NAMES[1:])


class UpSampling(UpSamplingBase):
    """Nearest-neighbour or linear upsampling of (N, C, H, W) or (N, C, T, H, W).

    `mode` is "nearest" or "linear" (also spelt "bilinear" or "trilinear"); the formulas are those
    of SpatialUpSamplingNearest and SpatialUpSamplingBilinear. `params` is an integer factor, or in
    linear mode a dict of "oheight", "owidth" and, for volumes, "odepth".
    """

    def __init__(self, params: int | Mapping[str, int], mode: str = "nearest") -> None:
        if mode not in ("nearest", "linear", "bilinear", "trilinear"):
            raise ValueError(f'UpSampling: mode must be "nearest" or "linear", got {mode!r}')
        self.mode = "nearest" if mode == "nearest" else "linear"
        self._set_output_size(params, _SIZE_NAMES)

    def _as_batch(self, x: Array, channels: int | str = "C") -> Array:
        expect_shape(x, ("N", "C", "H", "W"), ("N", "C", "T", "H", "W"))
        return x

    def _format_details(self) -> str:
        size = "x".join(str(size) for size in (self.odepth, self.oheight, self.owidth) if size)
        return f"({size or f'{self.scale_factor}x'}, {self.mode})"
