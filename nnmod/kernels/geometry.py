"""The window positions of convolution and pooling. Spatial axes are in array order."""

import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Shape

type SpatialIndex = tuple[EllipsisType | slice, ...]


class ConvolutionGeometry(NamedTuple):
    """The hyperparameters of a convolution, with one entry for each spatial axis."""

    stride: Shape
    padding: tuple[tuple[int, int], ...]  # zeros before and after
    dilation: Shape
    groups: int = 1

    def has_unit_steps(self) -> bool:
        """Whether there is one group, and no stride or dilation."""
        return {*self.stride, *self.dilation, self.groups} == {1}

    def get_padded_size(self, size: Shape) -> Shape:
        axes = zip(size, self.padding, strict=True)
        return tuple(before + length + after for length, (before, after) in axes)

    def get_interior_index(self, size: Shape) -> SpatialIndex:
        """The index that removes the padding from a padded input of original size `size`."""
        axes = zip(size, self.padding, strict=True)
        return (..., *(slice(before, before + length) for length, (before, _) in axes))

    def get_output_size(self, size: Shape, kernel: Shape) -> Shape:
        if min(*self.stride, *self.dilation, *kernel) < 1 or min(map(min, self.padding)) < 0:
            raise ValueError(
                "kernel, stride and dilation must be positive, padding not negative; got "
                f"kernel={kernel}, stride={self.stride}, dilation={self.dilation}, "
                f"padding={self.padding}"
            )
        spans = self._get_kernel_spans(kernel)
        padded_size = self.get_padded_size(size)
        axes = zip(padded_size, spans, self.stride, strict=True)
        output_size = tuple((length - span) // stride + 1 for length, span, stride in axes)
        if min(output_size) < 1:
            raise ValueError(
                f"the kernel spans {spans}, but the input is only {padded_size} when padded"
            )
        return output_size

    def get_backward_geometry(self, kernel: Shape) -> ConvolutionGeometry:
        """For stride 1, the geometry in which the flipped kernel gives the input gradient."""
        axes = zip(self._get_kernel_spans(kernel), self.padding, strict=True)
        padding = tuple((span - 1 - before, span - 1 - after) for span, (before, after) in axes)
        return self._replace(padding=padding)

    def get_tap_index(self, tap: Sequence[int], output_size: Shape) -> SpatialIndex:
        """The index of the padded input elements that the kernel element `tap` multiplies."""
        slices = []
        for position, dilation, stride, length in zip(
            tap, self.dilation, self.stride, output_size, strict=True
        ):
            start = position * dilation
            slices.append(slice(start, start + (length - 1) * stride + 1, stride))
        return (..., *slices)

    def _get_kernel_spans(self, kernel: Shape) -> Shape:
        axes = zip(kernel, self.dilation, strict=True)
        return tuple((length - 1) * dilation + 1 for length, dilation in axes)


class Windows:
    """The pooling windows along one axis of `size` elements.

    Window i covers `range(starts[i], stops[i], step)`, clipped to the axis. Its sum is multiplied
    by `scales[i]`.
    """

    def __init__(
        self, size: int, starts: ArrayLike, stops: ArrayLike, step: int = 1, scales: ArrayLike = 1
    ) -> None:
        if step < 1:
            raise ValueError(f"the dilation must be positive, got {step}")
        starts = np.asarray(starts, np.int64)
        self.size = int(size)
        self.step = int(step)
        self.starts = np.where(starts < 0, starts % step, starts)
        self.stops = np.minimum(np.broadcast_to(stops, starts.shape), size).astype(np.int64)
        self.scales = np.broadcast_to(scales, starts.shape).astype(np.float64)

    def __len__(self) -> int:
        return len(self.starts)


@functools.lru_cache(1024)
def create_pooling_windows(
    size: int,
    kernel: int,
    stride: int,
    padding: tuple[int, int] = (0, 0),
    dilation: int = 1,
    ceil: bool = False,
    average: str | None = None,
) -> Windows:
    """Evenly spaced windows. `ceil` adds a partial window if trailing elements are uncovered.

    `average` divides each sum by the window's length within the "padded" or "unpadded" input.
    """
    before, after = padding
    span = (kernel - 1) * dilation + 1
    last_start = size + before + after - span
    count = (-(-last_start // stride) if ceil else last_start // stride) + 1
    if (count - 1) * stride >= size + before:  # the last window would start after the input
        count -= 1
    if count < 1:
        raise ValueError(f"a window of {span} does not fit in {size + before + after} elements")
    if size < 1:
        raise ValueError(f"cannot pool an empty image: an axis has size {size}")
    starts = np.arange(count) * stride - before
    if average is None:
        return Windows(size, starts, starts + span, dilation)
    low, high = {"padded": (-before, size + after), "unpadded": (0, size)}[average]
    lengths = np.minimum(starts + span, high) - np.maximum(starts, low)
    return Windows(size, starts, starts + span, dilation, 1 / np.maximum(lengths, 1))
