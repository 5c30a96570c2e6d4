"""Converters for the modules of Torch7's add-on packages."""

import numpy as np

from ... import layers as nn
from ...trees import Table, is_table
from ..torch7 import waifu2x
from ..torch7.recurrent import StateFirstRecurrent
from .graph import Graph, Tensor, TensorTree
from .recurrent import convert_recurrent
from .registry import register
from .tables import create_fold_converter

register(waifu2x.ShakeShakeTable)(create_fold_converter("Add"))


@register(waifu2x.AuxiliaryLossTable)
def _convert_auxiliary_loss_table(
    graph: Graph, module: waifu2x.AuxiliaryLossTable, x: Table
) -> TensorTree:
    return x[module.index]


@register(waifu2x.DepthExpand2x)
def _convert_depth_expansion(graph: Graph, module: waifu2x.DepthExpand2x, x: Tensor) -> str:
    return graph.op("DepthToSpace", x, blocksize=2, mode="DCR")


@register(StateFirstRecurrent)
def _convert_state_first(
    graph: Graph, module: StateFirstRecurrent, input: TensorTree
) -> str | list[str]:
    if not is_table(input):
        return convert_recurrent(graph, module, input)
    x, *states = input[::-1]
    if len(states) < len(module.stateNames):
        zeros = graph.op("ConstantOfShape", graph.op("Shape", states[0]))
        states.append(Tensor.create(zeros, *map(np.zeros_like, states[0].examples)))
    return convert_recurrent(graph, module, [x, *states])


@register(nn.AffineTransformMatrixGenerator)
def _convert_matrix_generator(
    graph: Graph, module: nn.AffineTransformMatrixGenerator, x: Tensor
) -> str:
    if module._is_unconstrained():
        return graph.reshape(x, graph.expected.shape)
    op = graph.op
    matrix, offset = module._create_expansion(x.shape[-1])
    terms = op("Add", op("MatMul", graph.reshape(x, [-1, 1, len(matrix)]), matrix), offset * 1.0)
    angle, scales, translation = op("Split", terms, [1, 2, 2], outputs=3, axis=2)
    sines = op("Mul", op("Sin", angle), np.array([[0.0, -1.0], [1.0, 0.0]]))
    linear = op("Mul", op("Add", op("Mul", op("Cos", angle), np.eye(2)), sines), scales)
    column = op("ReduceSum", op("Mul", linear, translation), [2])
    return graph.reshape(op("Concat", linear, column, axis=2), graph.expected.shape)


@register(nn.AffineGridGeneratorBHWD)
def _convert_grid_generator(graph: Graph, module: nn.AffineGridGeneratorBHWD, x: Tensor) -> str:
    rows = graph.op("MatMul", graph.reshape(x, [-1, 6]), module.compute_basis())
    return graph.reshape(rows, graph.expected.shape)


@register(nn.BilinearSamplerBHWD)
def _convert_sampler(graph: Graph, module: nn.BilinearSamplerBHWD, x: Table) -> str:
    is_batch = x[0].ndim == 4
    images, grids = (entry if is_batch else graph.op("Unsqueeze", entry, [0]) for entry in x)
    images = graph.op("Transpose", images, perm=[0, 3, 1, 2])
    y = graph.op("GridSample", images, graph.op("Gather", grids, [1, 0], axis=3), align_corners=1)
    y = graph.op("Transpose", y, perm=[0, 2, 3, 1])
    return y if is_batch else graph.op("Squeeze", y, [0])
