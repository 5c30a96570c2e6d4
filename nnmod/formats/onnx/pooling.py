"""Converters for pooling and unpooling."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from optim.runtime import Shape

from ... import kernels
from ... import layers as nn
from ...layers.pooling.adaptive import AdaptivePooling
from ...layers.pooling.standard import AveragePooling, MaxPooling, Pooling
from ...layers.pooling.subsampling import SubSampling
from ...layers.pooling.unpooling import MaxUnpooling
from .graph import FREE_AXIS_REASON, Graph, Tensor
from .layout import with_free_batch_layout
from .registry import register
from .shapes import add_padding

type _Attributes = dict[str, Shape]


def _compute_attributes(module: Pooling, size: Shape) -> _Attributes | None:
    """The attributes of an equivalent ONNX pooling, or None if the windows are irregular or empty.

    A last window that extends past the edge becomes padding, as runtimes differ on `ceil_mode`.
    """
    if -1 in size:
        return _compute_free_attributes(module)
    geometry = []
    for letter, axis in zip(module.axes, module._create_windows(size), strict=True):
        kernel = getattr(module, f"k{letter}", int(axis.stops[0]))
        stride = getattr(module, f"d{letter}", kernel)
        before = getattr(module, f"pad{letter}", 0)
        stops = np.arange(len(axis)) * stride - before + (kernel - 1) * axis.step + 1
        regular = kernels.Windows(axis.size, stops - stops[0] - before, stops, axis.step)
        is_irregular = (regular.starts != axis.starts).any() or (regular.stops != axis.stops).any()
        if is_irregular or axis.starts[-1] >= axis.size:
            return None
        geometry.append((kernel, stride, before, max(int(stops[-1]) - axis.size, 0)))
    kernel_shape, strides, pads_before, pads_after = zip(*geometry, strict=True)
    return {"kernel_shape": kernel_shape, "strides": strides, "pads": pads_before + pads_after}


def _compute_free_attributes(module: Pooling) -> _Attributes:
    if type(module)._create_windows is not Pooling._create_windows:
        raise NotImplementedError(FREE_AXIS_REASON)
    return compute_regular_attributes(module)


def compute_regular_attributes(module: Pooling) -> _Attributes:
    """The attributes that give the evenly spaced windows of `Pooling` at every input size."""
    kernel_shape = module._get_per_axis("k")
    strides = module._get_per_axis("d")
    before, after = np.transpose(module._get_padding())
    if module.ceil_mode:  # adds a partial window, unless that would start after the input
        last_offsets = np.subtract(kernel_shape, 1) * module._get_per_axis("dilation", 1)
        after = np.minimum(after + strides - 1, last_offsets)
    pads = (*before.tolist(), *after.tolist())
    return {"kernel_shape": kernel_shape, "strides": strides, "pads": pads}


def _add_max_over_windows(graph: Graph, x: str, indices: object, axis: int) -> str:
    """Row i of the matrix `indices` lists window i. A short window repeats its last element."""
    gathered = graph.op("Gather", x, indices, axis=axis)
    return graph.op("ReduceMax", gathered, axes=[axis + 1], keepdims=0)


def _add_axis_products(graph: Graph, x: str, matrices: Sequence[object]) -> str:
    """Move each spatial axis to the end in turn, where its matrix pools it."""
    for matrix in matrices:
        transposed = graph.op("Transpose", x, perm=[0, 1, *range(3, len(matrices) + 2), 2])
        x = graph.op("MatMul", transposed, matrix)
    return x


def add_max_pool(graph: Graph, module: Pooling, x: str, size: Shape) -> str:
    if -1 in size and isinstance(module, AdaptivePooling):
        return _add_free_adaptive_max(graph, module, x)
    if (attributes := _compute_attributes(module, size)) is None:
        for axis_index, axis in enumerate(module._create_windows(size), 2):
            indices = axis.starts[:, None] + np.arange((axis.stops - axis.starts).max())
            indices = np.minimum(indices, axis.stops[:, None] - 1)
            x = _add_max_over_windows(graph, x, indices, axis_index)
        return x
    if max(dilations := module._get_per_axis("dilation", 1)) > 1:
        # ONNX Runtime rejects padding as long as the kernel, whatever the dilation.
        amounts = np.reshape(attributes.pop("pads"), (2, -1)).T.tolist()
        x = add_padding(graph, x, [(0, 0), (0, 0), *amounts], -np.inf)
        attributes["dilations"] = dilations
    return graph.op("MaxPool", x, outputs=1, **attributes)


def add_sum_pool(graph: Graph, module: Pooling, x: str, size: Shape) -> str:
    """Each window's sum, times its scale."""
    if -1 in size:
        return _add_free_sum_pool(graph, module, x)
    windows = module._create_windows(size)
    if (attributes := _compute_attributes(module, size)) is None:
        matrices = []
        for axis in windows:
            indices = np.arange(axis.size)[:, None]
            matrices.append(((axis.starts <= indices) & (indices < axis.stops)) * axis.scales)
        return _add_axis_products(graph, x, matrices)
    if all(np.allclose(axis.scales * (axis.stops - axis.starts), 1) for axis in windows):
        return graph.op("AveragePool", x, outputs=1, **attributes)
    y = graph.op("AveragePool", x, outputs=1, count_include_pad=1, **attributes)
    scales = functools.reduce(np.multiply.outer, (axis.scales for axis in windows))
    factors = scales * math.prod(attributes["kernel_shape"])
    return y if np.allclose(factors, 1) else graph.op("Mul", y, factors)


