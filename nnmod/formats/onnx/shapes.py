"""Converters for layers that rearrange, pad or reduce."""

import math
from collections.abc import Sequence

import numpy as np

from ... import layers as nn
from ...core.checks import validate_axis
from ...core.module import Module
from ...layers.axes import validate_new_axis
from ...layers.shape.padding import PaddingBase
from ...layers.shape.reshaping import ReshapeBase
from ...layers.shape.slicing import SliceBase
from ...trees import Table
from .graph import END, FREE_AXIS_REASON, Graph, Tensor, TensorTree
from .registry import register

_PADDING_MODES = {
    nn.SpatialZeroPadding: "constant",
    nn.SpatialReflectionPadding: "reflect",
    nn.SpatialReplicationPadding: "edge",
    nn.VolumetricReplicationPadding: "edge",
}


@register(nn.Identity, nn.Contiguous, nn.L1Penalty, nn.PrintSize)
def _convert_identity(graph: Graph, module: Module, x: TensorTree) -> TensorTree:
    return x


@register(nn.Copy)
def _convert_copy(graph: Graph, module: Module, x: Tensor) -> str:
    return graph.cast(x, graph.expected.dtype)


@register(ReshapeBase)
def _convert_reshape(graph: Graph, module: Module, x: Tensor) -> str:
    y = graph.expected
    if x.shape.count(-1) > 1 and isinstance(module, nn.View | nn.Reshape):
        _reject_rows_across_free_axes(x, y)
    if y.shape.count(-1) <= 1:
        return graph.reshape(x, y.shape)
    # A free axis that the reshape neither merges nor splits reads its size from the input.
    source, target = _get_axis_sizes(x), _get_axis_sizes(y)
    sizes: list[object] = [[size] for size in y.shape]
    for axis in (axis for axis, size in enumerate(y.shape) if size == -1):
        if (origin := _find_unchanged_axis(source, target, axis)) is not None:
            sizes[axis] = graph.op("Shape", x, start=origin, end=origin + 1)
    if sizes.count([-1]) > 1:
        raise NotImplementedError(FREE_AXIS_REASON)
    return graph.op("Reshape", x, graph.op("Concat", *sizes, axis=0))


def _get_axis_sizes(x: Tensor) -> np.ndarray:
    """The size of each axis (rows) in each example (columns)."""
    return np.transpose([example.shape for example in x.examples])


def _find_unchanged_axis(source: np.ndarray, target: np.ndarray, axis: int) -> int | None:
    """The input axis that has the size and the stride of output axis `axis` in all examples."""
    for origin, sizes in enumerate(source):
        has_same_stride = (source[origin:].prod(0) == target[axis:].prod(0)).all()
        if has_same_stride and (sizes == target[axis]).all():
            return origin
    return None


def _reject_rows_across_free_axes(x: Tensor, y: Tensor) -> None:
    """View(n) turns an image of another size than it was written for into further samples."""
    last_free_axis = max(axis for axis, size in enumerate(x.shape) if size == -1)
    fixed_count = math.prod(x.shape[last_free_axis + 1 :])
    if -1 not in y.shape[1:] and fixed_count % math.prod(y.shape[1:]):
        raise NotImplementedError(FREE_AXIS_REASON)


@register(SliceBase)
def _convert_slice(graph: Graph, module: SliceBase, x: Tensor) -> str:
    indices = [module._get_index(example) for example in x.examples]
    axis = len(indices[0]) - 1
    slices = [part for *_, part in indices if isinstance(part, slice)]
    if not slices:
        return graph.op("Gather", x, np.array(indices[0][-1]), axis=axis)
    lengths = [example.shape[axis] for example in x.examples]
    start = _find_static_bound([part.start for part in slices], lengths)
    stop = _find_static_bound([part.stop for part in slices], lengths)
    return graph.slice(x, axis, start, stop)


def _find_static_bound(bounds: list[int], lengths: list[int]) -> int:
    """A bound that fits every example: counted from the start if possible, else from the end."""
    if len(set(bounds)) == 1:
        return bounds[0]
    offsets = {bound - length for bound, length in zip(bounds, lengths, strict=True)}
    if len(offsets) > 1:
        raise NotImplementedError(FREE_AXIS_REASON)
    return offsets.pop() or END


@register(nn.Transpose)
def _convert_transpose(graph: Graph, module: nn.Transpose, x: Tensor) -> str:
    probe = np.broadcast_to(0, tuple(range(x.ndim)))  # each axis has its index as its length
    return graph.op("Transpose", x, perm=module._swap_axes(probe, module.permutations).shape)


