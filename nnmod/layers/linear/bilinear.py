"""The bilinear layer, which is linear in each of two inputs."""

from typing import Self

from optim.runtime import Array

from ... import kernels
from ...core.checks import expect_arrays, expect_shape, validate_integer
from ...core.joint import JointModule
from ...trees import Table
from ..rows import accumulate_bias_gradient, as_rows, format_linear_details

__all__ = ["Bilinear"]


class Bilinear(JointModule):
    """A learned bilinear form of two inputs [a, b]: y[k] = a @ weight[k] @ b + bias[k].

    a is (..., inputSize1), b is (..., inputSize2), and the output is (..., outputSize). `weight` is
    (outputSize, inputSize1, inputSize2).
    """

    takes = "table"
    replayable = True
    weight: Array
    gradWeight: Array
    bias: Array | None = None
    gradBias: Array | None = None

    def __init__(
        self, inputSize1: int, inputSize2: int, outputSize: int, bias: bool = True
    ) -> None:
        inputSize1 = validate_integer(self, "inputSize1", inputSize1)
        inputSize2 = validate_integer(self, "inputSize2", inputSize2)
        outputSize = validate_integer(self, "outputSize", outputSize)
        self.addParameter("weight", (outputSize, inputSize1, inputSize2))
        if bias:
            self.addParameter("bias", (outputSize,))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.weight.shape[1], self.weight, self.bias)
        return self

    def updateOutput(self, input: Table) -> Array:
        output_size, a_size, b_size = self.weight.shape
        expect_arrays(input, 2)
        expect_shape(input[0], (..., a_size))
        batch_shape = input[0].shape[:-1]
        expect_shape(input[1], (*batch_shape, b_size), hint="this is the second input")
        a, b = map(as_rows, input)
        weighted_b = kernels.matmul(b, as_rows(self.weight).T)
        weighted_b = kernels.reshape(weighted_b, (len(b), output_size, a_size))
        output = kernels.multiply.sum(weighted_b, a[:, None], axis=2)[..., 0]
        if self.bias is not None:
            kernels.add_scaled(output, self.bias)
        self._saved = weighted_b
        self.output = kernels.reshape(output, (*batch_shape, output_size))
        return self.output

    def backpropagate(
        self, input: Table, gradOutput: Array, scale: float | None, needed: bool
    ) -> list[Array] | None:
        weighted_b = self._saved
        a, b = map(as_rows, input)
        grad = as_rows(gradOutput)
        weight = as_rows(self.weight)
        grad_weighted_b = kernels.empty(weighted_b.shape, a)
        kernels.multiply(grad[..., None], a[:, None], out=grad_weighted_b)
        grad_weighted_b = grad_weighted_b.reshape(len(a), len(weight))
        if scale is not None:
            grad_weight = kernels.reshape(kernels.matmul(grad_weighted_b.T, b), self.weight.shape)
            kernels.add_scaled(self.gradWeight, grad_weight, scale)
            accumulate_bias_gradient(self.gradBias, grad, scale)
        if not needed:
            return None
        grad_a = kernels.multiply.sum(weighted_b, grad[..., None], axis=1)
        grad_b = kernels.matmul(grad_weighted_b, weight)
        return [kernels.reshape(grad_a, input[0].shape), kernels.reshape(grad_b, input[1].shape)]

    def _format_details(self) -> str:
        output_size, a_size, b_size = self.weight.shape
        return format_linear_details(f"{a_size}x{b_size}", output_size, self.bias)
