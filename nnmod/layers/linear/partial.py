"""The fully connected layer that computes a subset of its outputs."""

from typing import Self

from numpy.typing import ArrayLike

from optim.runtime import Array, namespace
from optim.validation import prefix_errors

from ... import kernels
from ...core.arrays import as_array
from ...core.checks import expect_shape, validate_integer
from ...core.devices import get_device, to_device
from ..rows import RowWise, checked_indices, format_linear_details, initialize_normal

__all__ = ["PartialLinear"]


class PartialLinear(RowWise):
    """A fully connected layer that computes only selected outputs, as for a sampled softmax.

        y = x @ weight[partition].T + bias[:, partition]

    From (..., inputsize) to (..., len(partition)). Until `setPartition` it computes all outputs.
    `weight` is (outputsize, inputsize), initialized as standard normal; `bias` is (1, outputsize),
    initialized to zero.
    """

    replayable = False
    weight: Array
    gradWeight: Array
    bias: Array | None = None
    gradBias: Array | None = None
    partition: Array | None = None

    def __init__(self, inputsize: int, outputsize: int, bias: bool = True) -> None:
        self.inputsize = validate_integer(self, "inputsize", inputsize)
        self.outputsize = validate_integer(self, "outputsize", outputsize)
        self.addParameter("weight", (self.outputsize, self.inputsize))
        if bias:
            self.addParameter("bias", (1, self.outputsize))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        initialize_normal(self.weight, 1.0 if stdv is None else stdv)
        if self.bias is not None:
            self.bias.fill(0)
        return self

    def setPartition(self, indices: ArrayLike) -> Self:
        """Compute only the outputs `indices`, in that order."""
        with prefix_errors("PartialLinear: "):
            partition = as_array(indices)
            expect_shape(partition, ("K",))
            if not partition.size:
                raise ValueError("a partition needs at least one index, got none")
            partition = checked_indices(partition, self.outputsize).copy()
        self.partition = to_device(partition, get_device(self.weight))
        return self

    def resetPartition(self) -> Self:
        """Compute all outputs again."""
        self.partition = None
        return self

    def _get_input_size(self) -> int:
        return self.inputsize

    def _forward_rows(self, rows: Array) -> Array:
        weight, bias = self.weight, None if self.bias is None else self.bias[0]
        if self.partition is not None:
            weight = kernels.take_rows(weight, self.partition)
            bias = None if bias is None else kernels.take_rows(bias[:, None], self.partition)[:, 0]
        self._saved = self.partition, weight
        return kernels.matmul(rows, weight.T, bias=bias)

    def _backward_rows(
        self, rows: Array, grad: Array, scale: float | None, needs_input_gradient: bool
    ) -> Array | None:
        partition, weight = self._saved
        if scale is not None:
            indices = namespace(rows).arange(len(weight)) if partition is None else partition
            kernels.add_rows(self.gradWeight, indices, kernels.matmul(grad.T, rows), scale)
            if self.gradBias is not None:
                kernels.add_rows(self.gradBias.T, indices, kernels.reduce_sum(grad, 0).T, scale)
        return kernels.matmul(grad, weight) if needs_input_gradient else None

    def _format_details(self) -> str:
        return format_linear_details(self.inputsize, self.outputsize, self.bias)
