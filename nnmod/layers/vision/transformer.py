"""The spatial transformer of the Torch7 package stn (Jaderberg et al., 2015), channels last."""

import numpy as np

from optim.runtime import Array

from ... import kernels
from ...core.checks import expect_arrays, expect_shape, validate_integer
from ...core.module import Module
from ...trees import Table
from .grid_sampling import BilinearSampler

__all__ = ["AffineGridGeneratorBHWD", "AffineTransformMatrixGenerator", "BilinearSamplerBHWD"]


@kernels.formula
def _compute_matrix_entries(
    angle: Array, scale_0: Array, scale_1: Array, offset_0: Array, offset_1: Array
) -> tuple[Array, ...]:
    """The rows (a, b, e) and (c, d, f)."""
    a, b = np.cos(angle) * scale_0, -np.sin(angle) * scale_1
    c, d = np.sin(angle) * scale_0, np.cos(angle) * scale_1
    return a, b, a * offset_0 + b * offset_1, c, d, c * offset_0 + d * offset_1


@kernels.formula
def _compute_term_gradients(*operands: Array) -> tuple[Array, ...]:
    """From the arguments of `_compute_matrix_entries`, and the gradients of its results."""
    angle, scale_0, scale_1, offset_0, offset_1 = operands[:5]
    grad_a, grad_b, grad_e, grad_c, grad_d, grad_f = operands[5:]
    cosine, sine = np.cos(angle), np.sin(angle)
    a, b, c, d = cosine * scale_0, -sine * scale_1, sine * scale_0, cosine * scale_1
    grad_a, grad_b = grad_a + grad_e * offset_0, grad_b + grad_e * offset_1
    grad_c, grad_d = grad_c + grad_f * offset_0, grad_d + grad_f * offset_1
    return (
        grad_c * a + grad_d * b - grad_a * c - grad_b * d,
        grad_a * cosine + grad_c * sine,
        grad_d * cosine - grad_b * sine,
        grad_e * a + grad_f * c,
        grad_e * b + grad_f * d,
    )


def _split_columns(rows: Array) -> list[Array]:
    return [rows[:, index, None] for index in range(rows.shape[1])]


