"""A layer through which a graph passes the shape of an array, without its values."""

from optim.runtime import Array

from ... import kernels
from ...core.module import Module


class ShapeOf(Module):
    """From x to an empty array of shape (*x.shape, 0). In a gModule, it passes no gradient."""

    takes = "array"
    integers = "pass"
    replayable = True

    def updateOutput(self, input: Array) -> Array:
        self.output = input[..., None][..., :0]
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.zeros(input.shape, gradOutput)
        return self.gradInput
