"""The modules of an imported graph that have no counterpart among the built-in layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optim.runtime import Array, Formula, invalidate_trace, namespace, to_host

from ... import kernels
from ...core.axes import AxisRoles, apply_axis_rule, get_array_roles, set_array_roles
from ...core.joint import JointModule
from ...core.module import Module
from ...layers.activation.softmax import LogSoftMax
from ...trees import ArrayTree, Table, iter_leaves
from .operators import Operator
from .operators.elementwise import Elementwise, truncate_fraction
from .program import INPUT, Step, evaluate_steps

_truncate_fraction = Formula(truncate_fraction)


@Formula
def _split_exponentials(x: Array, maximum: Array) -> tuple[Array, Array]:
    """Two terms whose sum is exp(x - maximum). The second is 1 at a maximum, and else 0."""
    is_maximum = x == maximum
    return np.where(is_maximum, x - maximum, np.exp(x - maximum)), np.where(is_maximum, 1.0, 0.0)


@Formula
def _compute_log_probability(x: Array, maximum: Array, remainder: Array, count: Array) -> Array:
    return x - maximum - np.log1p(remainder + (count - 1))


class OnnxInput(Module):
    """An input of the graph: y = x, where x must have `rank` axes unless that is None."""

    takes = "array"
    integers = "index"
    replayable = True

    def __init__(self, rank: int | None) -> None:
        self.rank = rank

    def updateOutput(self, input: Array) -> Array:
        if self.rank not in (None, input.ndim):
            raise ValueError(
                f"expected an array with {self.rank} axes, as the ONNX file declares, "
                f"got one of shape {input.shape}"
            )
        self.output = input
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = gradOutput
        return self.gradInput


class OnnxParameter(JointModule):
    """A trainable tensor that is no layer's weight, such as a class token: y = weight."""

    takes = "array"
    integers = "pass"
    replayable = True

    def __init__(self, weight: Array, gradWeight: Array) -> None:
        self.weight = weight
        self.gradWeight = gradWeight

    def updateOutput(self, input: Array) -> Array:
        self.output = kernels.copy(self.weight)
        return self.output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> Array:
        if scale is not None:
            kernels.add_scaled(self.gradWeight, gradOutput, scale)
        return kernels.zeros(input.shape, gradOutput)

    def _format_details(self) -> str:
        return f"({'x'.join(map(str, self.weight.shape))})"


class OnnxLogSoftMax(LogSoftMax):
    """LogSoftMax that keeps its relative accuracy for a probability near 1, as ONNX requires."""

    replayable = True

    def updateOutput(self, input: Array) -> Array:
        axis = self._get_validated_axis(input)
        maximum = kernels.reduce_max(input, axis)
        remainder, maximum_count = _split_exponentials.sum(input, maximum, axis=axis)
        self._saved = axis, maximum, kernels.add(remainder, maximum_count)
        self.output = _compute_log_probability(input, maximum, remainder, maximum_count)
        return self.output


class OnnxOperator(JointModule):
    """Applies the ONNX operator that is the last step of `program` to a table of arrays.

    The earlier steps select the table's entries, or compute further operands on the host from
    shapes and `constants`. They run during tracing, and are no part of the replayed graph.
    """

    takes = "table"
    integers = "index"
    replayable = True

    def __init__(self, program: Sequence[Step], constants: Sequence[Array]) -> None:
        self.program = tuple(map(tuple, program))
        self.constants = tuple(constants)

    def _get_steps(self) -> list[Step]:
        return list(map(Step._make, self.program))

    def _convert_to_float(self, x: Array) -> Array:
        if x.dtype.kind == "f":
            return x
        return kernels.copy(x, kernels.empty(x.shape, x, dtype=self._dtype or "float32"))

    def _upload_value(self, value: Array, like: Array, keeps_integers: bool) -> Array:
        """A host value on the device of `like`. Broadcast axes are not expanded."""
        is_integer = keeps_integers and value.dtype.kind != "f"
        compact = value[tuple(slice(None if stride else 1) for stride in value.strides)]
        array = np.array(
            compact, value.dtype if is_integer else self._dtype or "float32", order="C"
        )
        return np.broadcast_to(namespace(like).asarray(array), value.shape)

    def _collect_operands(self, operator: Operator, input: Table) -> list[Array]:
        *steps, last = self._get_steps()
        values = evaluate_steps(steps, list(input), self.constants)
        operands: list[Array] = []
        operand: Any  # also a number, or None
        for position, index in enumerate(last.inputs):
            keeps_integers = position in operator.integer_inputs
            if index is None:
                operand = None
            elif position in operator.host_inputs:
                if steps[index].kind == INPUT:
                    invalidate_trace()
                operand = to_host(values[index])
            elif steps[index].kind == INPUT:
                operand = values[index] if keeps_integers else self._convert_to_float(values[index])
            elif operator.accepts_numbers and not values[index].ndim:
                operand = float(values[index])
            else:
                operand = self._upload_value(values[index], input[0], keeps_integers)
            operands.append(operand)
        return operands

    def updateOutput(self, input: Table) -> Array:
        step = self._get_steps()[-1]
        operator = step.create_operator()
        operands = self._collect_operands(operator, input)
        output = operator.compute(*operands)
        if set(range(len(operands))) <= set(operator.host_inputs):
            output = self._upload_value(output, input[0], np.dtype(step.dtype).kind != "f")
        if np.dtype(step.dtype).kind != "f" and output.dtype != step.dtype:
            if step.kind == "Identity":
                output = kernels.copy(output, kernels.empty(output.shape, output, dtype=step.dtype))
            elif operator.needs_truncation and output.dtype.kind == "f":
                output = _truncate_fraction(output)
        self._saved = output, operands
        self.output = output
        return output

    def backpropagate(
        self, input: Table, gradOutput: Array, scale: float | None, needed: bool
    ) -> list[Array] | None:
        if not needed:
            return None
        *steps, last = self._get_steps()
        output, operands = self._saved
        gradients = {}
        if np.dtype(last.dtype).kind == "f":
            results = last.create_operator().backpropagate(gradOutput, output, *operands)
            for index, gradient in zip(last.inputs, results, strict=False):
                if index is not None and steps[index].kind == INPUT and gradient is not None:
                    gradients[steps[index].get_attribute("index")] = gradient
        dtype = self._dtype or "float32"
        return [
            gradients[index]
            if index in gradients
            else kernels.fill(kernels.empty(x.shape, x, dtype=dtype), 0.0)
            for index, x in enumerate(input)
        ]

    def _format_details(self) -> str:
        return f"({self._get_steps()[-1].kind})"


@apply_axis_rule.register(OnnxOperator)
def _track_operator(module: OnnxOperator, input: Table, output: Array) -> None:
    """The file states all axes, so it suffices to know whether the samples are still on axis 0."""
    sources = [(x, get_array_roles(x)) for x in iter_leaves(input)]
    batch_size = next((roles.batch_size for _, roles in sources if roles.batch_size), None)
    result = AxisRoles(batch_size)
    is_elementwise = isinstance(module._get_steps()[-1].create_operator(), Elementwise)
    for x, roles in sources:
        if is_elementwise and x.shape == output.shape and roles.batch_axis is not None:
            result = roles
            break
        if roles.batch_axis == 0 and output.ndim > 1 and len(output) == batch_size:
            result = AxisRoles(batch_size, 0)
    set_array_roles(output, result)


@apply_axis_rule.register(OnnxParameter)
def _track_parameter(module: Module, input: ArrayTree, output: Array) -> None:
    set_array_roles(output, AxisRoles())
