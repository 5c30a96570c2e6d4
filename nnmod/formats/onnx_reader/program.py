"""The host computation in front of an operator: constants, and arithmetic on shapes.

A program is a tuple of steps in topological order. It consists of tuples, strings and numbers, so
that `nn.save` stores it as it is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optim.runtime import Array, to_host
from optim.runtime.context import TRACER, run_with

from .operators import OPERATORS, Operator

# The kinds of step that are not operators. Each has the attribute "index", except LITERAL.
INPUT = "input"  # an entry of the module's input
INPUT_SHAPE = "input_shape"  # the shape that such an entry, the output of a ShapeOf, stands for
ARRAY = "array"  # an entry of the module's `constants`
LITERAL = "literal"  # a small constant, with the attributes "shape" and "values"


class Step(NamedTuple):
    kind: str
    """The name of an operator, or one of the constants above."""
    dtype: str
    """The element type that the file gives the result."""
    attributes: tuple[tuple[str, Any], ...] = ()
    inputs: tuple[int | None, ...] = ()
    """Indices of earlier steps. None is an omitted input."""

    def get_attribute(self, name: str) -> Any:
        return dict(self.attributes)[name]

    def create_operator(self) -> Operator:
        return OPERATORS[self.kind](**dict(self.attributes))


def evaluate_operator(operator: Operator, inputs: Sequence[Array | None], dtype: str) -> Array:
    """Run `operator` now, in NumPy, even during tracing."""
    with np.errstate(all="ignore"):
        result = run_with(TRACER, None, operator.evaluate, *inputs)
        return np.asarray(result).astype(dtype, copy=False)


def evaluate_steps(
    steps: Sequence[Step], inputs: Sequence[Array], constants: Sequence[Array]
) -> list[Array]:
    """The result of each step. Only those of the kind INPUT may be traced or on a GPU."""
    values: list[Array] = []
    for step in steps:
        if step.kind == INPUT:
            value = inputs[step.get_attribute("index")]
        elif step.kind == INPUT_SHAPE:
            value = np.array(inputs[step.get_attribute("index")].shape[:-1], np.int64)
        elif step.kind == ARRAY:
            value = to_host(constants[step.get_attribute("index")])
        elif step.kind == LITERAL:
            value = np.array(step.get_attribute("values"), step.dtype)
            value = value.reshape(step.get_attribute("shape"))
        else:
            operands = [None if index is None else values[index] for index in step.inputs]
            value = evaluate_operator(step.create_operator(), operands, step.dtype)
        values.append(value)
    return values
