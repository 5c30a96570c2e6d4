"""Learned elementwise factors and offsets."""

import math
from collections.abc import Sequence
from typing import Self

from optim.runtime import Array, Shape

from ... import kernels
from ...core.module import Module
from ..broadcasting import accumulate_broadcast_gradient
from ..shape.reshaping import validate_sizes

__all__ = ["Add", "CAdd", "CMul", "Mul"]

type _Sizes = int | Sequence[int]


def broadcast_parameter(parameter: Array, input: Array) -> Array:
    """`parameter` in a shape that broadcasts to that of `input`."""
    trailing_sizes = zip(parameter.shape[::-1], input.shape[::-1], strict=False)
    if parameter.ndim <= input.ndim and all(own in (1, size) for own, size in trailing_sizes):
        return parameter
    for shape in (input.shape, input.shape[1:]):
        if math.prod(shape) == parameter.size:
            return kernels.reshape(parameter, shape)
    raise ValueError(
        f"expected an input that {parameter.shape} broadcasts to, or samples of "
        f"{parameter.size} elements, got {input.shape}"
    )


class CMul(Module):
    """Multiplies elementwise by a learned `weight` of shape `size`: y = weight * x.

    The weight broadcasts as in NumPy, so CMul(C, 1, 1) scales the channels of (N, C, H, W).
    Otherwise it is reshaped to a sample, or to each sample of a batch, with as many elements.
    """

    takes = "array"
    hasWeightMatrices = False
    replayable = True
    weight: Array
    gradWeight: Array

    def __init__(self, *sizes: _Sizes, size: _Sizes | None = None) -> None:
        self.size = validate_sizes(self, sizes if size is None else (*sizes, size))
        self.addParameter("weight", self.size)
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.weight.size, self.weight)
        return self

    def updateOutput(self, input: Array) -> Array:
        self.output = kernels.multiply(input, broadcast_parameter(self.weight, input))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.multiply(gradOutput, broadcast_parameter(self.weight, input))
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        shape = broadcast_parameter(self.weight, input).shape
        accumulate_broadcast_gradient(
            self.gradWeight, shape, scale, kernels.multiply, input, gradOutput
        )


class Mul(CMul):
    """Multiplies an input of any shape by one learned scalar: y = weight * x."""

    def __init__(self) -> None:
        super().__init__(1)


class CAdd(Module):
    """Adds a learned `bias` of shape `size`: y = x + bias.

    The bias broadcasts, or is reshaped, as the weight of CMul is.
    """

    takes = "array"
    replayable = True
    bias: Array
    gradBias: Array

    def __init__(self, *sizes: _Sizes, size: _Sizes | None = None) -> None:
        self.size = validate_sizes(self, sizes if size is None else (*sizes, size))
        self.addParameter("bias", self.size)
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.bias.size, self.bias)
        return self

    def updateOutput(self, input: Array) -> Array:
        self.output = kernels.add(input, broadcast_parameter(self.bias, input))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = gradOutput
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        shape = broadcast_parameter(self.bias, input).shape
        accumulate_broadcast_gradient(self.gradBias, shape, scale, kernels.add, gradOutput)


class Add(CAdd):
    """Adds a learned `bias` to a sample of `inputSize` (a size or a shape) or a batch of such.

    y = x + bias. With `scalar`, one value is added to all elements of any input.
    """

    def __init__(self, inputSize: int | Shape, scalar: bool = False) -> None:
        self.scalar = scalar
        super().__init__(1 if scalar else inputSize)

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, len(self.bias), self.bias)
        return self
