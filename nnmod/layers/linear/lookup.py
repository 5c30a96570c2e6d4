"""The embedding layer."""

import math
from typing import Self

import numpy as np

from optim.runtime import Array, formula, invalidate_trace
from optim.runtime.context import TRACER

from ... import kernels
from ...core.arrays import zeros_like
from ...core.checks import validate_float, validate_integer
from ...core.hooks import RowGradient
from ...core.joint import JointModule
from ...core.multipliers import get_frozen_names
from ...core.updates import accumulate_rows
from ...trees import ArrayTree
from ..rows import as_rows, checked_indices, initialize_normal, sum_by_index

__all__ = ["LookupTable"]


@formula
def _compute_absolute_power(x: Array, p: float) -> Array:
    return abs(x) ** p


@formula
def _limit_norm(x: Array, norm: Array, max_norm: float) -> Array:
    return x * np.where(norm > max_norm, max_norm / (norm + 1e-7), 1)


class LookupTable(JointModule):
    """An embedding, y[...] = weight[x[...]], from indices of any shape to (..., nOutput).

    `weight` is (nIndex, nOutput), initialized as standard normal. Indices count from 0, and are
    integers or integral floats. The row `paddingValue` is returned like any other, but gets no
    gradient. With `maxNorm`, each returned row is scaled down to at most that `normType`-norm (by
    default 2). In training the scaled rows are also stored in `weight`, unless it is frozen.

    `backward` and `backwardUpdate` take time in proportion to the number of indices, whereas
    `zeroGradParameters`, `updateParameters` and the optimizers pass over the whole table.
    """

    takes = "array"
    integers = "index"
    hasWeightMatrices = False
    replayable = True
    _has_row_gradient = True
    weight: Array
    gradWeight: Array

    def __init__(
        self,
        nIndex: int,
        nOutput: int,
        paddingValue: int | None = None,
        maxNorm: float | None = None,
        normType: float | None = None,
    ) -> None:
        nIndex = validate_integer(self, "nIndex", nIndex)
        nOutput = validate_integer(self, "nOutput", nOutput)
        self.addParameter("weight", (nIndex, nOutput))
        self.shouldScaleGradByFreq = False
        self.setPadding(paddingValue)
        self.setMaxNorm(maxNorm)
        self.setNormType(normType)
        self.reset()

    def setPadding(self, paddingValue: int | None) -> Self:
        """Set the index whose row gets no gradient, or None."""
        if paddingValue is not None:
            validate_float(self, "paddingValue", paddingValue, 0, len(self.weight) - 1)
            paddingValue = validate_integer(self, "paddingValue", paddingValue, 0)
        self.paddingValue = paddingValue
        return self

    def setMaxNorm(self, maxNorm: float | None) -> Self:
        """Set the limit on the norm of each returned row, or None."""
        self.maxNorm = None if maxNorm is None else validate_float(self, "maxNorm", maxNorm, 0)
        return self

    def setNormType(self, normType: float | None) -> Self:
        """Set the p of the p-norm that `maxNorm` limits. None means 2."""
        if normType is not None and validate_float(self, "normType", normType) <= 0:
            raise ValueError(f"LookupTable: normType must be positive, got {normType}")
        self.normType = None if normType is None else float(normType)
        return self

    def scaleGradByFreq(self) -> Self:
        """Divide each row's gradient by the number of times that it occurs in the batch."""
        self.shouldScaleGradByFreq = True
        return self

    def reset(self, stdv: float | None = None) -> Self:
        initialize_normal(self.weight, 1.0 if stdv is None else stdv)
        return self

    def _clip_row_norms(self, rows: Array, max_norm: float) -> Array:
        p = 2.0 if self.normType is None else self.normType
        if p == math.inf:
            norms = kernels.reduce_max(_compute_absolute_power(rows, 1.0), 1)
        else:
            norms = _compute_absolute_power(_compute_absolute_power.sum(rows, p, axis=1), 1 / p)
        return _limit_norm(rows, norms, max_norm)

    def _renormalize_rows(self, indices: Array, max_norm: float) -> None:
        self.weight[indices] = self._clip_row_norms(self.weight[indices], max_norm)

    def updateOutput(self, input: Array) -> Array:
        if self.maxNorm is not None:
            invalidate_trace()
        indices = checked_indices(kernels.reshape(input, (-1,)), len(self.weight))
        rows = kernels.take_rows(self.weight, indices)
        if self.maxNorm is not None:
            rows = self._clip_row_norms(rows, self.maxNorm)
            if self.train and TRACER.get() is None and "weight" not in get_frozen_names(self):
                self.weight[indices] = rows  # repeated indices have equal rows
        self._saved = indices
        self.output = rows.reshape(*input.shape, self.weight.shape[1])
        return self.output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        if scale is not None:
            indices = self._saved
            grad = as_rows(gradOutput)
            if self.shouldScaleGradByFreq:
                ones = kernels.constant(np.ones((len(grad), 1)), grad)
                counts = sum_by_index(ones, indices, len(self.weight))
                grad = kernels.divide(grad, kernels.take_rows(counts, indices))
            skipped_index = -1 if self.paddingValue is None else self.paddingValue
            accumulate_rows(self.gradWeight, RowGradient(indices, grad, scale, skipped_index))
        return zeros_like(input) if needed else None
