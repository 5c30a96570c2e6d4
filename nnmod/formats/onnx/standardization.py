"""Converters for LayerNorm, RMSNorm, GroupNorm and InstanceNorm."""

import numpy as np

from ... import layers as nn
from ...trees import iter_leaves
from .graph import Graph, Tensor, get_example
from .registry import register


@register(nn.LayerNorm)
def _convert_layer_norm(graph: Graph, module: nn.LayerNorm, x: Tensor) -> str:
    gains = np.ones(module.size) if module.weight is None else module.weight
    inputs = x, gains, *iter_leaves(module.bias)
    return graph.op("LayerNormalization", *inputs, axis=-len(module.size), epsilon=module.eps)


@register(nn.RMSNorm)
def _convert_rms_norm(graph: Graph, module: nn.RMSNorm, x: Tensor) -> str:
    axes = list(range(-len(module.size), 0))
    mean_square = graph.op("ReduceMean", graph.op("Mul", x, x), axes=axes)
    y = graph.op("Div", x, graph.op("Sqrt", graph.op("Add", mean_square, module.eps)))
    return y if module.weight is None else graph.op("Mul", y, module.weight)


@register(nn.GroupNorm)
def _convert_group_norm(graph: Graph, module: nn.GroupNorm, x: Tensor) -> str:
    example = get_example(x)
    layout = module._get_layout(example)
    is_batch = layout.parameter_axes == (1,)
    ones = np.ones(module.numGroups)
    zeros = np.zeros(module.numGroups)
    if is_batch and layout.reduced_axes and layout.group_size == 1:
        parameters = (ones, zeros) if module.weight is None else (module.weight, module.bias)
        return graph.op("InstanceNormalization", x, *parameters, epsilon=module.eps)
    groups = graph.op("Reshape", x, [0 if is_batch else 1, module.numGroups, -1])
    normalized = graph.op("InstanceNormalization", groups, ones, zeros, epsilon=module.eps)
    y = graph.op("Reshape", normalized, graph.op("Shape", x))
    if module.weight is None:
        return y
    y = graph.op("Mul", y, layout.align_parameter(module.weight, example))
    return graph.op("Add", y, layout.align_parameter(module.bias, example))
