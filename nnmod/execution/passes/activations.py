"""Recognizing a monotonic activation, for the two passes that rewrite one."""

from ...kernels.monotonic import MonotonicFormula
from ..graph import BufferUses, Operation, View
from ..primitives import Elementwise


def match_activation(
    operation: Operation, uses: BufferUses
) -> tuple[MonotonicFormula, View] | None:
    """The formula and the input of `y = f(x)`, if neither x nor y changes afterwards."""
    primitive = operation.primitive
    if not (isinstance(primitive, Elementwise) and isinstance(primitive.formula, MonotonicFormula)):
        return None
    x, y = operation.inputs[0], operation.outputs[0]
    if primitive.reduction is not None or not isinstance(x, View) or not y.covers_buffer():
        return None
    if x.shape == y.shape and uses.is_assigned_once(x.buffer) and uses.is_assigned_once(y.buffer):
        return primitive.formula, x
    return None


def is_gradient_of(operation: Operation, formula: MonotonicFormula, *arguments: View) -> bool:
    """Whether `operation` is the gradient of `formula`, evaluated at one of `arguments`."""
    primitive = operation.primitive
    return (
        isinstance(primitive, Elementwise)
        and primitive.formula is formula.gradient
        and primitive.reduction is None
        and any(view.is_same(operation.inputs[0]) for view in arguments)
    )
