"""Layers that select a slice of their input."""

from optim.runtime import Array

from ... import kernels
from ...core.checks import validate_axis, validate_integer
from ...core.module import Module
from ..axes import Subscript, build_index

__all__ = ["Narrow", "Select"]


class SliceBase(Module):
    """The base of layers that compute `input[index]`. A subclass defines `_get_index`."""

    takes = "array"
    integers = "pass"
    replayable = True

    def _get_index(self, input: Array) -> Subscript:
        raise NotImplementedError

    def updateOutput(self, input: Array) -> Array:
        self.output = input[(*self._get_index(input), ...)]
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        if input.dtype == gradOutput.dtype:
            gradInput = kernels.zeros_like(input)
        else:
            gradInput = kernels.zeros(input.shape, gradOutput)
        kernels.copy(gradOutput, gradInput[(*self._get_index(input), ...)])
        self.gradInput = gradInput
        return gradInput


class Select(SliceBase):
    """y = x[:, ..., index] with `index` on axis `dimension`, which is removed."""

    def __init__(self, dimension: int, index: int) -> None:
        self.dimension = validate_integer(self, "dimension", dimension, None)
        self.index = validate_integer(self, "index", index, None)

    def _get_index(self, input: Array) -> Subscript:
        axis = validate_axis(self.dimension, input.ndim)
        if not -input.shape[axis] <= self.index < input.shape[axis]:
            raise ValueError(
                f"axis {axis} of {input.shape} has no index {self.index}; "
                f"its indices go from 0 to {input.shape[axis] - 1}"
            )
        return build_index(axis, self.index)


class Narrow(SliceBase):
    """y = x[:, ..., offset : offset + length] on axis `dimension`. `offset` is stored as `index`.

    A negative offset counts from the end. A length of -1 runs to the end, -2 excludes the last
    entry, and so on.
    """

    def __init__(self, dimension: int, offset: int, length: int = 1) -> None:
        self.dimension = validate_integer(self, "dimension", dimension, None)
        self.index = validate_integer(self, "offset", offset, None)
        self.length = validate_integer(self, "length", length, None)
        if self.length == 0:
            raise ValueError("Narrow: length cannot be 0")

    def _get_index(self, input: Array) -> Subscript:
        axis = validate_axis(self.dimension, input.ndim)
        size = input.shape[axis]
        start = self.index + size if self.index < 0 else self.index
        stop = size + 1 + self.length if self.length < 0 else start + self.length
        if not 0 <= start < stop <= size:
            raise ValueError(
                f"offset {self.index} and length {self.length} do not fit axis {axis} of "
                f"{input.shape}, whose indices go from 0 to {size - 1}"
            )
        return build_index(axis, slice(start, stop))
