"""Converters for containers, and for layers that take or return tables."""

import functools

import numpy as np

from ... import layers as nn
from ...core.checks import expect_table, validate_axis
from ...core.container import Container
from ...core.module import Module
from ...trees import Table, is_table, map_arrays
from .graph import Graph, Tensor, TensorTree, get_example
from .registry import Converter, register
from .shapes import add_padding


@register(nn.Sequential, "nnmod.caffe:Net", nn.Decorator, nn.DontCast, nn.GPU, nn.NaN, nn.Profile)
def _convert_sequential(graph: Graph, module: Container, x: TensorTree) -> TensorTree:
    for child in module.modules:
        x = graph.convert(child, x)
    return x


@register(nn.gModule)
def _convert_graph_module(graph: Graph, module: nn.gModule, x: TensorTree) -> TensorTree:
    values = {-1: x}
    for node_index, (operation, source) in enumerate(module.wiring):
        value = map_arrays(values.get, source)
        if is_table(operation):
            entry_index, entry_count = operation
            expect_table(value, entry_count)
            values[node_index] = value[entry_index]
        else:
            values[node_index] = graph.convert(module.modules[operation], value)
    return map_arrays(values.get, module.outputs)


@register(nn.ConcatTable)
def _convert_branches(graph: Graph, module: Container, x: TensorTree) -> list[Tensor]:
    return [graph.convert(child, x) for child in module.modules]


@register(nn.Concat)
def _convert_concat(graph: Graph, module: nn.Concat, x: TensorTree) -> Tensor:
    parts = _convert_branches(graph, module, x)
    if isinstance(module, nn.DepthConcat):
        parts = _pad_centered(graph, parts, validate_axis(module.dimension, parts[0].ndim))
    return graph.convert(nn.JoinTable(module.dimension), parts)


def _pad_centered(graph: Graph, parts: list[Tensor], excluded_axis: int) -> list[Tensor]:
    """Pad each part to the largest size along every axis but `excluded_axis`."""
    mask = (np.arange(parts[0].ndim) != excluded_axis).astype(np.int64)
    shapes = np.array([[example.shape for example in part.examples] for part in parts])
    # Sizes that agree in the examples may differ at other sizes of a free axis.
    is_free = any(-1 in part.shape[1:] for part in parts)
    max_shape = graph.op("Max", *(graph.op("Shape", part) for part in parts))
    padded = []
    for part, totals in zip(parts, (shapes.max(0) - shapes) * mask, strict=True):
        amounts = np.stack([totals // 2, totals - totals // 2], -1)
        name: str = part
        if is_free or (totals != totals[0]).any():
            total = graph.op("Mul", graph.op("Sub", max_shape, graph.op("Shape", part)), mask)
            before = graph.op("Div", total, [2])
            pads = graph.op("Concat", before, graph.op("Sub", total, before), axis=0)
            name = graph.op("Pad", part, pads)
        elif totals.any():
            name = add_padding(graph, part, amounts[0].tolist())
        padded.append(Tensor.create(name, *map(np.pad, part.examples, amounts)))
    return padded


@register(nn.ParallelTable)
def _convert_parallel_table(graph: Graph, module: Container, x: Table) -> Table:
    children: list[Module] = module.modules
    if isinstance(module, nn.MapTable):
        expect_table(x)
        module.resize(max(len(x), len(module)))
        children = module.modules * len(x) if module.shared else module.modules[: len(x)]
    expect_table(x, len(children))
    return [graph.convert(child, entry) for child, entry in zip(children, x, strict=True)]


@register(nn.Parallel)
def _convert_parallel(graph: Graph, module: nn.Parallel, x: Tensor) -> Tensor:
    slices = graph.convert(nn.SplitTable(module.inputDimension), x)
    outputs = _convert_parallel_table(graph, module, slices)
    return graph.convert(nn.JoinTable(module.outputDimension), outputs)


@register(nn.Bottle)
def _convert_bottle(graph: Graph, module: nn.Bottle, x: Tensor) -> str:
    if x.ndim < module.nInputDim:
        return graph.convert(module[0], x)
    if x.ndim == module.nInputDim:  # only the axis roles change, which a softmax depends on
        rows = Tensor.create(x, *map(module._merge_rows, x.examples))
        return map_arrays(str, graph.convert(module[0], rows))
    merged_rank = x.ndim - module.nInputDim + 1
    y = graph.convert(module[0], graph.convert(nn.Flatten(0, merged_rank - 1), x))
    shape = x.shape[:merged_rank] + y.shape[1:]
    if shape.count(-1) <= 1:
        return graph.reshape(y, shape)
    sizes = graph.op("Shape", x, end=merged_rank), graph.op("Shape", y, start=1)
    return graph.op("Reshape", y, graph.op("Concat", *sizes, axis=0))


@register(nn.SelectTable, nn.NarrowTable, nn.FlattenTable, nn.ZipTable, nn.ZipTableOneToMany)
def _convert_table_structure(graph: Graph, module: Module, x: Table) -> TensorTree:
    return module.updateOutput(x)  # these layers never read the entries


@register(nn.JoinTable)
def _convert_join_table(graph: Graph, module: nn.JoinTable, x: Table) -> str:
    parts = (graph.cast(part, graph.expected.dtype) for part in x)
    return graph.op("Concat", *parts, axis=module._get_axis(get_example(x[0])))


@register(nn.SplitTable)
def _convert_split_table(graph: Graph, module: nn.SplitTable, x: Tensor) -> list[str]:
    axis = module._get_axis(get_example(x))
    return [graph.op("Gather", x, np.array(index), axis=axis) for index in range(x.shape[axis])]


def create_fold_converter(operator: str) -> Converter:
    """A converter that combines a table's entries from left to right."""
    return lambda graph, module, x: functools.reduce(functools.partial(graph.op, operator), x)


register(nn.CAddTable)(create_fold_converter("Add"))
register(nn.CSubTable)(create_fold_converter("Sub"))
register(nn.CMulTable)(create_fold_converter("Mul"))
register(nn.CDivTable)(create_fold_converter("Div"))
register(nn.CMaxTable)(create_fold_converter("Max"))
register(nn.CMinTable)(create_fold_converter("Min"))


@register(nn.CAddTensorTable)
def _convert_add_tensor_table(graph: Graph, module: Module, x: Table) -> list[str]:
    return [graph.op("Add", x[0], term) for term in x[1]]


@register(nn.MixtureTable)
def _convert_mixture_table(graph: Graph, module: nn.MixtureTable, x: Table) -> str:
    gater, experts = x
    aligned_gater, axis = module._align_gater(get_example(x))
    if is_table(experts):
        slices = (graph.op("Unsqueeze", expert, [axis]) for expert in experts)
        experts = graph.op("Concat", *slices, axis=axis)
    new_axes = [index for index in range(gater.ndim - 1, aligned_gater.ndim) if index != axis]
    gates = graph.op("Unsqueeze", gater, new_axes) if new_axes else gater
    return graph.op("ReduceSum", graph.op("Mul", gates, experts), [axis], keepdims=0)
