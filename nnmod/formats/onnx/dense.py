"""Converters for products of vectors and matrices, and for the normalization of vectors."""

import math

import numpy as np

from optim.runtime import Array

from ... import layers as nn
from ...core.module import Module
from ...layers.rows import normalize_rows
from ...trees import Table, iter_leaves
from .graph import Graph, Tensor, TensorTree
from .registry import register

_COSINE_EPSILON = 1e-12


def _add_bias(graph: Graph, y: str, bias: Array | None) -> str:
    return y if bias is None else graph.op("Add", y, bias)


def _transpose_matrices(graph: Graph, x: Tensor, is_transposed: bool) -> str:
    permutation = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return graph.op("Transpose", x, perm=permutation) if is_transposed else x


def _multiply_matrix_vector(graph: Graph, matrices: str, vectors: str) -> str:
    columns = graph.op("MatMul", matrices, graph.op("Unsqueeze", vectors, [-1]))
    return graph.op("Squeeze", columns, [-1])


def _compute_dot(graph: Graph, a: Tensor, b: Tensor) -> str:
    return graph.op("ReduceSum", graph.op("Mul", a, b), [-1], keepdims=int(a.ndim == 1))


def _compute_norm(graph: Graph, x: str, p: float, eps: float) -> str:
    total = graph.op("ReduceSum", graph.op("Pow", graph.op("Abs", x), p), [-1])
    return graph.op("Pow", graph.op("Add", total, eps), 1 / p)


@register(nn.Linear)
def _convert_linear(graph: Graph, module: nn.Linear, x: Tensor) -> str:
    if x.ndim == 2:
        return graph.op("Gemm", x, module.weight, *iter_leaves(module.bias), transB=1)
    return _add_bias(graph, graph.op("MatMul", x, module.weight.T), module.bias)


@register(nn.LinearWeightNorm)
def _convert_linear_weight_norm(graph: Graph, module: nn.LinearWeightNorm, x: Tensor) -> str:
    return graph.convert(module.toLinear(), x)


@register(nn.WeightNorm)
def _convert_weight_norm(graph: Graph, module: nn.WeightNorm, x: TensorTree) -> TensorTree:
    graph.run_examples(module, x)  # which sets the inner layer's weight
    return graph.convert(module[0], x)


@register(nn.Bilinear)
def _convert_bilinear(graph: Graph, module: nn.Bilinear, x: Table) -> str:
    output_size, left_size, right_size = module.weight.shape
    products = graph.op("MatMul", x[1], module.weight.reshape(-1, right_size).T)
    matrices = graph.op("Reshape", products, [0] * (x[1].ndim - 1) + [output_size, left_size])
    return _add_bias(graph, _multiply_matrix_vector(graph, matrices, x[0]), module.bias)


@register(nn.LookupTable)
def _convert_lookup_table(graph: Graph, module: nn.LookupTable, x: Tensor) -> str:
    if module.maxNorm is not None:
        module._renormalize_rows(np.arange(len(module.weight)), module.maxNorm)
    return graph.op("Gather", module.weight, graph.cast(x, np.int64))


@register(nn.MM)
def _convert_matrix_product(graph: Graph, module: nn.MM, x: Table) -> str:
    left = _transpose_matrices(graph, x[0], module.transA)
    right = _transpose_matrices(graph, x[1], module.transB)
    return graph.op("MatMul", left, right)


@register(nn.MV)
def _convert_matrix_vector_product(graph: Graph, module: nn.MV, x: Table) -> str:
    return _multiply_matrix_vector(graph, _transpose_matrices(graph, x[0], module.trans), x[1])


@register(nn.DotProduct)
def _convert_dot_product(graph: Graph, module: Module, x: Table) -> str:
    return _compute_dot(graph, *x)


@register(nn.CosineDistance)
def _convert_cosine_distance(graph: Graph, module: Module, x: Table) -> str:
    squares = (_compute_dot(graph, vectors, vectors) for vectors in x)
    norms = [graph.op("Sqrt", graph.op("Add", square, _COSINE_EPSILON)) for square in squares]
    return graph.op("Div", _compute_dot(graph, *x), graph.op("Mul", *norms))


@register(nn.PairwiseDistance)
def _convert_pairwise_distance(graph: Graph, module: nn.PairwiseDistance, x: Table) -> str:
    return graph.reshape(_compute_norm(graph, graph.op("Sub", *x), module.norm, 0), [-1])


@register(nn.Normalize)
def _convert_normalize(graph: Graph, module: nn.Normalize, x: Tensor) -> str:
    if math.isfinite(module.p):
        return graph.op("Div", x, _compute_norm(graph, x, module.p, module.eps))
    maximum = graph.op("ReduceMax", graph.op("Abs", x), axes=[-1])
    return graph.op("Div", x, graph.op("Add", maximum, module.eps))


@register(nn.LayerNormalization)
def _convert_layer_normalization(graph: Graph, module: nn.LayerNormalization, x: Tensor) -> str:
    gains = np.ones(module.nOutput) if module.weight is None else module.weight
    epsilon = module.eps / module.nOutput  # the layer adds it to the sum of squares, not the mean
    return graph.op("LayerNormalization", x, gains, *iter_leaves(module.bias), epsilon=epsilon)


@register(nn.Cosine)
def _convert_cosine(graph: Graph, module: nn.Cosine, x: Tensor) -> str:
    norms = graph.op("Add", graph.op("ReduceL2", x, axes=[-1]), _COSINE_EPSILON)
    unit_weight = normalize_rows(module.weight, norm_eps=_COSINE_EPSILON)[0]
    return graph.op("MatMul", graph.op("Div", x, norms), unit_weight.T)


@register(nn.Euclidean)
def _convert_euclidean(graph: Graph, module: nn.Euclidean, x: Tensor) -> str:
    differences = graph.op("Sub", graph.op("Unsqueeze", x, [-1]), module.weight)
    return graph.op("ReduceL2", graph.op("Mul", differences, module.diagCov), axes=[-2], keepdims=0)
