"""Layers that pad their input."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

from optim.runtime import Array

from ... import kernels
from ...core.checks import expect_shape, validate_axis, validate_float, validate_integer
from ...core.module import Module
from ..axes import replace_axis, select_along_axis, validate_optional_integer

__all__ = [
    "Padding",
    "SpatialReflectionPadding",
    "SpatialReplicationPadding",
    "SpatialZeroPadding",
    "VolumetricReplicationPadding",
]

type Segment = tuple[slice, slice]  # a range of an output's axis, and its source in the input

_EDGE_SLICES = slice(1), slice(-1, None)


class Padding(Module):
    """y is x with |pad| entries of `value` inserted along the axis `dim`.

    A negative `pad` inserts them `index` entries from the start, and a positive one `index` entries
    from the end. As in Torch7, if `nInputDim` is given and the input has another number of axes,
    the first axis is the batch and a non-negative `dim` counts after it.
    """

    takes = "array"
    replayable = True
    nInputDim: int | None = None
    index = 0

    def __init__(
        self, dim: int, pad: int, nInputDim: int | None = None, value: float = 0.0, index: int = 0
    ) -> None:
        self.dim = validate_integer(self, "dim", dim, None)
        self.pad = validate_integer(self, "pad", pad, None)
        self.nInputDim = validate_optional_integer(self, "nInputDim", nInputDim)
        self.value = validate_float(self, "value", value)
        self.index = validate_integer(self, "index", index, 0)

    def _get_axis(self, input: Array) -> int:
        has_batch_axis = self.dim >= 0 and self.nInputDim not in (None, input.ndim)
        return validate_axis(self.dim + has_batch_axis, input.ndim)

    def _locate_padding(self, input: Array) -> tuple[int, int, int]:
        """The axis, and the start and stop of the inserted entries in the output."""
        axis = self._get_axis(input)
        size = input.shape[axis]
        if self.index > size:
            raise ValueError(
                f"index is {self.index}, but axis {axis} of {input.shape} allows 0 to {size}"
            )
        start = size - self.index if self.pad > 0 else self.index
        return axis, start, start + abs(self.pad)

    def updateOutput(self, input: Array) -> Array:
        axis, start, stop = self._locate_padding(input)
        padding = kernels.empty_like(input, replace_axis(input.shape, axis, stop - start))
        if padding.size:
            kernels.fill(padding, self.value)
        head = select_along_axis(input, axis, slice(start))
        tail = select_along_axis(input, axis, slice(start, None))
        self.output = _concatenate_nonempty([head, padding, tail], axis)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        axis, start, stop = self._locate_padding(input)
        head = select_along_axis(gradOutput, axis, slice(start))
        tail = select_along_axis(gradOutput, axis, slice(stop, None))
        self.gradInput = _concatenate_nonempty([head, tail], axis)
        return self.gradInput


def _concatenate_nonempty(parts: list[Array], axis: int) -> Array:
    """Empty parts are skipped, because a copy of zero elements cannot be traced."""
    parts = [part for part in parts if part.size] or parts
    return parts[0] if len(parts) == 1 else kernels.concatenate(parts, axis)


class PaddingBase(Module):
    """The base of layers that pad the last axes. Negative amounts crop them."""

    takes = "array"
    replayable = True

    sides: ClassVar[dict[str, tuple[str, str]]] = {"H": ("pad_t", "pad_b"), "W": ("pad_l", "pad_r")}
    """For each padded axis, the attributes that hold the amounts before and after it."""

    def _set_amounts(self, **amounts: int | None) -> None:
        """An amount of None defaults to the first amount."""
        default = next(iter(amounts.values()))
        for name, amount in amounts.items():
            amount = default if amount is None else amount
            setattr(self, name, validate_integer(self, name, amount, None))

    def _get_amounts(self, input: Array) -> list[tuple[int, int, int]]:
        """The size of each padded axis, and the amounts before and after it."""
        expect_shape(input, ("N", "C", *self.sides), ("C", *self.sides))
        amounts = []
        for size, names in zip(input.shape[-len(self.sides) :], self.sides.values(), strict=True):
            before, after = (getattr(self, name) for name in names)
            if size + min(before, 0) + min(after, 0) < 1:
                raise ValueError(
                    f"{names[0]} = {before} and {names[1]} = {after} crop all of {input.shape}"
                )
            amounts.append((size, before, after))
        return amounts

    def _get_border_sources(self, size: int, before: int, after: int) -> tuple[slice, slice] | None:
        """The ranges of the input that fill the two borders of an axis, or None for zeros."""
        raise NotImplementedError

    def _iter_segments(self, size: int, before: int, after: int) -> Iterator[Segment]:
        """The segments of one axis, the interior first."""
        start = max(before, 0)
        stop = before + size + min(after, 0)
        yield slice(start, stop), slice(start - before, stop - before)
        if sources := self._get_border_sources(size, before, after):
            if before > 0:
                yield slice(start), sources[0]
            if after > 0:
                yield slice(stop, None), sources[1]

    def _iter_blocks(self, padded: Array, unpadded: Array) -> Iterator[tuple[Array, Array]]:
        """Each block of `padded` with its source in `unpadded`, the interior first."""
        axis_segments = (self._iter_segments(*axis) for axis in self._get_amounts(unpadded))
        for segments in itertools.product(*axis_segments):
            targets, sources = zip(*segments, strict=True)
            yield padded[..., *targets], unpadded[..., *sources]

    def updateOutput(self, input: Array) -> Array:
        sizes = tuple(sum(amounts) for amounts in self._get_amounts(input))
        output = kernels.empty_like(input, input.shape[: -len(sizes)] + sizes)
        for block, source in self._iter_blocks(output, input):
            kernels.copy(source, block)
        self.output = output
        return output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        gradInput = kernels.empty_like(input)
        (interior, interior_source), *borders = self._iter_blocks(gradOutput, gradInput)
        if interior_source.size < gradInput.size:
            kernels.fill(gradInput, 0.0)
        kernels.copy(interior, interior_source)
        for block, source in borders:
            repeated = tuple(i for i, size in enumerate(block.shape) if size != source.shape[i])
            kernels.add_scaled(source, kernels.reduce_sum(block, repeated) if repeated else block)
        self.gradInput = gradInput
        return gradInput


class SpatialPaddingBase(PaddingBase):
    """The base of layers that pad an image."""

    pad_l: int
    pad_r: int
    pad_t: int
    pad_b: int

    def __init__(
        self,
        pad_l: int,
        pad_r: int | None = None,
        pad_t: int | None = None,
        pad_b: int | None = None,
    ) -> None:
        self._set_amounts(pad_l=pad_l, pad_r=pad_r, pad_t=pad_t, pad_b=pad_b)

    def _format_details(self) -> str:
        return f"(l={self.pad_l}, r={self.pad_r}, t={self.pad_t}, b={self.pad_b})"


class SpatialZeroPadding(SpatialPaddingBase):
    """y is (C, H, W) or (N, C, H, W) with zeros on its left, right, top and bottom.

    An omitted amount defaults to `pad_l`. A negative amount crops.
    """

    replayable = True

    def _get_border_sources(self, size: int, before: int, after: int) -> None:
        return None

    def updateOutput(self, input: Array) -> Array:
        amounts = self._get_amounts(input)
        interior = [next(self._iter_segments(*axis))[1] for axis in amounts]
        cropped = input[(slice(None),) * (input.ndim - len(interior)) + tuple(interior)]
        padding = [(max(before, 0), max(after, 0)) for _, before, after in amounts]
        self.output = kernels.pad(cropped, padding)
        return self.output


class SpatialReflectionPadding(SpatialPaddingBase):
    """y is (C, H, W) or (N, C, H, W) mirrored about its edge pixels: abc becomes cb abc ba.

    Amounts are as in SpatialZeroPadding, and must be less than the image's size.
    """

    def _get_border_sources(self, size: int, before: int, after: int) -> tuple[slice, slice]:
        if max(before, after) >= size:
            raise ValueError(
                f"cannot reflect {max(before, after)} entries of an axis of {size}; "
                f"the maximum is {size - 1}"
            )
        return slice(before, 0, -1), slice(-2, -2 - after, -1)


class SpatialReplicationPadding(SpatialPaddingBase):
    """y is (C, H, W) or (N, C, H, W) with its edge pixels repeated: abc becomes aa abc cc.

    Amounts are as in SpatialZeroPadding.
    """

    def _get_border_sources(self, size: int, before: int, after: int) -> tuple[slice, slice]:
        return _EDGE_SLICES


class VolumetricReplicationPadding(PaddingBase):
    """y is (C, T, H, W) or (N, C, T, H, W) with its edge voxels repeated.

    Front and back are the ends of T. An omitted amount defaults to `pleft`. A negative one crops.
    """

    sides: ClassVar = {"T": ("pfront", "pback"), "H": ("ptop", "pbottom"), "W": ("pleft", "pright")}
    pleft: int
    pright: int
    ptop: int
    pbottom: int
    pfront: int
    pback: int

    def __init__(
        self,
        pleft: int,
        pright: int | None = None,
        ptop: int | None = None,
        pbottom: int | None = None,
        pfront: int | None = None,
        pback: int | None = None,
    ) -> None:
        self._set_amounts(
            pleft=pleft, pright=pright, ptop=ptop, pbottom=pbottom, pfront=pfront, pback=pback
        )

    def _get_border_sources(self, size: int, before: int, after: int) -> tuple[slice, slice]:
        return _EDGE_SLICES

    def _format_details(self) -> str:
        names = [name for axis in "WHT" for name in self.sides[axis]]
        return f"({', '.join(f'{name[1:]}={getattr(self, name)}' for name in names)})"
