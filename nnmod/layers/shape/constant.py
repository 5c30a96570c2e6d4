"""A layer that returns the same output for any input."""

from optim.runtime import Array

from ... import kernels
from ...core.arrays import copy_as_floats
from ...core.module import Module
from ..axes import validate_optional_integer

__all__ = ["Constant"]


class Constant(Module):
    """y = value, an array or a number, independent of x. A number has the shape (1,).

    With `nInputDim`, the number of axes in a sample, a batch of N gives (N, *value.shape).
    """

    takes = "array"
    replayable = True
    nInputDim: int | None = None

    def __init__(self, value: float | Array, nInputDim: int | None = None) -> None:
        values = copy_as_floats(value)
        self.value = values if values.ndim else values[None]
        self.nInputDim = validate_optional_integer(self, "nInputDim", nInputDim, 0)

    def updateOutput(self, input: Array) -> Array:
        is_batch = self.nInputDim is not None and input.ndim > self.nInputDim
        batch_shape = input.shape[:1] if is_batch else ()
        output = kernels.empty(batch_shape + self.value.shape, input)
        self.output = kernels.copy(self.value, output)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.zeros_like(input)
        return self.gradInput