@register(nn.Replicate)
def _convert_replicate(graph: Graph, module: nn.Replicate, x: Tensor) -> str:
    axis = validate_new_axis(module.dim, x.ndim, module.ndim)
    repeats = [module.nfeatures if index == axis else 1 for index in range(x.ndim + 1)]
    return graph.op("Tile", graph.op("Unsqueeze", x, [axis]), repeats)


@register(nn.PixelShuffle)
def _convert_pixel_shuffle(graph: Graph, module: nn.PixelShuffle, x: Tensor) -> str:
    batch = x if x.ndim == 4 else graph.op("Unsqueeze", x, [0])
    y = graph.op("DepthToSpace", batch, blocksize=module.upscaleFactor, mode="CRD")
    return y if x.ndim == 4 else graph.op("Squeeze", y, [0])


def order_pads(amounts: Sequence[Sequence[int]]) -> list[int]:
    """(before, after) pairs in ONNX's order: every `before`, then every `after`."""
    return [pair[side] for side in (0, 1) for pair in amounts]


def add_padding(
    graph: Graph,
    x: str,
    amounts: Sequence[Sequence[int]],
    value: float | None = None,
    mode: str = "constant",
) -> str:
    """`amounts` has (before, after) for every axis."""
    return graph.op("Pad", x, order_pads(amounts), value, mode=mode)


@register(nn.Padding)
def _convert_padding(graph: Graph, module: nn.Padding, x: Tensor) -> str:
    axis = x.compute_static(module._get_axis)
    count = abs(module.pad)
    sides = (0, count) if module.pad > 0 or module.index else (count, 0)
    amounts = [sides if index == axis else (0, 0) for index in range(x.ndim)]
    if not module.index:
        return add_padding(graph, x, amounts, module.value)
    split_index = -module.index if module.pad > 0 else module.index
    head = add_padding(graph, graph.slice(x, axis, 0, split_index), amounts, module.value)
    return graph.op("Concat", head, graph.slice(x, axis, split_index), axis=axis)


@register(*_PADDING_MODES)
def _convert_border_padding(graph: Graph, module: PaddingBase, x: Tensor) -> str:
    mode = next(mode for cls, mode in _PADDING_MODES.items() if isinstance(module, cls))
    amounts = [(before, after) for _, before, after in module._get_amounts(x.examples[0])]
    amounts = [(0, 0)] * (x.ndim - len(amounts)) + amounts
    y: str = x
    if np.max(amounts) > 0:
        y = add_padding(graph, x, np.maximum(amounts, 0).tolist(), mode=mode)
    for axis, (before, after) in enumerate(amounts):
        if min(before, after) < 0:
            y = graph.slice(y, axis, max(-before, 0), min(after, 0) or END)
    return y


@register(nn.Sum, nn.Max, nn.Min)
def _convert_reduction(graph: Graph, module: nn.Sum | nn.Max | nn.Min, x: Tensor) -> str:
    axes = [validate_axis(module.dimension, x.ndim, module.nInputDims)]
    keepdims = int(graph.expected.ndim == x.ndim)
    if not isinstance(module, nn.Sum):
        operator = "ReduceMax" if isinstance(module, nn.Max) else "ReduceMin"
        return graph.op(operator, x, axes=axes, keepdims=keepdims)
    if module.sizeAverage:
        return graph.op("ReduceMean", x, axes=axes, keepdims=keepdims)
    return graph.op("ReduceSum", x, axes, keepdims=keepdims)


@register(nn.Index)
def _convert_index(graph: Graph, module: nn.Index, x: Table) -> str:
    return graph.op("Gather", x[0], graph.cast(x[1], np.int64), axis=module.dimension)


@register(nn.OneHot)
def _convert_one_hot(graph: Graph, module: nn.OneHot, x: Tensor) -> str:
    indices = graph.cast(x, np.int64)
    return graph.op("OneHot", indices, np.array(module.outputSize), np.array([0.0, 1.0]))


@register(nn.Constant)
def _convert_constant(graph: Graph, module: nn.Constant, x: Tensor) -> str:
    if graph.expected.ndim == module.value.ndim:
        return graph.add_constant(module.value)
    shape = graph.op("Concat", graph.op("Shape", x, end=1), module.value.shape, axis=0)
    return graph.op("Expand", module.value, shape)
