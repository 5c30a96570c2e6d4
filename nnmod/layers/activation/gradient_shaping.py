"""Layers that return their input unchanged, and modify only the gradient."""

import math
from typing import Self

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.arrays import zeros_like
from ...core.axes import get_array_roles, is_batched
from ...core.checks import expect_shape, validate_float
from ...trees import ArrayTree
from ..shape.reshaping import Identity

__all__ = ["GradientReversal", "L1Penalty", "TotalVariation", "ZeroGrad"]

_weighted_magnitude = formula(lambda x, weight: weight * abs(x))
_penalty_gradient = formula(
    lambda x, grad, weight, adds_grad: weight * np.sign(x) + (grad if adds_grad else 0)
)


class ZeroGrad(Identity):
    """y = x, for an array or a table, and gradInput = 0."""

    replayable = True

    def updateGradInput(self, input: ArrayTree, gradOutput: ArrayTree) -> ArrayTree:
        self.gradInput = zeros_like(gradOutput)
        return self.gradInput


class GradientReversal(Identity):
    """y = x, and gradInput = -lam gradOutput (Ganin and Lempitsky, 2015)."""

    takes = "array"
    replayable = True

    def __init__(self, lam: float = 1.0) -> None:
        self.setLambda(lam)

    def setLambda(self, lam: float) -> Self:
        """Set the factor. As in Torch7, it is stored in the attribute `lambda`."""
        setattr(self, "lambda", validate_float(self, "lam", lam))
        return self

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.multiply(gradOutput, -getattr(self, "lambda"))
        return self.gradInput


class L1Penalty(Identity):
    """y = x, and gradInput = gradOutput + l1weight sign(x): the gradient of l1weight sum(|x|).

    `sizeAverage` divides the penalty by the number of elements; within `closure` that is the
    number in one sample, as in the per-sample loop. Without `provideOutput`, gradOutput is not
    added. No criterion's loss includes the penalty: read it from `loss`.
    """

    takes = "array"
    replayable = True

    def __init__(
        self, l1weight: float, sizeAverage: bool = False, provideOutput: bool = True
    ) -> None:
        self.l1weight = validate_float(self, "l1weight", l1weight)
        self.sizeAverage = bool(sizeAverage)
        self.provideOutput = bool(provideOutput)

    @property
    def loss(self) -> float:
        """The penalty of the latest `forward`, or 0 before the first."""
        return 0.0 if self._saved is None else self._saved[1].item()

    def updateOutput(self, input: Array) -> Array:
        element_count = _count_sample_elements(input) if self.sizeAverage else 1
        weight = self.l1weight / max(element_count, 1)
        self._saved = weight, _weighted_magnitude.sum(input, weight)
        self.output = input
        return input

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = _penalty_gradient(input, gradOutput, self._saved[0], self.provideOutput)
        return self.gradInput


class TotalVariation(Identity):
    """y = x, and gradInput adds the gradient of a smoothness penalty on (C, H, W) or a batch.

        penalty = strength / 2 * sum((x[i, j] - x[i, j + 1])^2 + (x[i, j] - x[i + 1, j])^2)

    The sum runs over the channels, i < H - 1 and j < W - 1. No criterion's loss includes it.
    """

    takes = "array"
    replayable = True

    def __init__(self, strength: float) -> None:
        self.strength = validate_float(self, "strength", strength)

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        expect_shape(input, ("N", "C", "H", "W"), ("C", "H", "W"))
        gradInput = kernels.copy(gradOutput)
        center = np.s_[..., :-1, :-1]
        for neighbour in (np.s_[..., :-1, 1:], np.s_[..., 1:, :-1]) if input[center].size else ():
            difference = kernels.subtract(input[center], input[neighbour])
            kernels.add_scaled(gradInput[center], difference, self.strength)
            kernels.add_scaled(gradInput[neighbour], difference, -self.strength)
        self.gradInput = gradInput
        return gradInput


def _count_sample_elements(input: Array) -> int:
    """The number of elements of an array that belong to one sample, if the pass is batched."""
    if batch_size := get_array_roles(input).batch_size:
        return input.size // batch_size
    return math.prod(input.shape[1:] if is_batched() else input.shape)
