"""LSTM, GRU and RNN. Each direction becomes a built-in layer with a copy of the weights."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from .... import layers as nn
from ....core.node import Node
from ....layers.recurrent.base import Recurrent
from ..builder import END, GraphBuilder, Value
from ..initializers import create_parameter
from .registry import register_lowering
from .shapes import create_range

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# ONNX has the gates i, o, f, g for an LSTM, and z, r, n for a GRU.
_GATE_ORDERS: dict[type, list[int]] = {nn.LSTM: [0, 2, 1, 3], nn.GRU: [1, 0, 2], nn.RNN: [0]}


def _convert_weights(
    layer: Recurrent, weights: Sequence[Value | None], index: int
) -> dict[str, Value]:
    """The layer's `weight` and `bias`, from the direction `index` of W, R and B."""
    input_weight, hidden_weight, biases = (None if x is None else x.array[index] for x in weights)
    assert input_weight is not None and hidden_weight is not None
    size = layer.hiddenSize
    order = np.arange(len(input_weight)).reshape(-1, size)[_GATE_ORDERS[type(layer)]].ravel()
    weight = np.concatenate([input_weight, hidden_weight], 1)[order].T.copy()
    biases = np.zeros(2 * len(order), weight.dtype) if biases is None else biases
    input_bias, hidden_bias = biases.reshape(2, -1)[:, order]
    bias = input_bias + hidden_bias
    if isinstance(layer, nn.GRU):
        bias = np.concatenate([bias[:-size], input_bias[-size:], hidden_bias[-size:]])
    return {"weight": create_parameter(None, weight), "bias": create_parameter(None, bias)}


def _reverse_sequences(builder: GraphBuilder, x: Value, lengths: Value | None) -> Value:
    """(N, T, D) with the first `lengths` steps of each sequence in reverse order."""
    apply = builder.apply
    if lengths is None:
        return apply("Slice", x, [-1], [-END], [1], [-1])
    steps = apply("Unsqueeze", create_range(builder, builder.get_size(x, 1)), [1])
    lengths = apply("Unsqueeze", builder.cast(lengths, steps.dtype), [1, 2])
    mirrored = apply("Sub", apply("Sub", lengths, 1), steps)
    indices = apply("Where", apply("Less", mirrored, 0), steps, mirrored)
    return apply("GatherElements", x, apply("Expand", indices, builder.get_shape(x)), axis=1)


def _lower_recurrent(
    builder: GraphBuilder,
    create_layer: Callable[..., Recurrent],
    inputs: Sequence[Value | None],
    direction: str,
    layout: int,
    hidden_size: int | None,
) -> list[Value]:
    apply = builder.apply
    x, *weights, lengths, initial_h, initial_c, peepholes = (*inputs, *[None] * 8)[:8]
    if peepholes is not None:
        raise ValueError("peephole weights are not supported")
    if any(value is not None and value.array is None for value in weights):
        raise ValueError("W, R and B must be initializers or constants")
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction is {direction!r}, which is not supported")
    assert x is not None and weights[0] is not None and weights[1] is not None
    if hidden_size not in (None, size := weights[1].array.shape[2]):
        raise ValueError(
            f"hidden_size is {hidden_size}, but R has the shape {weights[1].array.shape}"
        )
    x = x if layout else apply("Transpose", x, perm=(1, 0, 2))
    results = []
    for index, is_reversed in enumerate(_DIRECTIONS[direction]):
        layer = create_layer(weights[0].array.shape[2], size, returnState=True)
        sources = [_reverse_sequences(builder, x, lengths) if is_reversed else x]
        if template := initial_h or initial_c:
            zeros = apply("Expand", apply("Cast", 0, to=1), builder.get_shape(template))
            for state in [initial_h, initial_c][: len(layer.stateNames)]:
                selected = apply("Slice", state or zeros, [index], [index + 1], [layout])
                sources.append(apply("Squeeze", selected, [layout]))
        sources += [] if lengths is None else [lengths]
        table = builder.apply_layer(layer, *sources, **_convert_weights(layer, weights, index))
        nodes: list[Node] = builder.get_node(table).split(1 + len(layer.stateNames))
        y, *states = (Value(x.dtype, node=node) for node in nodes)
        results.append([_reverse_sequences(builder, y, lengths) if is_reversed else y, *states])
    outputs = []
    for position, parts in enumerate(zip(*results, strict=True)):
        axis = layout if position else 2
        outputs.append(apply("Concat", *(apply("Unsqueeze", y, [axis]) for y in parts), axis=axis))
    return [
        outputs[0] if layout else apply("Transpose", outputs[0], perm=(1, 2, 0, 3)),
        *outputs[1:],
    ]


def _validate_activations(activations: Sequence[str], *expected: str) -> None:
    if tuple(activations) not in ((), expected, expected * 2):
        raise ValueError(f"activations is {list(activations)}, which is not supported")


@register_lowering("LSTM")
def _lower_lstm(
    builder: GraphBuilder,
    *inputs: Value | None,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    _validate_activations(activations, "Sigmoid", "Tanh", "Tanh")
    if input_forget:
        raise ValueError("input_forget=1 is not supported")
    return _lower_recurrent(builder, nn.LSTM, inputs, direction, layout, hidden_size)


@register_lowering("GRU")
def _lower_gru(
    builder: GraphBuilder,
    *inputs: Value | None,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    _validate_activations(activations, "Sigmoid", "Tanh")
    if not linear_before_reset:
        raise ValueError("linear_before_reset=0 is not supported")
    return _lower_recurrent(builder, nn.GRU, inputs, direction, layout, hidden_size)


@register_lowering("RNN")
def _lower_rnn(
    builder: GraphBuilder,
    *inputs: Value | None,
    activations: Sequence[str] = ("Tanh",),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    name = "Relu" if "Relu" in activations else "Tanh"
    _validate_activations(activations, name)
    create_layer = functools.partial(nn.RNN, nonlinearity=name.lower())
    return _lower_recurrent(builder, create_layer, inputs, direction, layout, hidden_size)
