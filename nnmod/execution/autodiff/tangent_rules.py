"""A forward-mode rule for each primitive, which is linear, bilinear, a selection or elementwise."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from optim.runtime import Formula
from optim.runtime.formula import Reduction, get_kind
from optim.runtime.trace import ARRAY

from ...kernels import arrays, convolution, matrices, pooling, rows
from ...kernels.primitive import Primitive
from ..graph import Operation, View
from ..primitives import Elementwise
from .tangent_formulas import create_tangent_formula


@dataclasses.dataclass(frozen=True)
class Primal:
    """An argument of a tangent operation that is a value from the original graph."""

    view: View
    is_output: bool = False
    """Whether it is meant as the original operation leaves it, rather than as it finds it."""


type Tangents = Sequence[View | None]
type Rule = Callable[[Operation, Tangents, Tangents], list[Operation]]
"""(operation, its outputs' tangents, its inputs' tangents) -> operations that fill the former."""


def create_formula_operation(
    formula: Formula, outputs: Sequence[View], inputs: Sequence[object]
) -> Operation:
    return Operation(Elementwise(formula, None), tuple(outputs), tuple(inputs))


def _get_primals(operation: Operation) -> list[object]:
    return [Primal(value) if isinstance(value, View) else value for value in operation.inputs]


def _differentiate_formula(
    operation: Operation, outputs: Tangents, inputs: Tangents
) -> list[Operation]:
    primitive = operation.primitive
    assert isinstance(primitive, Elementwise)
    results = [
        view or _allocate_like(o) for view, o in zip(outputs, operation.outputs, strict=True)
    ]
    is_maximum = primitive.reduction is not None and primitive.reduction[0] == "max"
    maxima = [Primal(view, is_output=True) for view in operation.outputs] if is_maximum else []
    tangent = create_tangent_formula(
        primitive.formula,
        tuple(ARRAY if isinstance(value, View) else get_kind(value) for value in operation.inputs),
        tuple(index for index, view in enumerate(inputs) if view is not None),
        len(maxima),
    )
    tangents = [view for view in inputs if view is not None]
    is_used = list(tangent.used_arguments)
    reduction: Reduction = primitive.reduction and ("sum", primitive.reduction[1])
    if reduction:  # one operand must span all the elements that are summed
        shape = np.broadcast_shapes(*(view.shape for view in operation.iter_reads()))
        tangents[0] = _broadcast_view(tangents[0], shape)
        is_used[len(inputs)] = True
    arguments = [*_get_primals(operation), *tangents, *maxima]
    arguments = [value if used else 0.0 for value, used in zip(arguments, is_used, strict=True)]
    if not is_maximum:
        primitive = Elementwise(tangent.formula, (True,) * len(results), reduction)
        return [Operation(primitive, tuple(results), tuple(arguments))]
    # Tied maxima share the derivative equally.
    sums, counts = [list(map(_allocate_like, results)) for _ in range(2)]
    primitive = Elementwise(tangent.formula, (True,) * 2 * len(results), reduction)
    return [
        Operation(primitive, (*sums, *counts), tuple(arguments)),
        *(
            create_formula_operation(arrays.divide, [result], pair)
            for result, *pair in zip(results, sums, counts, strict=True)
        ),
    ]


def _allocate_like(view: View) -> View:
    return View.allocate(view.shape, view.dtype, view.strides if view.is_dense() else None)


def _broadcast_view(view: View, shape: tuple[int, ...]) -> View:
    strides = [0 if n == 1 else stride for n, stride in zip(view.shape, view.strides, strict=True)]
    strides = [0] * (len(shape) - len(strides)) + strides
    return dataclasses.replace(view, shape=shape, strides=tuple(strides))


def _replace_inputs(
    operation: Operation, output: View | None, replacements: dict[int, object]
) -> Operation:
    """The same primitive on the primal inputs, except at the indices in `replacements`."""
    assert output is not None
    inputs = (replacements.get(index, value) for index, value in enumerate(_get_primals(operation)))
    return Operation(operation.primitive, (output,), tuple(inputs), operation.accumulates)


def _differentiate_linear(
    operation: Operation, outputs: Tangents, inputs: Tangents
) -> list[Operation]:
    """For a primitive that is linear in its one float input."""
    replacements: dict[int, object] = {i: view for i, view in enumerate(inputs) if view is not None}
    return [_replace_inputs(operation, outputs[0], replacements)]


def _differentiate_max_pool(
    operation: Operation, outputs: Tangents, inputs: Tangents
) -> list[Operation]:
    assert outputs[0] is not None
    argmax_indices = Primal(operation.outputs[1], is_output=True)
    return [Operation(pooling.GATHER_AT_ARGMAX, (outputs[0],), (inputs[0], argmax_indices))]


def _differentiate_bilinear(
    operation: Operation, outputs: Tangents, inputs: Tangents
) -> list[Operation]:
    """f(da, b) + f(a, db) + dbias, for factors at the indices 0 and 1 and any bias at 2."""
    output = outputs[0]
    assert output is not None
    has_bias = operation.primitive in (matrices.MATMUL, convolution.CONVOLVE)
    bias = inputs[2] if has_bias else None
    terms: list[Operation] = []
    for index in (0, 1):
        if inputs[index] is None:
            continue
        replacements: dict[int, object] = {index: inputs[index]}
        if has_bias:
            replacements[2], bias = bias, None
        if not terms or operation.accumulates:
            terms.append(_replace_inputs(operation, output, replacements))
        elif operation.primitive is matrices.MATMUL:
            term = _replace_inputs(operation, output, replacements | {4: True})
            terms.append(dataclasses.replace(term, accumulates=True))
        else:
            addend = _allocate_like(output)
            terms.append(_replace_inputs(operation, addend, replacements))
            terms.append(create_formula_operation(arrays.add, [output], [output, addend]))
    if bias is not None:  # only the bias varies
        if operation.primitive is convolution.CONVOLVE:
            ones = (1,) * (len(output.shape) - 2)
            bias = dataclasses.replace(bias, shape=bias.shape + ones, strides=bias.strides + ones)
        addends = [output, bias] if operation.accumulates else [bias]
        terms.append(create_formula_operation(arrays.add, [output], addends))
    return terms


_RULES: dict[Primitive, Rule] = {
    matrices.MATMUL: _differentiate_bilinear,
    convolution.CONVOLVE: _differentiate_bilinear,
    convolution.CONVOLVE_TRANSPOSED: _differentiate_bilinear,
    convolution.ACCUMULATE_WEIGHT_GRADIENT: _differentiate_bilinear,
    pooling.MAX_POOL: _differentiate_max_pool,
    pooling.GATHER_AT_ARGMAX: _differentiate_linear,
    pooling.SCATTER_TO_ARGMAX: _differentiate_linear,
    pooling.SUM_POOL: _differentiate_linear,
    pooling.SUM_POOL_BACKWARD: _differentiate_linear,
    rows.TAKE_ROWS: _differentiate_linear,
    rows.ADD_ROWS: _differentiate_linear,
}


def find_rule(primitive: Primitive) -> Rule | None:
    return _differentiate_formula if isinstance(primitive, Elementwise) else _RULES.get(primitive)
