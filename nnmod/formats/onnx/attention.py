"""Converters for attention, positional embeddings and transformer blocks, for any length."""

import numpy as np

from optim.runtime import Array

from ... import layers as nn
from ...layers.attention.inputs import AttentionInput
from ...layers.attention.positions import SINUSOID_BASE, PositionTracker, compute_frequencies
from ...trees import iter_leaves
from .graph import Graph, Tensor, TensorTree, get_example
from .registry import register


def _reject_remembered_state(module: PositionTracker) -> None:
    if module.rememberStates:
        raise NotImplementedError("it has rememberStates; set that to False")


def _create_positions(graph: Graph, sequence: str) -> str:
    """The int64 range over the steps of a (..., T, D) tensor."""
    length = graph.op("Gather", graph.op("Shape", sequence), np.array(-2))
    return graph.op("Range", np.array(0), length, np.array(1))


def _compute_angles(graph: Graph, sequence: str, frequencies: np.ndarray) -> str:
    element_type = graph.get_element_type(np.float32)
    positions = graph.op("Cast", _create_positions(graph, sequence), to=element_type)
    return graph.op("Mul", graph.op("Unsqueeze", positions, [1]), frequencies)


def _apply_projection(graph: Graph, x: str, weight: Array, bias: Array | None) -> str:
    y = graph.op("MatMul", x, weight.T)
    return y if bias is None else graph.op("Add", y, bias)


def _rotate_features(graph: Graph, module: nn.MultiHeadAttention, heads: str) -> str:
    size = module._head_size
    angles = _compute_angles(graph, heads, np.tile(compute_frequencies(size, module.rotaryBase), 2))
    first, second = graph.op("Split", heads, axis=-1, outputs=2)
    orthogonal = graph.op("Concat", graph.op("Neg", second), first, axis=-1)
    cosine_term = graph.op("Mul", heads, graph.op("Cos", angles))
    return graph.op("Add", cosine_term, graph.op("Mul", orthogonal, graph.op("Sin", angles)))


def _find_hidden_keys(
    graph: Graph, causal: bool, queries: str, keys: str, padding: str | None
) -> str | None:
    """A boolean tensor that broadcasts to the scores, or None if every key is visible."""
    is_hidden = None
    if padding is not None:
        flags = graph.op("Cast", padding, to=graph.get_element_type(bool))
        is_hidden = graph.op("Unsqueeze", flags, [-3, -2])
    if causal:
        limits = graph.op("Unsqueeze", _create_positions(graph, queries), [1])
        is_future = graph.op("Greater", _create_positions(graph, keys), limits)
        is_hidden = is_future if is_hidden is None else graph.op("Or", is_hidden, is_future)
    return is_hidden


@register(nn.MultiHeadAttention)
def _convert_attention(graph: Graph, module: nn.MultiHeadAttention, input: TensorTree) -> str:
    _reject_remembered_state(module)
    inputs = AttentionInput.parse(get_example(input), module.embedSize)
    tensors = list(iter_leaves(input))
    padding = None if inputs.padding is None else tensors.pop()
    batch_axes = [] if inputs.is_single else [0]
    time_axis = len(batch_axes)
    swap_time_and_heads = [*batch_axes, time_axis + 1, time_axis, time_axis + 2]
    leading_shape = [0] * (time_axis + 1)  # a size of 0 is copied from the input

    def project_heads(x: str, part: int) -> str:
        y = _apply_projection(graph, x, *module._select_projection(range(part, part + 1)))
        y = graph.op("Reshape", y, [*leading_shape, module.numHeads, module._head_size])
        y = graph.op("Transpose", y, perm=swap_time_and_heads)
        return _rotate_features(graph, module, y) if module.rotary and part < 2 else y

    sources = zip(tensors, inputs.get_projection_ranges(), strict=True)
    queries, keys, values = (project_heads(x, part) for x, parts in sources for part in parts)
    columns = graph.op(
        "Transpose", keys, perm=[*batch_axes, time_axis, time_axis + 2, time_axis + 1]
    )
    scores = graph.op("MatMul", graph.op("Mul", queries, module._head_size**-0.5), columns)
    is_hidden = _find_hidden_keys(graph, module.causal, queries, keys, padding)
    if is_hidden is not None:
        scores = graph.op("Where", is_hidden, float(np.finfo(np.float32).min), scores)
    weights = graph.op("Softmax", scores, axis=-1)
    if padding is not None:  # a query may have no key left
        weights = graph.op("Where", is_hidden, 0.0, weights)
    context = graph.op("Transpose", graph.op("MatMul", weights, values), perm=swap_time_and_heads)
    context = graph.op("Reshape", context, [*leading_shape, module.embedSize])
    return _apply_projection(graph, context, module.outWeight, module.outBias)


@register(nn.PositionalEmbedding)
def _convert_positional_embedding(graph: Graph, module: nn.PositionalEmbedding, x: Tensor) -> str:
    _reject_remembered_state(module)
    if module.weight is not None:
        return graph.op("Add", x, graph.op("Gather", module.weight, _create_positions(graph, x)))
    size = module.embedSize
    angles = _compute_angles(graph, x, compute_frequencies(size, SINUSOID_BASE).repeat(2)[:size])
    is_even = np.arange(size) % 2 == 0
    rows = graph.op("Where", is_even, graph.op("Sin", angles), graph.op("Cos", angles))
    return graph.op("Add", x, rows)


@register(nn.TransformerBlock)
def _convert_transformer_block(
    graph: Graph, module: nn.TransformerBlock, input: TensorTree
) -> Tensor:
    return module._apply_sublayers(
        input,
        lambda index, x: graph.convert(module[index], x),
        lambda x, branch: graph.convert(nn.CAddTable(), [x, branch]),
    )
