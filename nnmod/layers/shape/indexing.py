"""Layers whose input contains the indices of the elements to select or to set."""

import math

from optim.runtime import Array, namespace

from ... import kernels
from ...core.arrays import zeros_like
from ...core.checks import expect_arrays, expect_shape, validate_axis, validate_integer
from ...core.module import Module
from ...core.views import create_strided_view
from ...trees import Table
from ..axes import replace_axis
from ..rows import checked_indices, sum_by_index

__all__ = ["Index", "MaskedSelect", "OneHot"]


def _flatten_around_axis(x: Array, axis: int) -> Array:
    """`x` with three axes: those before `axis` merged, `axis`, and those after it merged."""
    shape = x.shape
    return kernels.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))


class Index(Module):
    """[x, indices] to x[:, ..., indices], with the vector `indices` on the axis `dimension`.

    An index may repeat. The gradient of the indices is zero.
    """

    takes = "table"
    integers = "index"
    replayable = True

    def __init__(self, dimension: int) -> None:
        self.dimension = validate_integer(self, "dimension", dimension, None)

    def updateOutput(self, input: Table) -> Array:
        expect_arrays(input, 2)
        x, indices = input
        expect_shape(indices, ("K",), hint="the indices are a vector")
        axis = validate_axis(self.dimension, x.ndim)
        self._saved = checked_indices(indices, x.shape[axis])
        rows = kernels.take_rows(_flatten_around_axis(x, axis), self._saved)
        self.output = kernels.reshape(rows, replace_axis(x.shape, axis, indices.size))
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> Table:
        x, indices = input
        axis = validate_axis(self.dimension, x.ndim)
        sums = sum_by_index(_flatten_around_axis(gradOutput, axis), self._saved, x.shape[axis])
        self.gradInput = [kernels.reshape(sums, x.shape), zeros_like(indices)]
        return self.gradInput


class MaskedSelect(Module):
    """[x, mask] to the vector of x's elements where `mask` is 1, in C order.

    The mask holds a 0 or a 1 for each element of x. Its gradient is zero. The output's size
    depends on the mask's values, so this layer is not replayed.
    """

    takes = "table"
    integers = "index"
    _has_pure_forward = True

    def updateOutput(self, input: Table) -> Array:
        expect_arrays(input, 2)
        x, mask = input
        if mask.size != x.size:
            raise ValueError(f"a mask of shape {mask.shape} does not fit an input of {x.shape}")
        mask = kernels.read_values(mask)
        is_selected = mask.astype(bool)
        if (is_invalid := is_selected != mask).any():
            raise ValueError(f"mask must contain only 0 and 1, got {mask[is_invalid][0].item()}")
        self._saved = namespace(x).flatnonzero(is_selected)
        self.output = kernels.take_rows(kernels.reshape(x, (x.size, 1)), self._saved)[:, 0]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> Table:
        x, mask = input
        gradient = sum_by_index(gradOutput[:, None], self._saved, x.size)
        self.gradInput = [gradient.reshape(x.shape), zeros_like(mask)]
        return self.gradInput


class OneHot(Module):
    """y[..., c] = 1 where x[...] = c, and else 0: from indices (...) to (..., outputSize)."""

    takes = "array"
    integers = "index"
    replayable = True

    def __init__(self, outputSize: int) -> None:
        self.outputSize = validate_integer(self, "outputSize", outputSize)

    def updateOutput(self, input: Array) -> Array:
        size = self.outputSize
        indices = checked_indices(kernels.reshape(input, (-1,)), size)
        # The rows of the identity matrix are sliding windows over a vector with a central 1.
        vector = namespace(input).zeros(2 * size - 1, self._dtype or "float32")
        vector[size - 1] = 1
        identity = create_strided_view(vector, size - 1, (size, size), (-1, 1))
        self.output = kernels.reshape(kernels.take_rows(identity, indices), (*input.shape, size))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.zeros(input.shape, gradOutput)
        return self.gradInput
