"""Layers that reshape, concatenate, slice, crop and repeat blobs."""

import itertools
import math
from collections.abc import Sequence
from types import EllipsisType

from optim.runtime import Array, Shape

from ... import kernels
from ... import layers as nn
from ...core.checks import validate_axis
from ...core.module import Module
from ...layers.axes import build_index, replace_axis
from ...layers.shape.reshaping import ReshapeBase
from ...layers.shape.slicing import SliceBase
from ...trees import Table
from ..registry import UNLIMITED, BuildResult, Layer, chain_modules, register
from ..schema import Message, get_optional


class Reshape(ReshapeBase):
    """Replaces the axes `start:stop` by `size`, in which 0 copies a size and -1 infers one."""

    def __init__(self, start: int, stop: int, size: Shape) -> None:
        self.start = start
        self.stop = stop
        self.size = size

    def infer_shape(self, input_shape: Shape) -> Shape:
        copied = (*input_shape[self.start :], *[0] * len(self.size))
        sizes = (size or copied[axis] for axis, size in enumerate(self.size))
        shape = (*input_shape[: self.start], *sizes, *input_shape[self.stop :])
        element_count = math.prod(input_shape)
        inferred_size = element_count // (abs(math.prod(shape)) or 1)
        shape = tuple(inferred_size if size == -1 else size for size in shape)
        if math.prod(shape) != element_count:
            raise ValueError(
                f"cannot reshape {input_shape} with the sizes {self.size} from axis {self.start}"
            )
        return shape

    def _get_output_shape(self, input: Array) -> Shape:
        return self.infer_shape(input.shape)

    def _format_details(self) -> str:
        return f"(axes {self.start}:{self.stop} -> {self.size})"


class Share(SliceBase):
    """Slice number `index` of `count` equal slices along `axis`."""

    def __init__(self, axis: int, index: int, count: int) -> None:
        self.axis = axis
        self.index = index
        self.count = count

    def _get_index(self, input: Array) -> tuple[int | slice | EllipsisType | None, ...]:
        length, remainder = divmod(input.shape[self.axis], self.count)
        if remainder:
            raise ValueError(f"axis {self.axis} of {input.shape} is not divisible by {self.count}")
        return build_index(self.axis, slice(self.index * length, (self.index + 1) * length))


class Crop(Module):
    """Takes [x, reference], and crops the last axes of x to the reference's, from `offsets`."""

    takes = "table"
    replayable = True

    def __init__(self, offsets: Shape) -> None:
        self.offsets = offsets

    def get_window(self, shape: Shape, reference_shape: Shape) -> tuple[EllipsisType | slice, ...]:
        """The index of the cropped region. Raises ValueError if it exceeds `shape`."""
        count = len(self.offsets)
        slices = [
            slice(offset, offset + size)
            for offset, size in zip(self.offsets, reference_shape[-count:], strict=False)
        ]
        if len(shape) != len(reference_shape) or any(
            window.stop > size for window, size in zip(slices, shape[-count:], strict=True)
        ):
            raise ValueError(
                f"cannot crop {reference_shape} out of {shape} at the offsets {self.offsets}"
            )
        return (..., *slices)

    def updateOutput(self, input: Table) -> Array:
        self.output = input[0][self.get_window(input[0].shape, input[1].shape)]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        gradients = [kernels.zeros_like(array) for array in input]
        kernels.copy(gradOutput, gradients[0][self.get_window(input[0].shape, input[1].shape)])
        self.gradInput = gradients
        return gradients


def create_flatten(rank: int, start: int) -> Module | None:
    """The module that merges all axes from `start` on, or None if that is a single axis."""
    if start == rank - 1:
        return None
    return nn.View(-1).setNumInputDims(rank - 1) if start == 1 else Reshape(start, rank, (-1,))


def _simplify_reshape(module: Reshape, input_shape: Shape) -> BuildResult:
    """Use Torch7's View if the batch axis is preserved and the other sizes are constant."""
    top_shape = module.infer_shape(input_shape)
    rank = len(input_shape)
    copies_batch_size = module.start == 0 and module.size[:1] == (0,)
    sample_size = module.size[1:] if copies_batch_size else module.size
    preserves_batch = module.start == 1 or copies_batch_size
    if preserves_batch and module.stop == rank > 1 and sample_size and 0 not in sample_size:
        return nn.View(*sample_size).setNumInputDims(rank - 1), [top_shape]
    return module, [top_shape]


@register("Flatten")
def build_flatten(layer: Layer) -> BuildResult:
    options = layer.spec.flatten_param
    first_axis = layer.axis(options.axis)
    last_axis = layer.axis(options.end_axis)
    if last_axis < first_axis:
        raise ValueError(f"end_axis {options.end_axis} precedes axis {options.axis}")
    return _simplify_reshape(Reshape(first_axis, last_axis + 1, (-1,)), layer.shape)


@register("Reshape")
def build_reshape(layer: Layer) -> BuildResult:
    options = layer.spec.reshape_param
    rank = len(layer.shape)
    size = tuple(options.shape.dim)
    start = validate_axis(options.axis, rank + 1)
    stop = rank if options.num_axes == -1 else start + options.num_axes
    if not start <= stop <= rank or size.count(-1) > 1 or min(size, default=0) < -1:
        raise ValueError(
            f"cannot reshape {layer.shape} with axis {options.axis}, num_axes {options.num_axes} "
            f"and the sizes {size}"
        )
    return _simplify_reshape(Reshape(start, stop, size), layer.shape)


