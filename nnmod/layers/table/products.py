"""Products and distances of a pair of arrays."""

import math

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import expect_arrays, expect_shape, validate_float
from ...core.module import Module
from ..axes import insert_unit_axis, select_along_axis
from ..broadcasting import reduce_to_shape
from .arithmetic import expect_equal_shapes

__all__ = ["MM", "MV", "CosineDistance", "DotProduct", "PairwiseDistance"]


class VectorPair(Module):
    """The base of layers that map two vectors, or each row of two matrices, to a scalar."""

    takes = "table"
    replayable = True

    def _reduce_pair(self, a: Array, b: Array) -> Array:
        """The scalars, with the last axis kept at size 1."""
        raise NotImplementedError

    def _compute_gradients(self, a: Array, b: Array, grad: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def updateOutput(self, input: list[Array]) -> Array:
        expect_equal_shapes(input, 2)
        expect_shape(input[0], ("D",), ("N", "D"))
        self.output = kernels.reshape(self._reduce_pair(*input), (-1,))
        return self.output

    def updateGradInput(self, input: list[Array], gradOutput: Array) -> list[Array]:
        a, b = input
        grad = gradOutput[:, None] if a.ndim > 1 else gradOutput
        self.gradInput = list(self._compute_gradients(a, b, grad))
        return self.gradInput


@formula
def _compute_dot_gradients(a: Array, b: Array, grad: Array) -> tuple[Array, Array]:
    return grad * b, grad * a


class DotProduct(VectorPair):
    """y = sum(a * b), from two arrays (D,) to (1,), or from two (N, D) to (N,)."""

    def _reduce_pair(self, a: Array, b: Array) -> Array:
        return kernels.multiply.sum(a, b, axis=a.ndim - 1)

    def _compute_gradients(self, a: Array, b: Array, grad: Array) -> tuple[Array, Array]:
        return _compute_dot_gradients(a, b, grad)


@formula
def _normalize_dot_product(ab: Array, aa: Array, bb: Array) -> tuple[Array, Array, Array]:
    inverse_norm_a = 1 / np.sqrt(aa + 1e-12)
    inverse_norm_b = 1 / np.sqrt(bb + 1e-12)
    return ab * inverse_norm_a * inverse_norm_b, inverse_norm_a, inverse_norm_b


def compute_cosine_terms(a: Array, b: Array, axis: int) -> tuple[Array, Array, Array]:
    """The cosine between the vectors along `axis`, and the inverse norm of each."""
    pairs = (a, b), (a, a), (b, b)
    return _normalize_dot_product(*(kernels.multiply.sum(*pair, axis=axis) for pair in pairs))


@formula
def compute_cosine_gradients(
    a: Array, b: Array, grad: Array, cosine: Array, inverse_norm_a: Array, inverse_norm_b: Array
) -> tuple[Array, Array]:
    unit_a = a * inverse_norm_a
    unit_b = b * inverse_norm_b
    return (
        grad * inverse_norm_a * (unit_b - cosine * unit_a),
        grad * inverse_norm_b * (unit_a - cosine * unit_b),
    )


class CosineDistance(VectorPair):
    """y = sum(a * b) / (|a| |b|), from two arrays (D,) to (1,), or from two (N, D) to (N,).

    Despite the name, it is a similarity: 1 for parallel vectors. 1e-12 is added to each squared
    norm.
    """

    def _reduce_pair(self, a: Array, b: Array) -> Array:
        self._saved = compute_cosine_terms(a, b, a.ndim - 1)
        return self._saved[0]

    def _compute_gradients(self, a: Array, b: Array, grad: Array) -> tuple[Array, Array]:
        return compute_cosine_gradients(a, b, grad, *self._saved)


@formula
def _raise_difference(a: Array, b: Array, p: float, variant: str) -> Array:
    if variant == "l1":
        return abs(a - b)
    return (a - b) ** 2 if variant == "l2" else abs(a - b) ** p


@formula
def _take_root(total: Array, p: float, variant: str) -> Array:
    if variant == "l1":
        return total
    return np.sqrt(total) if variant == "l2" else total ** (1 / p)


@formula
def _compute_distance_gradients(
    a: Array, b: Array, grad: Array, distance: Array, p: float, variant: str
) -> tuple[Array, Array]:
    slope = (a - b) / distance if variant == "l2" else np.sign(a - b)
    if variant == "general":
        slope = slope * (abs(a - b) / distance) ** (p - 1)
    gradient = grad * np.where((a == b) | (distance == 0), 0, slope)
    return gradient, -gradient


class PairwiseDistance(VectorPair):
    """y = sum(|a - b|^p)^(1/p), from two arrays (D,) to (1,), or from two (N, D) to (N,).

    `p` is stored as `norm`. The gradient is 0 where a and b are equal.
    """

    def __init__(self, p: float = 2) -> None:
        self.norm = validate_float(self, "p", p)
        if not 0 < self.norm < np.inf:
            raise ValueError(f"PairwiseDistance: p must be positive and finite, got {p}")

    def _get_formula_options(self) -> tuple[float, str]:
        """The exponent, and the variant of the formulas that is specialized for it."""
        return self.norm, {1.0: "l1", 2.0: "l2"}.get(self.norm, "general")

    def _reduce_pair(self, a: Array, b: Array) -> Array:
        options = self._get_formula_options()
        self._saved = _take_root(_raise_difference.sum(a, b, *options, axis=a.ndim - 1), *options)
        return self._saved

    def _compute_gradients(self, a: Array, b: Array, grad: Array) -> tuple[Array, Array]:
        return _compute_distance_gradients(a, b, grad, self._saved, *self._get_formula_options())


def _transpose_matrices(matrices: Array, enabled: bool = True) -> Array:
    return matrices.swapaxes(-1, -2) if enabled else matrices


def _multiply_stacks(a: Array, b: Array) -> Array:
    """`a @ b` for stacks of matrices whose leading axes broadcast."""
    if a.shape[:-2] == b.shape[:-2] and a.ndim <= 3:
        return kernels.matmul(a, b)
    try:
        leading_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"cannot multiply shapes {a.shape} and {b.shape}: their leading axes do not broadcast"
        ) from None

    def flatten_stack(stack: Array) -> Array:
        expanded = np.broadcast_to(stack, (*leading_shape, *stack.shape[-2:]))
        return kernels.reshape(expanded, (math.prod(leading_shape), *stack.shape[-2:]))

    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    product = kernels.matmul(flatten_stack(a), flatten_stack(b))
    return kernels.reshape(product, (*leading_shape, *product.shape[1:]))


