"""Evaluating the formulas whose operands are all constants, such as a normalization's gain."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

from optim.runtime import Array, Formula, empty, is_array
from optim.runtime.formula import Reduction

from ...kernels import arrays
from ...kernels.constants import ConstantPool
from ...kernels.memory import get_address
from ..graph import Buffer, BufferUses, Graph, Operation, View
from ..primitives import Elementwise
from ..traced_scalar import TracedScalar


def create_constant_view(array: Array) -> View:
    buffer = Buffer(0, is_external=True)
    return View(buffer, get_address(array), array.shape, array.strides, array.dtype, array)


def resolve_constant(value: object, pool: ConstantPool, uses: BufferUses) -> tuple[bool, Any]:
    """Whether the operand `value` never changes, and if so its array or number."""
    if not isinstance(value, View):
        return not isinstance(value, TracedScalar), value
    array = value.array
    return array is not None and array in pool and not uses.writers[value.buffer], array


def fold_constants(graph: Graph, pool: ConstantPool) -> Graph:
    uses = BufferUses(graph)
    folded: dict[Buffer, Array] = {}
    buffers: defaultdict[Buffer, Buffer] = defaultdict(lambda: Buffer(0, is_external=True))

    def substitute_value(value: object) -> object:
        if not isinstance(value, View) or value.buffer not in folded:
            return value
        elements = folded[value.buffer][value.offset // value.dtype.itemsize :]
        array = arrays.as_strided(elements, value.shape, value.strides)
        return dataclasses.replace(create_constant_view(array), buffer=buffers[value.buffer])

    operations = []
    for original in graph.operations:
        inputs = tuple(map(substitute_value, original.inputs))
        operation = dataclasses.replace(original, inputs=inputs)
        if (results := _evaluate_operation(operation, pool, uses)) is None:
            operations.append(operation)
        else:
            folded.update(zip((view.buffer for view in operation.outputs), results, strict=True))
    return dataclasses.replace(graph, operations=operations)


def _evaluate_operation(
    operation: Operation, pool: ConstantPool, uses: BufferUses
) -> tuple[Array, ...] | None:
    """The elements of each output in memory order, or None if the operation has to stay."""
    primitive = operation.primitive
    operands = [resolve_constant(value, pool, uses) for value in operation.inputs]
    if not isinstance(primitive, Elementwise) or not all(is_fixed for is_fixed, _ in operands):
        return None
    values = [value for _, value in operands]
    # A broadcast to the batch would take memory for each batch size.
    max_size = max((value.size for value in values if is_array(value)), default=0)
    for view in operation.outputs:
        readers = uses.readers[view.buffer]
        if (
            not (0 < view.size <= max_size and view.covers_buffer())
            or not uses.is_assigned_once(view.buffer)
            or view.buffer in uses.graph_outputs
            or uses.barriers.intersection(readers)  # a callback holds the views themselves
        ):
            return None
    layouts = tuple((view.shape, view.strides, view.dtype) for view in operation.outputs)
    description = primitive.formula, primitive.result_mask, primitive.reduction, layouts
    return pool.compute_once(_run_formula, *description, *values)


def _run_formula(
    formula: Formula,
    result_mask: tuple[bool, ...] | None,
    reduction: Reduction,
    layouts: tuple[Any, ...],
    *operands: object,
) -> tuple[Array, ...]:
    like = next(filter(is_array, operands))
    blocks = tuple(empty((math.prod(shape),), like, dtype=dtype) for shape, _, dtype in layouts)
    outputs = [
        arrays.as_strided(block, shape, strides)
        for block, (shape, strides, _) in zip(blocks, layouts, strict=True)
    ]
    Elementwise(formula, result_mask, reduction).run(outputs, operands)
    return blocks
