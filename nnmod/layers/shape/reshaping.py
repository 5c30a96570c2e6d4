"""Layers that change the shape and keep the elements in C order."""

import math
from collections.abc import Sequence
from typing import Any, Self

from optim.runtime import Array, Shape

from ... import kernels
from ...core.axes import get_array_roles, is_batched
from ...core.checks import validate_axis, validate_integer
from ...core.module import Module
from ..axes import SampleRankModule, replace_axis, validate_new_axis, validate_optional_integer

__all__ = ["Collapse", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", "View"]

type Sizes = int | Sequence[int]


class Identity(Module):
    """y = x, for an array or a table."""

    integers = "pass"
    replayable = True

    # These take and return Any, so that subclasses can narrow them to arrays.
    def updateOutput(self, input: Any) -> Any:
        self.output = input
        return input

    def updateGradInput(self, input: Any, gradOutput: Any) -> Any:
        self.gradInput = gradOutput
        return gradOutput


class ReshapeBase(Module):
    """The base of layers that reshape in C order. A subclass defines `_get_output_shape`."""

    takes = "array"
    integers = "pass"
    replayable = True

    def _get_output_shape(self, input: Array) -> Shape:
        raise NotImplementedError

    def updateOutput(self, input: Array) -> Array:
        self.output = kernels.reshape(input, self._get_output_shape(input))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.reshape(gradOutput, input.shape)
        return self.gradInput


def validate_sizes(owner: Module, sizes: Sequence[object], minimum: int = 1) -> Shape:
    """The shape for constructor arguments that are separate sizes, or one sequence of them."""
    if len(sizes) == 1 and isinstance(sizes[0], list | tuple):
        sizes = sizes[0]
    if not sizes:
        raise ValueError(f"{type(owner).__name__} needs at least one size, got none")
    return tuple(validate_integer(owner, "a size", size, minimum) for size in sizes)


def _validate_target_shape(input: Array, shape: Shape) -> Shape:
    known_count = abs(math.prod(shape))
    if -1 in shape and known_count:
        is_compatible = input.size % known_count == 0
    else:
        is_compatible = input.size == known_count
    if not is_compatible:
        raise ValueError(f"cannot reshape an input of shape {input.shape} to {shape}")
    return shape


class Reshape(ReshapeBase):
    """Reshape(*size, batchMode=None): y has the shape `size`, or (N, *size) for a batch.

    The input is treated as one sample if it has exactly as many elements as `size` and its first
    axis is not 1. `batchMode`, which may also follow the sizes positionally, overrides that rule.
    """

    def __init__(
        self, *sizes: Sizes | None, size: Sizes | None = None, batchMode: bool | None = None
    ) -> None:
        if sizes and (sizes[-1] is None or isinstance(sizes[-1], bool)):
            batchMode = sizes[-1]
            sizes = sizes[:-1]
        self.size = validate_sizes(self, sizes if size is None else (*sizes, size), -1)
        self.batchMode = batchMode

    def _get_output_shape(self, input: Array) -> Shape:
        is_batch = self.batchMode
        if is_batch is None:
            is_batch = input.size != math.prod(self.size) or input.shape[:1] == (1,)
        batch_shape = input.shape[:1] if is_batch else ()
        return _validate_target_shape(input, (*batch_shape, *self.size))

    def _format_details(self) -> str:
        return f"({'x'.join(map(str, self.size))})"


class View(ReshapeBase, SampleRankModule):
    """View(*size): y has the shape `size`, or (N, *size) if the input has N times as many elements.

    One size may be -1, and is then inferred. `setNumInputDims` makes the batch unambiguous, which a
    size of -1 or a batch of one needs. All axes before a sample's are then merged into one.
    """

    size: Shape

    def __init__(self, *sizes: Sizes, size: Sizes | None = None) -> None:
        self.resetSize(*(sizes if size is None else (*sizes, size)))

    def resetSize(self, *sizes: Sizes) -> Self:
        size = validate_sizes(self, sizes, -1)
        if size.count(-1) > 1 or 0 in size:
            raise ValueError(f"View: sizes must be positive, except for at most one -1; got {size}")
        self.size = size
        return self

    def _keeps_batch_of_one(self, input: Array) -> bool:
        """Torch7 drops the axis of a batch of one, which is right only if it may be a sample."""
        is_merged = get_array_roles(input).batch_stride > 1 and 1 not in self.size
        return is_batched() and -1 not in self.size and (input.shape[:1] == (1,) or is_merged)

    def _get_output_shape(self, input: Array) -> Shape:
        known_count = abs(math.prod(self.size))
        batch_shape = input.shape[: -self.numInputDims] if self.numInputDims else ()
        ratio = math.prod(input.shape[len(batch_shape) :]) // known_count
        batch_size = math.prod(batch_shape) * (1 if -1 in self.size else max(ratio, 1))
        if batch_size == 1 and not batch_shape and not self._keeps_batch_of_one(input):
            return _validate_target_shape(input, self.size)
        # NumPy cannot infer a size of -1 in an empty batch.
        size = self.size if batch_size else tuple(ratio if n < 0 else n for n in self.size)
        return _validate_target_shape(input, (batch_size, *size))

    def _format_details(self) -> str:
        return f"({', '.join(map(str, self.size))})"


class Flatten(ReshapeBase):
    """y is x with the axes from `startDim` to `endDim` merged: by default (N, ...) to (N, D).

    The default always treats axis 0 as the batch. To flatten single samples too, use Collapse,
    which takes their number of axes.
    """

    def __init__(self, startDim: int = 1, endDim: int = -1) -> None:
        self.startDim = validate_integer(self, "startDim", startDim, None)
        self.endDim = validate_integer(self, "endDim", endDim, None)

    def _get_output_shape(self, input: Array) -> Shape:
        first = validate_axis(self.startDim, input.ndim)
        last = validate_axis(self.endDim, input.ndim)
        shape = input.shape
        if first > last:
            raise ValueError(f"startDim is axis {first} of {shape}, after endDim at axis {last}")
        return (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


class Collapse(ReshapeBase):
    """y is a sample of `nInputDim` axes as a vector. An input with more axes gives (N, D)."""

    def __init__(self, nInputDim: int) -> None:
        self.nInputDim = validate_integer(self, "nInputDim", nInputDim)

    def _get_output_shape(self, input: Array) -> Shape:
        batch_rank = int(input.ndim > self.nInputDim)
        return (*input.shape[:batch_rank], math.prod(input.shape[batch_rank:]))


class Squeeze(ReshapeBase, SampleRankModule):
    """y is x without its axes of size 1, or without the axis `dim` if that has size 1.

    One axis always remains. With `numInputDims`, the number of axes in a sample, the batch axes are
    kept and `dim` counts after them.
    """

    dim: int | None = None

    def __init__(self, dim: int | None = None, numInputDims: int | None = None) -> None:
        self.dim = validate_optional_integer(self, "dim", dim, None)
        self.setNumInputDims(numInputDims)

    def _get_batch_axes(self, input: Array) -> Sequence[int]:
        if self.numInputDims:
            return range(input.ndim - self.numInputDims)
        return [get_array_roles(input).batch_axis or 0] if is_batched() else []

    def _get_output_shape(self, input: Array) -> Shape:
        shape = input.shape
        if self.dim is not None:
            axis = validate_axis(self.dim, input.ndim, self.numInputDims)
            return replace_axis(shape, axis) if shape[axis] == 1 and input.ndim > 1 else shape
        batch_axes = self._get_batch_axes(input)
        return tuple(n for axis, n in enumerate(shape) if n != 1 or axis in batch_axes) or (1,)


class Unsqueeze(ReshapeBase, SampleRankModule):
    """y is x with a new axis of size 1, which is axis `pos` of y.

    With `numInputDims`, the number of axes in a sample, `pos` counts after the batch axes.
    """

    def __init__(self, pos: int, numInputDims: int | None = None) -> None:
        self.pos = validate_integer(self, "pos", pos, None)
        self.setNumInputDims(numInputDims)

    def _get_output_shape(self, input: Array) -> Shape:
        axis = validate_new_axis(self.pos, input.ndim, self.numInputDims)
        return (*input.shape[:axis], 1, *input.shape[axis:])

    def _format_details(self) -> str:
        return f"(dim {self.pos})"
