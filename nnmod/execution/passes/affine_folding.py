"""Folding a constant scale and shift per channel into the preceding convolution or product.

    y = convolve(x, weight, bias)
    z = gain * y + shift           =>     z = convolve(x, gain * weight, gain * bias + shift)

It applies to any formula that is affine in y, so to every kind of batch normalization.
"""

import dataclasses
from typing import Any

import numpy as np

from optim.runtime import Array, Formula, empty_like, is_array, to_host
from optim.runtime.trace import ARRAY, NUMBER, trace

from ...kernels import arrays
from ...kernels.constants import ConstantPool
from ...kernels.convolution import CONVOLVE
from ...kernels.matrices import MATMUL
from ..graph import BufferUses, Graph, Operation
from ..primitives import Elementwise
from .constant_folding import create_constant_view, resolve_constant

_VARIABLE = object()  # stands for y among a formula's operands
_NONLINEAR = 2


def fold_affine_formulas(graph: Graph, pool: ConstantPool) -> Graph:
    uses = BufferUses(graph)
    operations: list[Operation | None] = list(graph.operations)
    for index, operation in enumerate(operations):
        while operation and (reader_index := uses.find_sole_reader(operation)) is not None:
            operation = _fold_reader(operation, graph.operations[reader_index], pool, uses)
            if operation:
                operations[index], operations[reader_index] = operation, None
    return dataclasses.replace(graph, operations=list(filter(None, operations)))


def _fold_reader(
    producer: Operation, reader: Operation, pool: ConstantPool, uses: BufferUses
) -> Operation | None:
    primitive, y = reader.primitive, producer.outputs[0]
    if producer.primitive not in (CONVOLVE, MATMUL) or not isinstance(primitive, Elementwise):
        return None
    if (len(y.shape) > 2 and producer.primitive is MATMUL) or not uses.can_write_early(y, reader):
        return None
    operands = [
        (True, _VARIABLE) if y.is_same(value) else resolve_constant(value, pool, uses)
        for value in (*producer.inputs[1:3], *reader.inputs)
    ]
    if not all(is_fixed for is_fixed, _ in operands):
        return None
    weight, bias, *values = (value for _, value in operands)
    channel_shape = (1, y.shape[1], *[1] * (len(y.shape) - 2))
    shapes = (value.shape for value in values if is_array(value))
    if np.broadcast_shapes(channel_shape, *shapes) != channel_shape:
        return None
    if not _is_affine(primitive.formula, values):
        return None
    filter_axis = 0 if producer.primitive is CONVOLVE else 1
    arguments = weight, bias, filter_axis, channel_shape, primitive.formula, *values
    if not (results := pool.compute_once(_fold_weights, *arguments)):
        return None
    inputs = producer.inputs[0], *map(create_constant_view, results), *producer.inputs[3:]
    return dataclasses.replace(producer, outputs=reader.outputs, inputs=inputs)


def _is_affine(formula: Formula, values: list[Any]) -> bool:
    def get_placeholder(value: object) -> object:
        is_known = is_array(value) or type(value) in (float, int)
        return ARRAY if value is _VARIABLE else NUMBER if is_known else value

    expression = trace(formula.function, list(map(get_placeholder, values)), {})
    degrees: list[int] = []  # of each node, as a polynomial in y
    for node in expression.nodes:
        inputs = [degrees[index] for index in node.inputs]
        if node.uniform or node.op == "array":
            degrees.append(int(not node.uniform))
        elif node.op in ("add", "subtract", "negative"):
            degrees.append(max(inputs))
        elif node.op == "multiply" or (node.op == "divide" and not inputs[1]):
            degrees.append(sum(inputs))
        else:
            degrees.append(_NONLINEAR)
    (result,) = (index for index in expression.results if index is not None)
    return not expression.returns_tuple and degrees[result] == 1


def _fold_weights(
    weight: Array,
    bias: Array | None,
    filter_axis: int,
    channel_shape: tuple[int, ...],
    formula: Formula,
    *values: Any,
) -> tuple[Array, ...]:
    """The new weight and bias, computed in float64; or () if they would not be finite."""

    def evaluate_formula(y: np.ndarray) -> np.ndarray:
        operands = (
            y if value is _VARIABLE else to_host(value).astype(float) if is_array(value) else value
            for value in values
        )
        return np.broadcast_to(formula.function(*operands), channel_shape).ravel()

    zeros = np.zeros(channel_shape)
    gain_shape = [-1 if axis == filter_axis else 1 for axis in range(weight.ndim)]
    with np.errstate(all="ignore"):
        # The difference over a long interval keeps the gain's precision beside a large shift.
        gain = (evaluate_formula(zeros + 2.0**40) - evaluate_formula(zeros)) / 2.0**40
        old_bias = zeros if bias is None else to_host(bias).astype(float).reshape(channel_shape)
        new_bias = evaluate_formula(old_bias).astype(weight.dtype)
        new_weight = (to_host(weight) * gain.reshape(gain_shape)).astype(weight.dtype)
    if not (np.isfinite(new_weight).all() and np.isfinite(new_bias).all()):
        return ()
    folded_weight = arrays.copy(arrays.constant(new_weight, weight), empty_like(weight))
    return folded_weight, arrays.constant(new_bias, weight)