def _read_axis(layer: Layer, options: Message, legacy_field: str) -> int:
    if options.HasField("axis") and options.HasField(legacy_field):
        raise ValueError(f"set axis or {legacy_field}, not both")
    return layer.axis(get_optional(options, legacy_field, options.axis))


@register("Concat", bottoms=(1, UNLIMITED))
def build_concat(layer: Layer) -> BuildResult:
    shapes = layer.shapes
    axis = _read_axis(layer, layer.spec.concat_param, "concat_dim")
    if len({(len(shape), replace_axis(shape, axis, 1)) for shape in shapes}) > 1:
        raise ValueError(f"cannot concatenate {shapes} along axis {axis}")
    module = nn.JoinTable(axis) if len(shapes) > 1 else nn.Identity()
    return module, [replace_axis(layer.shape, axis, sum(shape[axis] for shape in shapes))]


def _create_fan_out(branches: Sequence[Module]) -> Module:
    """One output per branch. A single branch is assumed to be the identity."""
    return nn.ConcatTable(*branches) if len(branches) > 1 else nn.Identity()


@register("Slice", tops=(1, UNLIMITED))
def build_slice(layer: Layer) -> BuildResult:
    options = layer.spec.slice_param
    count = len(layer.spec.top)
    axis = _read_axis(layer, options, "slice_dim")
    size = layer.shape[axis]
    if options.slice_point:
        starts = [0, *options.slice_point]
    else:
        starts = [index * (size // count) for index in range(count)]
    lengths = [stop - start for start, stop in itertools.pairwise([*starts, size])]
    if len(lengths) != count or min(lengths) < 1 or (size % count and not options.slice_point):
        raise ValueError(
            f"cannot slice an axis of size {size} into {count} tops; expected {count - 1} "
            f"increasing slice_point values, got {list(options.slice_point)}"
        )
    branches: list[Module]
    if options.slice_point or axis == 1:  # the channel count is the same in every call
        ranges = zip(starts, [*lengths[:-1], -1], strict=True)
        branches = [nn.Narrow(axis, start, length) for start, length in ranges]
    else:
        branches = [Share(axis, index, count) for index in range(count)]
    top_shapes = [replace_axis(layer.shape, axis, length) for length in lengths]
    return _create_fan_out(branches), top_shapes


@register("Split", tops=(1, UNLIMITED))
def build_split(layer: Layer) -> BuildResult:
    count = len(layer.spec.top)
    return _create_fan_out([nn.Identity() for _ in range(count)]), [layer.shape] * count


@register("Silence", bottoms=(1, UNLIMITED), tops=0)
def build_silence(layer: Layer) -> BuildResult:
    return nn.Identity(), []


@register("Crop", bottoms=2)
def build_crop(layer: Layer) -> BuildResult:
    options = layer.spec.crop_param
    shape, reference_shape = layer.shapes
    axis = layer.axis(options.axis)
    axis_count = len(shape) - axis
    offsets = tuple(options.offset or [0])
    if len(offsets) not in (1, axis_count):
        raise ValueError(
            f"expected one offset, or one for each of the {axis_count} cropped axes, got {offsets}"
        )
    module = Crop(offsets * (axis_count // len(offsets)))
    module.get_window(shape, reference_shape)  # validates the offsets
    return module, [(*shape[:axis], *reference_shape[axis:])]


@register("Tile")
def build_tile(layer: Layer) -> BuildResult:
    options = layer.spec.tile_param
    axis = layer.axis(options.axis)
    if options.tiles < 1:
        raise ValueError(f"tiles must be at least 1, got {options.tiles}")
    module = chain_modules(nn.Replicate(options.tiles, axis), Reshape(axis, axis + 2, (-1,)))
    return module, [replace_axis(layer.shape, axis, options.tiles * layer.shape[axis])]


@register("Permute")
def build_permute(layer: Layer) -> BuildResult:
    """Axes that `order` omits follow the others."""
    order = list(layer.spec.permute_param.order)
    axes = list(range(len(layer.shape)))
    if len(set(order).intersection(axes)) != len(order):
        raise ValueError(f"order must list distinct axes of {layer.shape}, got {order}")
    order += [axis for axis in axes if axis not in order]
    swaps = []
    for destination, axis in enumerate(order):
        if (source := axes.index(axis)) != destination:
            axes[destination], axes[source] = axes[source], axes[destination]
            swaps.append((destination, source))
    return nn.Transpose(*swaps), [tuple(layer.shape[axis] for axis in order)]


@register("ShuffleChannel")
def build_channel_shuffle(layer: Layer) -> BuildResult:
    group_count = layer.spec.shuffle_channel_param.group
    channel_count = layer.shape[layer.axis(1)]
    if not group_count or channel_count % group_count:
        raise ValueError(f"group must divide the {channel_count} channels, got {group_count}")
    module = nn.Sequential(
        Reshape(1, 2, (group_count, channel_count // group_count)),
        nn.Transpose((1, 2)),
        Reshape(1, 3, (channel_count,)),
    )
    return module, [layer.shape]
