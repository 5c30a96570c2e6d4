"""Modules that wrap one other module or criterion."""

import math
from typing import Any

from optim.runtime import Array, Shape, UntraceableError, is_array
from optim.runtime.context import TRACER

from ... import kernels
from ...core.arrays import convert_arrays, zeros_like
from ...core.axes import get_array_roles, set_array_roles
from ...core.checks import expect_array, expect_table, validate_integer
from ...core.container import Container
from ...core.criterion import Criterion, KernelCriterion
from ...core.devices import get_device
from ...core.metadata import get_metadata
from ...core.module import Module
from ...trees import ArrayTree, Table, is_table, iter_leaves, map_arrays

__all__ = ["Bottle", "CriterionTable", "Decorator"]


class Decorator(Container):
    """y = module(x). It is the base of modules that add behaviour to one other module."""

    replayable = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)

    def _adopt_modules(self, added: list[Module], removed: list[Module]) -> None:
        if len(self) != 1:
            raise ValueError(
                f"{type(self).__name__} holds one module, got {len(self)}; use an nn.Sequential"
            )
        super()._adopt_modules(added, removed)

    def updateOutput(self, input: Any) -> Any:
        self._saved = self.run(0, input)
        self.output = self._saved.output
        return self.output

    def backpropagate(self, input: Any, gradOutput: Any, scale: float | None, needed: bool) -> Any:
        return self._saved.backward(gradOutput, scale, needed)

    def _needs_input_gradient(self) -> bool:
        return super()._needs_input_gradient() and self[0]._needs_input_gradient()

    def _format_details(self) -> str:
        return f" @ {self[0]}"


class Bottle(Decorator):
    """Merges the input's leading axes into one, runs `module`, and splits that axis again.

    The module takes `nInputDim` axes and returns `nOutputDim`, by default as many; both count the
    merged axis. So Bottle(Linear(4, 3)) maps (A, B, 4) to (A, B, 3) by way of (A * B, 4).
    """

    takes = "array"
    replayable = True

    def __init__(self, module: Module, nInputDim: int = 2, nOutputDim: int | None = None) -> None:
        super().__init__(module)
        self.nInputDim = validate_integer(self, "nInputDim", nInputDim)
        self.nOutputDim = validate_integer(
            self, "nOutputDim", nInputDim if nOutputDim is None else nOutputDim
        )

    def updateOutput(self, input: Array) -> Array:
        if input.ndim < self.nInputDim:
            return super().updateOutput(input)
        leading_shape = input.shape[: input.ndim - self.nInputDim + 1]
        output = super().updateOutput(self._merge_rows(input))
        if input.ndim > self.nInputDim:
            output = self._split_rows(output, leading_shape)
        input_roles = get_array_roles(input)
        roles = get_array_roles(output)
        is_merged_class_axis = input_roles.class_axis in range(len(leading_shape))
        if is_merged_class_axis and roles.class_axis is None and not is_table(output):
            set_array_roles(output, roles.with_class_axis(input_roles.class_axis))
        self.output = output
        return output

    def _merge_rows(self, input: Array) -> Array:
        merged_rank = input.ndim - self.nInputDim + 1
        shape = math.prod(input.shape[:merged_rank]), *input.shape[merged_rank:]
        # Always a new view: its first axis counts rows, and so cannot be the class axis.
        rows = kernels.reshape(input, shape)[...]
        roles = get_array_roles(input).reshape(input.shape, shape)
        set_array_roles(rows, roles.with_class_axis(roles.class_axis or None))
        return rows

    def _split_rows(self, rows: Array, leading_shape: Shape) -> Array:
        expect_array(rows)
        row_count = math.prod(leading_shape)
        if rows.ndim != self.nOutputDim or rows.shape[0] != row_count:
            raise ValueError(
                f"expected an output with {row_count} rows and {self.nOutputDim} axes (nOutputDim) "
                f"from the module, got {rows.shape}"
            )
        output = kernels.reshape(rows, (*leading_shape, *rows.shape[1:]))
        set_array_roles(output, get_array_roles(rows).reshape(rows.shape, output.shape))
        return output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> Array | None:
        if input.ndim > self.nInputDim:
            gradOutput = kernels.reshape(gradOutput, self._saved.output.shape)
        gradInput = super().backpropagate(input, gradOutput, scale, needed)
        return kernels.reshape(gradInput, input.shape) if needed else None


def _detach_target(input: Table) -> tuple[ArrayTree, ArrayTree]:
    """The target gets no gradient, so a curvature product treats it as a constant."""
    return input[0], map_arrays(kernels.read_values, input[1])


class CriterionTable(Module):
    """A criterion as a module: from [input, target] to the loss, a 0-d array.

    As in Torch7, `backward` returns a list that contains only the input's gradient. Inside a model,
    the target's gradient is zero.
    """

    takes = "table"
    integers = "index"

    def __init__(self, criterion: Criterion) -> None:
        if not isinstance(criterion, Criterion):
            raise TypeError(f"CriterionTable: criterion must be a Criterion, got {criterion!r}")
        self.criterion = criterion

    def updateOutput(self, input: Table) -> Array:
        expect_table(input, 2)
        first = next(iter_leaves(input))
        dtype = first.dtype if first.dtype.kind == "f" else get_metadata(self).dtype
        if TRACER.get() is None:
            self.output = convert_arrays(self.criterion.forward(*input), dtype, get_device(first))
        elif isinstance(self.criterion, KernelCriterion):  # `forward` returns no traced loss
            self.output = self.criterion._compute_result("loss", *_detach_target(input)).reshape(())
        else:
            raise UntraceableError(f"the loss of {type(self.criterion).__name__} is not an array")
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> Table:
        factor = kernels.reshape(gradOutput, ()) if is_array(gradOutput) else float(gradOutput)
        gradient = self.criterion.backward(*_detach_target(input))
        gradient = map_arrays(lambda g: kernels.multiply(g, factor), gradient)
        self.gradInput = [gradient, zeros_like(input[1])]
        return self.gradInput

    def backward(self, input: ArrayTree, gradOutput: Any = 1.0, scale: float = 1.0) -> Any:
        gradients = super().backward(input, gradOutput, scale)
        return gradients and gradients[:1]
