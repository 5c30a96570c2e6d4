"""The fully connected layer."""

from typing import Self

from optim.runtime import Array

from ... import kernels
from ...core.checks import expect_shape, validate_integer
from ...core.module import Module
from ..rows import accumulate_bias_gradient, as_rows, format_linear_details

__all__ = ["Linear"]


class Linear(Module):
    """A fully connected layer, y = x @ weight.T + bias, from (..., inputSize) to (..., outputSize).

    `weight` is (outputSize, inputSize) and `bias` is (outputSize,).
    """

    takes = "array"
    replayable = True
    weight: Array
    gradWeight: Array
    bias: Array | None = None
    gradBias: Array | None = None

    def __init__(self, inputSize: int, outputSize: int, bias: bool = True) -> None:
        outputSize = validate_integer(self, "outputSize", outputSize)
        inputSize = validate_integer(self, "inputSize", inputSize)
        self.addParameter("weight", (outputSize, inputSize))
        if bias:
            self.addParameter("bias", (outputSize,))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.weight.shape[1], self.weight, self.bias)
        return self

    def noBias(self) -> Self:
        """Remove the bias."""
        self.bias = None
        self.gradBias = None
        return self

    def updateOutput(self, input: Array) -> Array:
        output_size, input_size = self.weight.shape
        if input.shape[-1:] != (input_size,):
            hint = "flatten first, with nn.View or nn.Reshape" if input.ndim > 2 else ""
            expect_shape(input, ("N", input_size), (input_size,), hint=hint)
        output = kernels.matmul(as_rows(input), self.weight.T, bias=self.bias)
        self.output = kernels.reshape(output, (*input.shape[:-1], output_size))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        out = kernels.empty_like(input) if input.ndim == 2 else None  # in the input's memory order
        gradInput = kernels.matmul(as_rows(gradOutput), self.weight, out)
        self.gradInput = kernels.reshape(gradInput, input.shape)
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        grad = as_rows(gradOutput)
        kernels.matmul(grad.T, as_rows(input), self.gradWeight, scale=scale, accumulate=True)
        accumulate_bias_gradient(self.gradBias, grad, scale)

    def _format_details(self) -> str:
        output_size, input_size = self.weight.shape
        return format_linear_details(input_size, output_size, self.bias)