class AffineTransformMatrixGenerator(Module):
    """Affine matrices (N, 2, 3) from rows (N, P) of an angle, a scale and a translation t.

        A = rotation(angle) diag(scale)
        y = [A, A t]

    A row holds only the enabled parts, in that order: one angle, one scale or one per axis, and
    two offsets. If none is enabled, a row holds the six entries of the matrix. N may be absent.
    """

    takes = "array"

    def __init__(
        self, useRotation: bool = False, useScale: bool = False, useTranslation: bool = False
    ) -> None:
        self.useRotation = bool(useRotation)
        self.useScale = bool(useScale)
        self.useTranslation = bool(useTranslation)

    def _is_unconstrained(self) -> bool:
        return not (self.useRotation or self.useScale or self.useTranslation)

    def _create_expansion(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the offset that map a row to (angle, scale 0, scale 1, t 0, t 1)."""
        fixed_count = self.useRotation + 2 * self.useTranslation
        widths = [fixed_count + 1, fixed_count + 2] if self.useScale else [fixed_count]
        if width not in widths:
            raise ValueError(f"expected {' or '.join(map(str, widths))} parameters, got {width}")
        matrix = np.zeros((width, 5))
        if self.useRotation:
            matrix[0, 0] = 1
        if self.useScale:
            first = int(self.useRotation)
            matrix[[first, first + width - fixed_count - 1], [1, 2]] = 1
        if self.useTranslation:
            matrix[[-2, -1], [3, 4]] = 1
        return matrix, np.array([0, 1, 1, 0, 0]) * (not self.useScale)

    def updateOutput(self, input: Array) -> Array:
        if self._is_unconstrained():
            expect_shape(input, ("N", 6), (6,))
            self.output = kernels.reshape(input, (*input.shape[:-1], 2, 3))
            return self.output
        expect_shape(input, ("N", "P"), ("P",))
        matrix, offset = (
            kernels.constant(array, input) for array in self._create_expansion(input.shape[-1])
        )
        terms = kernels.matmul(kernels.reshape(input, (-1, len(matrix))), matrix, bias=offset)
        self._saved = matrix, terms
        entries = kernels.concatenate(_compute_matrix_entries(*_split_columns(terms)), 1)
        self.output = kernels.reshape(entries, (*input.shape[:-1], 2, 3))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        if self._is_unconstrained():
            self.gradInput = kernels.reshape(gradOutput, input.shape)
            return self.gradInput
        matrix, terms = self._saved
        grad_entries = _split_columns(kernels.reshape(gradOutput, (-1, 6)))
        grad_terms = _compute_term_gradients(*_split_columns(terms), *grad_entries)
        grad_rows = kernels.matmul(kernels.concatenate(grad_terms, 1), matrix.T)
        self.gradInput = kernels.reshape(grad_rows, input.shape)
        return self.gradInput


class AffineGridGeneratorBHWD(Module):
    """Sampling grids (N, height, width, 2) from affine matrices (N, 2, 3). N may be absent.

    y[n, i, j] = x[n] @ (u[i], v[j], 1), for u and v evenly spaced from -1 to 1.
    """

    takes = "array"
    replayable = True

    def __init__(self, height: int, width: int) -> None:
        self.height = validate_integer(self, "height", height, 2)
        self.width = validate_integer(self, "width", width, 2)

    def compute_basis(self) -> np.ndarray:
        """The matrix that maps a flattened affine matrix to a flattened grid."""
        basis = np.zeros((2, 3, self.height, self.width, 2))
        for axis in (0, 1):
            basis[axis, 0, ..., axis] = np.linspace(-1, 1, self.height)[:, None]
            basis[axis, 1, ..., axis] = np.linspace(-1, 1, self.width)
            basis[axis, 2, ..., axis] = 1
        return basis.reshape(6, -1)

    def updateOutput(self, input: Array) -> Array:
        expect_shape(input, ("N", 2, 3), (2, 3))
        self._saved = kernels.constant(self.compute_basis(), input)
        rows = kernels.matmul(kernels.reshape(input, (-1, 6)), self._saved)
        self.output = kernels.reshape(rows, (*input.shape[:-2], self.height, self.width, 2))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        grad_rows = kernels.reshape(gradOutput, (-1, self._saved.shape[1]))
        self.gradInput = kernels.reshape(kernels.matmul(grad_rows, self._saved.T), input.shape)
        return self.gradInput


class BilinearSamplerBHWD(BilinearSampler):
    """Bilinear interpolation from [images (N, H, W, C), grids (N, H', W', 2)] to (N, H', W', C).

    A coordinate is (y, x), and -1 and 1 are the centres of the outer pixels. Pixels outside the
    image are 0. N may be absent.
    """

    def _transpose_input(self, input: Table) -> list[Array]:
        expect_arrays(input, 2)
        images, grids = input
        expect_shape(images, ("N", "H", "W", "C"), ("H", "W", "C"))
        expect_shape(grids, (*images.shape[:-3], "H", "W", 2))
        images, grids = (array if array.ndim == 4 else array[None] for array in input)
        return [images.transpose(0, 3, 1, 2), grids.transpose(0, 2, 3, 1)]

    def updateOutput(self, input: Table) -> Array:
        output = super().updateOutput(self._transpose_input(input)).transpose(0, 2, 3, 1)
        self.output = output if input[0].ndim == 4 else output[0]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        grad = gradOutput if gradOutput.ndim == 4 else gradOutput[None]
        grad_images, grad_grids = super().updateGradInput(
            self._transpose_input(input), grad.transpose(0, 3, 1, 2)
        )
        self.gradInput = [
            kernels.reshape(grad_images.transpose(0, 2, 3, 1), input[0].shape),
            kernels.reshape(grad_grids.transpose(0, 3, 1, 2), input[1].shape),
        ]
        return self.gradInput
