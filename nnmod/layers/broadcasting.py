"""Gradients of broadcast operands, and elementwise arithmetic on two inputs that broadcast."""

from optim.runtime import Array, Formula, Shape

from .. import kernels
from ..core.module import Module
from ..trees import Table


def sum_to_shape(shape: Shape, terms: Formula, *operands: Array) -> Array:
    """The sum of `terms(*operands)` over the axes along which `shape` broadcasts to operands[0]."""
    padded_shape = (1,) * (operands[0].ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded_shape) if size == 1)
    return terms.sum(*operands, axis=axes)


def reduce_to_shape(gradient: Array, shape: Shape) -> Array:
    """The gradient of an operand of `shape`, from that of its broadcast form."""
    if gradient.shape == shape:
        return gradient
    return kernels.reshape(sum_to_shape(shape, kernels.add, gradient), shape)


def accumulate_broadcast_gradient(
    gradient: Array, shape: Shape, scale: float, terms: Formula, *operands: Array
) -> None:
    """Add `scale * sum_to_shape(shape, terms, *operands)` to a parameter's `gradient`."""
    total = sum_to_shape(shape, terms, *operands)
    kernels.add_scaled(gradient, kernels.reshape(total, gradient.shape), scale)


class BroadcastArithmetic(Module):
    """The base of layers that compute a * b if `multiplies`, or else a + b, from [a, b]."""

    takes = "table"
    replayable = True
    multiplies: bool

    def _align_operands(self, input: Table) -> tuple[Array, Array]:
        """Validate the input, and return its entries reshaped to one rank."""
        raise NotImplementedError

    def _compute_operand_gradient(self, operand: Array, other: Array, gradOutput: Array) -> Array:
        if operand.shape == gradOutput.shape:
            return kernels.multiply(gradOutput, other) if self.multiplies else gradOutput
        if self.multiplies:
            return sum_to_shape(operand.shape, kernels.multiply, gradOutput, other)
        return sum_to_shape(operand.shape, kernels.add, gradOutput)

    def updateOutput(self, input: Table) -> Array:
        operation = kernels.multiply if self.multiplies else kernels.add
        self.output = operation(*self._align_operands(input))
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        a, b = self._align_operands(input)
        self.gradInput = [
            kernels.reshape(self._compute_operand_gradient(a, b, gradOutput), input[0].shape),
            kernels.reshape(self._compute_operand_gradient(b, a, gradOutput), input[1].shape),
        ]
        return self.gradInput