class MM(Module):
    """y = a @ b, from [(..., M, K), (..., K, P)] to (..., M, P). The leading axes broadcast.

    `transA` and `transB` transpose the matrices of a and of b first.
    """

    takes = "table"
    replayable = True

    def __init__(self, transA: bool = False, transB: bool = False) -> None:
        self.transA = bool(transA)
        self.transB = bool(transB)

    def _orient_factors(self, a: Array, b: Array) -> tuple[Array, Array]:
        return _transpose_matrices(a, self.transA), _transpose_matrices(b, self.transB)

    def updateOutput(self, input: list[Array]) -> Array:
        expect_arrays(input, 2)
        a, b = input
        expect_shape(a, (..., "M", "K"))
        expect_shape(b, (..., "K", "P"))
        self.output = _multiply_stacks(*self._orient_factors(a, b))
        return self.output

    def updateGradInput(self, input: list[Array], gradOutput: Array) -> list[Array]:
        # Each gradient is computed in its factor's orientation, which avoids a transposing copy.
        a, b = self._orient_factors(*input)
        if self.transA:
            grad_a = _multiply_stacks(b, _transpose_matrices(gradOutput))
        else:
            grad_a = _multiply_stacks(gradOutput, _transpose_matrices(b))
        if self.transB:
            grad_b = _multiply_stacks(_transpose_matrices(gradOutput), a)
        else:
            grad_b = _multiply_stacks(_transpose_matrices(a), gradOutput)
        self.gradInput = [
            reduce_to_shape(grad_a, input[0].shape),
            reduce_to_shape(grad_b, input[1].shape),
        ]
        return self.gradInput


class MV(Module):
    """y = m @ v, from [(M, K), (K,)] to (M,), or from [(N, M, K), (N, K)] to (N, M).

    `trans` transposes the matrices first.
    """

    takes = "table"
    replayable = True

    def __init__(self, trans: bool = False) -> None:
        self.trans = bool(trans)

    def _get_matrix_axes(self, matrix: Array) -> tuple[int, int]:
        """The axis that is contracted with the vector, and the axis that the output has."""
        last = matrix.ndim - 1
        return (last - 1, last) if self.trans else (last, last - 1)

    def updateOutput(self, input: list[Array]) -> Array:
        expect_arrays(input, 2)
        matrix, vector = input
        expect_shape(matrix, ("M", "K"), ("N", "M", "K"))
        inner_axis, outer_axis = self._get_matrix_axes(matrix)
        expected = (*matrix.shape[:-2], matrix.shape[inner_axis])
        expect_shape(vector, expected, hint=f"the matrix has shape {matrix.shape}")
        sums = kernels.multiply.sum(matrix, insert_unit_axis(vector, outer_axis), axis=inner_axis)
        self.output = select_along_axis(sums, inner_axis, 0)
        return self.output

    def updateGradInput(self, input: list[Array], gradOutput: Array) -> list[Array]:
        matrix, vector = input
        inner_axis, outer_axis = self._get_matrix_axes(matrix)
        grad = insert_unit_axis(gradOutput, inner_axis)
        sums = kernels.multiply.sum(matrix, grad, axis=outer_axis)
        grad_matrix = kernels.multiply(grad, insert_unit_axis(vector, outer_axis))
        self.gradInput = [grad_matrix, select_along_axis(sums, outer_axis, 0)]
        return self.gradInput