def _add_free_sum_pool(graph: Graph, module: Pooling, x: str) -> str:
    if isinstance(module, AdaptivePooling):
        return _add_free_adaptive_average(graph, module, x)
    attributes = _compute_free_attributes(module)
    if (mode := module._get_average_mode()) is None:
        means = graph.op("AveragePool", x, outputs=1, count_include_pad=1, **attributes)
        return graph.op("Mul", means, math.prod(attributes["kernel_shape"]))
    if mode == "padded" and np.any(padding := module._get_padding()):
        # The layer's own padding counts in the divisor, but that of `ceil_mode` does not.
        x = add_padding(graph, x, [(0, 0), (0, 0), *padding])
        attributes["pads"] = np.subtract(attributes["pads"], np.ravel(padding, "F")).tolist()
    return graph.op("AveragePool", x, outputs=1, **attributes)


def _add_adaptive_bounds(graph: Graph, x: str, axis: int, count: int) -> tuple[str, str, str]:
    """The size of `axis` as a scalar, and the starts and stops of `count` adaptive windows."""
    size = graph.op("Gather", graph.op("Shape", x), np.array(axis))
    starts = graph.op("Div", graph.op("Mul", size, np.arange(count)), [count])
    scaled_stops = graph.op("Add", graph.op("Mul", size, np.arange(1, count + 1)), [count - 1])
    return size, starts, graph.op("Div", scaled_stops, [count])


def _add_range(graph: Graph, stop: str) -> str:
    return graph.op("Range", np.array(0), stop, np.array(1))


def _add_free_adaptive_max(graph: Graph, module: AdaptivePooling, x: str) -> str:
    if module.H == module.W == 1:
        return graph.op("GlobalMaxPool", x)
    for axis, count in ((2, module.H), (3, module.W)):
        _, starts, stops = _add_adaptive_bounds(graph, x, axis, count)
        max_length = graph.op("ReduceMax", graph.op("Sub", stops, starts), keepdims=0)
        indices = graph.op("Add", graph.op("Unsqueeze", starts, [1]), _add_range(graph, max_length))
        last_indices = graph.op("Unsqueeze", graph.op("Sub", stops, [1]), [1])
        x = _add_max_over_windows(graph, x, graph.op("Min", indices, last_indices), axis)
    return x


def _add_free_adaptive_average(graph: Graph, module: AdaptivePooling, x: str) -> str:
    if module.H == module.W == 1:
        return graph.op("GlobalAveragePool", x)
    matrices = []
    for axis, count in ((2, module.H), (3, module.W)):
        size, starts, stops = _add_adaptive_bounds(graph, x, axis, count)
        indices = graph.op("Unsqueeze", _add_range(graph, size), [1])
        bounds = graph.op("LessOrEqual", starts, indices), graph.op("Less", indices, stops)
        mask = graph.op("Cast", graph.op("And", *bounds), to=graph.get_element_type("f"))
        matrices.append(graph.op("Div", mask, graph.op("ReduceSum", mask, [0])))
    return _add_axis_products(graph, x, matrices)


@register(MaxPooling)
def _convert_max_pooling(graph: Graph, module: MaxPooling, x: Tensor) -> str:
    graph.pooling_inputs[id(module)] = x
    return with_free_batch_layout(add_max_pool)(graph, module, x)


register(AveragePooling)(with_free_batch_layout(add_sum_pool))


@register(SubSampling)
@with_free_batch_layout
def _convert_subsampling(graph: Graph, module: SubSampling, x: str, size: Shape) -> str:
    sums = add_sum_pool(graph, module, x, size)
    scaled = graph.op("Mul", sums, module._broadcast_per_channel(module.weight))
    return graph.op("Add", scaled, module._broadcast_per_channel(module.bias))


@register(nn.SpatialLPPooling)
@with_free_batch_layout
def _convert_lp_pooling(graph: Graph, module: nn.SpatialLPPooling, x: str, size: Shape) -> str:
    sums = add_sum_pool(graph, module, graph.op("Pow", x, module.pnorm), size)
    return graph.op("Pow", sums, 1 / module.pnorm)


@register(MaxUnpooling)
def _convert_max_unpooling(graph: Graph, module: MaxUnpooling, x: Tensor) -> str:
    """It scatters, because runtimes differ on MaxUnpool's `output_shape`."""

    def add_argmax(graph: Graph, pooling: MaxPooling, batch: str, size: Shape) -> str:
        attributes = _compute_attributes(pooling, size)
        if attributes is None or max(pooling._get_per_axis("dilation", 1)) > 1:
            raise NotImplementedError("the windows of its pooling are dilated or irregular")
        return graph.op("MaxPool", batch, outputs=2, **attributes)[1]  # into the flattened batch

    source = graph.pooling_inputs[id(module.pooling)]
    indices = with_free_batch_layout(add_argmax)(graph, module.pooling, source)
    shape = graph.op("Shape", source)
    zeros = graph.op("ConstantOfShape", graph.op("ReduceProd", shape))
    operands = graph.reshape(indices, [-1]), graph.reshape(x, [-1])
    return graph.op("Reshape", graph.op("ScatterElements", zeros, *operands), shape)
