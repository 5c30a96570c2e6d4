"""Layers that compare their input with learned templates."""

from typing import Self

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import validate_integer
from ..rows import RowWise, normalize_rows, normalize_rows_backward

__all__ = ["Cosine", "Euclidean", "WeightedEuclidean"]

_COSINE_EPS = 1e-12


class Cosine(RowWise):
    """The cosine similarity to each row of `weight`, from (..., inputSize) to (..., outputSize).

        y[j] = weight[j] . x / (|weight[j]| |x|)

    `weight` is (outputSize, inputSize). 1e-12 is added to each norm, so a zero vector gives zeros.
    """

    weight: Array
    gradWeight: Array

    def __init__(self, inputSize: int, outputSize: int) -> None:
        outputSize = validate_integer(self, "outputSize", outputSize)
        inputSize = validate_integer(self, "inputSize", inputSize)
        self.addParameter("weight", (outputSize, inputSize))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, len(self.weight), self.weight)  # Torch7 uses outputSize
        return self

    def _get_input_size(self) -> int:
        return self.weight.shape[1]

    def _forward_rows(self, rows: Array) -> Array:
        unit_rows, inverse_row_norm = normalize_rows(rows, norm_eps=_COSINE_EPS)
        unit_weight, inverse_weight_norm = normalize_rows(self.weight, norm_eps=_COSINE_EPS)
        self._saved = unit_rows, inverse_row_norm, unit_weight, inverse_weight_norm
        return kernels.matmul(unit_rows, unit_weight.T)

    def _backward_rows(
        self, rows: Array, grad: Array, scale: float | None, needs_input_gradient: bool
    ) -> Array | None:
        unit_rows, inverse_row_norm, unit_weight, inverse_weight_norm = self._saved
        if scale is not None:
            grad_unit = kernels.matmul(grad.T, unit_rows)
            grad_weight, _ = normalize_rows_backward(grad_unit, unit_weight, inverse_weight_norm)
            kernels.add_scaled(self.gradWeight, grad_weight, scale)
        if not needs_input_gradient:
            return None
        grad_unit = kernels.matmul(grad, unit_weight)
        return normalize_rows_backward(grad_unit, unit_rows, inverse_row_norm)[0]


@formula
def square_difference(x: Array, center: Array, factor: Array) -> Array:
    return (factor * (x - center)) ** 2


@formula
def _compute_root(square_sum: Array) -> Array:
    return np.sqrt(square_sum)


@formula
def _divide_by_distance(grad: Array, distance: Array) -> Array:
    return np.where(distance == 0, 0, grad / distance)


@formula
def _compute_difference_gradient(x: Array, center: Array, factor: Array, ratio: Array) -> Array:
    return factor * factor * (x - center) * ratio


@formula
def _compute_factor_gradient(x: Array, center: Array, factor: Array, ratio: Array) -> Array:
    return factor * (x - center) ** 2 * ratio


class Euclidean(RowWise):
    """The distance to each column of `weight`, from (..., inputSize) to (..., outputSize).

        y[j] = |x - weight[:, j]|

    `weight` is (inputSize, outputSize). A distance of zero has a gradient of zero.
    """

    parameterNames: tuple[str, ...] = ("weight",)
    weight: Array
    gradWeight: Array
    diagCov: Array | float = 1.0
    gradDiagCov: Array | None = None

    def __init__(self, inputSize: int, outputSize: int) -> None:
        inputSize = validate_integer(self, "inputSize", inputSize)
        outputSize = validate_integer(self, "outputSize", outputSize)
        for name in self.parameterNames:
            self.addParameter(name, (inputSize, outputSize))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, len(self.weight), self.weight)
        return self

    def _get_input_size(self) -> int:
        return len(self.weight)

    def _forward_rows(self, rows: Array) -> Array:
        # Expanding the square into a matrix product would lose small distances to cancellation.
        square_sum = square_difference.sum(rows[..., None], self.weight, self.diagCov, axis=1)
        self._saved = _compute_root(square_sum[:, 0])
        return self._saved

    def _backward_rows(
        self, rows: Array, grad: Array, scale: float | None, needs_input_gradient: bool
    ) -> Array | None:
        ratio = _divide_by_distance(grad, self._saved)
        operands = rows[..., None], self.weight, self.diagCov, ratio[:, None]
        if scale is not None:
            grad_difference = _compute_difference_gradient.sum(*operands, axis=0)[0]
            kernels.add_scaled(self.gradWeight, grad_difference, -scale)
            if self.gradDiagCov is not None:
                grad_factor = _compute_factor_gradient.sum(*operands, axis=0)[0]
                kernels.add_scaled(self.gradDiagCov, grad_factor, scale)
        if not needs_input_gradient:
            return None
        return _compute_difference_gradient.sum(*operands, axis=2)[..., 0]


class WeightedEuclidean(Euclidean):
    """The distance to each column of `weight`, with a learned scale for each coordinate.

        y[j] = |diagCov[:, j] * (x - weight[:, j])|

    From (..., inputSize) to (..., outputSize). Both parameters are (inputSize, outputSize), and
    `diagCov` is initialized to ones.
    """

    parameterNames = ("weight", "diagCov")
    diagCov: Array

    def reset(self, stdv: float | None = None) -> Self:
        self.diagCov.fill(1)
        return super().reset(stdv)
