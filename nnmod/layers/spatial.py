"""The base of layers whose input has channels and spatial axes: sequences, images and volumes."""

from typing import ClassVar

from optim.runtime import Array

from .. import kernels
from ..core.checks import expect_shape, validate_integer
from ..core.module import Module


def broadcast_per_channel(vector: Array, rank: int) -> Array:
    """A view of the vector (C,) as (1, C, 1, ...), with `rank` axes."""
    return vector[(None, ..., *(None,) * (rank - 2))]


def get_non_channel_axes(batch: Array) -> tuple[int, ...]:
    """All axes of (N, C, ...) except C."""
    return (0, *range(2, batch.ndim))


def sum_per_channel(batch: Array) -> Array:
    """The vector (C,) of sums over all other axes of (N, C, ...)."""
    return kernels.reduce_sum(batch, get_non_channel_axes(batch)).reshape(-1)


class SpatialModule(Module):
    """Converts between a layer's input layout and the (N, C, *size) that kernels take."""

    takes = "array"

    axes: ClassVar[str] = "HW"
    """The spatial axes in array order. They are also the suffixes of attributes: kH, dH, padH."""

    channels_last: ClassVar[bool] = False
    """Whether a sample is (T, C), as in the Temporal layers, rather than (C, *size)."""

    # The window's size (k), stride (d), padding and dilation. A layer sets those that it uses.
    kT: int
    kW: int
    kH: int
    dT: int
    dW: int
    dH: int
    padT: int
    padW: int
    padH: int
    dilationT: int
    dilationW: int
    dilationH: int

    def _set_geometry(self, geometry: dict[str, int]) -> None:
        """Validate and set attributes such as kW, dW, padW and dilationW."""
        for name, value in geometry.items():
            minimum = 0 if name.startswith("pad") else 1
            setattr(self, name, validate_integer(self, name, value, minimum))

    def _get_argument_axes(self) -> list[str]:
        """The axes in the order of Torch7's arguments: time, width, height."""
        return [axis for axis in "TWH" if axis in self.axes]

    def _get_per_axis(self, prefix: str, default: int | None = None) -> tuple[int, ...]:
        """The attributes with this prefix in array order: (kH, kW) for "k"."""
        if default is None:
            return tuple(getattr(self, prefix + axis) for axis in self.axes)
        return tuple(getattr(self, prefix + axis, default) for axis in self.axes)

    def _get_padding(self) -> tuple[tuple[int, int], ...]:
        """The padding before and after each spatial axis."""
        return tuple((amount, amount) for amount in self._get_per_axis("pad", 0))

    def _as_batch(self, x: Array, channels: int | str = "C") -> Array:
        """A view of a sample or a batch as (N, C, *size). An integer `channels` is validated."""
        sample = (*self.axes, channels) if self.channels_last else (channels, *self.axes)
        expect_shape(x, ("N", *sample), sample)
        batch = x[None] if x.ndim == len(sample) else x
        return batch.swapaxes(1, 2) if self.channels_last else batch

    def _restore_layout(self, batch: Array, input: Array) -> Array:
        """The inverse of `_as_batch`, for a result that was computed from `input`."""
        batch = batch.swapaxes(1, 2) if self.channels_last else batch
        return batch[0] if input.ndim < batch.ndim else batch

    def _format_per_axis(self, prefix: str, separator: str = ",") -> str:
        """The attributes with this prefix as Torch7 prints them: width before height."""
        values = (getattr(self, prefix + axis, 0) for axis in self._get_argument_axes())
        return separator.join(map(str, values))

    def _format_geometry(self) -> str:
        """The window, the stride and any padding, as Torch7 prints them."""
        parts = [self._format_per_axis("k", "x"), self._format_per_axis("d")]
        if any(self._get_per_axis("pad", 0)):
            parts.append(self._format_per_axis("pad"))
        return ", ".join(parts)
