"""Converters for LSTM, GRU, RNN and Bidirectional."""

import itertools

import numpy as np

from ... import layers as nn
from ...layers.recurrent.base import Recurrent
from ...layers.recurrent.sequences import SequenceBatch
from ...trees import iter_leaves
from .graph import Graph, TensorTree, get_example
from .registry import register

# The operator, and the gate order: ONNX has i, o, f, g for an LSTM, and z, r, n for a GRU.
_OPERATORS: dict[type, tuple[str, list[int]]] = {
    nn.LSTM: ("LSTM", [0, 2, 1, 3]),
    nn.GRU: ("GRU", [1, 0, 2]),
    nn.RNN: ("RNN", [0]),
}


@register(*_OPERATORS, nn.Bidirectional)
def convert_recurrent(
    graph: Graph, module: Recurrent | nn.Bidirectional, input: TensorTree
) -> str | list[str]:
    layers = module._get_directions() if isinstance(module, nn.Bidirectional) else [module]
    first = layers[0]
    if first.rememberStates:
        raise NotImplementedError("it has rememberStates; make the state an input and an output")
    offsets = list(itertools.accumulate((layer.hiddenSize for layer in layers), initial=0))
    batch = SequenceBatch.parse(get_example(input), first.inputSize, first.stateNames, offsets[-1])

    def add_batch_axis(tensor: str) -> str:
        return graph.op("Unsqueeze", tensor, [0]) if batch.single else tensor

    tensors = list(iter_leaves(input))
    lengths = None if batch.lengths is None else add_batch_axis(graph.cast(tensors.pop(), np.int32))
    x, *initial_states = (add_batch_axis(graph.cast(tensor, np.float32)) for tensor in tensors)
    time_major = graph.op("Transpose", x, perm=[1, 0, 2])
    results = []
    for index, layer in enumerate(layers):
        states = [graph.slice(state, 1, *offsets[index : index + 2]) for state in initial_states]
        direction = "reverse" if index else "forward"
        results.append(_convert_direction(graph, layer, time_major, lengths, states, direction))
    outputs = []
    for parts in list(zip(*results, strict=True))[: None if first.returnState else 1]:
        joined = graph.op("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]
        outputs.append(graph.op("Squeeze", joined, [0]) if batch.single else joined)
    return outputs if first.returnState else outputs[0]


def _convert_direction(
    graph: Graph,
    layer: Recurrent,
    x: str,
    lengths: str | None,
    initial_states: list[str],
    direction: str,
) -> list[str]:
    """From `x` of shape (T, N, D), the output (N, T, H) and the final states (N, H)."""
    operator, gate_order = next(v for cls, v in _OPERATORS.items() if isinstance(layer, cls))
    hidden_size = layer.hiddenSize
    columns = np.arange(layer.weight.shape[1]).reshape(-1, hidden_size)[gate_order].ravel()
    weights = np.split(layer.weight[:, columns].T[None], [layer.inputSize], 2)
    bias = np.concatenate([layer.bias[columns], np.zeros(len(columns))])
    options: dict[str, object] = {"hidden_size": hidden_size, "direction": direction}
    if isinstance(layer, nn.GRU):
        bias[-hidden_size:] = layer.bias[-hidden_size:]
        options["linear_before_reset"] = 1
    if isinstance(layer, nn.RNN):
        options["activations"] = [layer.nonlinearity.title()]
    states = [graph.op("Unsqueeze", state, [0]) for state in initial_states]
    inputs = x, *weights, bias[None], lengths, *states
    y, *final_states = graph.op(operator, *inputs, outputs=1 + len(layer.stateNames), **options)
    y = graph.op("Transpose", graph.op("Squeeze", y, [1]), perm=[1, 0, 2])
    return [y, *(graph.op("Squeeze", state, [0]) for state in final_states)]
