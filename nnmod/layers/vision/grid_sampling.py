"""The two parts of a spatial transformer (Jaderberg et al., 2015), in MatConvNet's grid layout."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optim.runtime import Array, namespace

from ... import kernels
from ...core.checks import expect_shape, expect_table, validate_integer
from ...core.module import Module
from ...trees import Table


class AffineGrid(Module):
    """An H x W grid of sampling coordinates from the coefficients of an affine transformation.

    The coordinates are (a y + b x + e, c y + d x + f), for y and x evenly spaced from -1 to 1.
    Takes (a, b, c, d, e, f) as (N, 6, 1, 1); or if `uniform`, (a, e, f) with d = a and b = c = 0.
    Gives (N, W, 2, H), which is MatConvNet's 2 x H x W x N, for BilinearSampler.
    """

    takes = "array"
    replayable = True

    def __init__(self, W: int, H: int, uniform: bool = False) -> None:
        self.W = validate_integer(self, "W", W)
        self.H = validate_integer(self, "H", H)
        self.uniform = uniform

    def compute_basis(self) -> np.ndarray:
        """The matrix that maps a row of coefficients to a flattened grid."""
        # Reversed, because MATLAB's linspace returns the upper end for a single point.
        y = np.linspace(1, -1, self.H)[::-1]
        x = np.linspace(1, -1, self.W)[::-1]
        basis = np.zeros((6, self.W, 2, self.H))
        for axis in (0, 1):
            basis[2 * axis, :, axis] = y
            basis[2 * axis + 1, :, axis] = x[:, None]
            basis[4 + axis, :, axis] = 1
        rows = basis.reshape(6, -1)
        return np.stack([rows[0] + rows[3], *rows[4:]]) if self.uniform else rows

    def updateOutput(self, input: Array) -> Array:
        basis = kernels.constant(self.compute_basis(), input)
        expect_shape(input, ("N", len(basis), 1, 1))
        grid = kernels.matmul(input[:, :, 0, 0], basis)
        self._saved = basis
        self.output = kernels.reshape(grid, (len(input), self.W, 2, self.H))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        grad_rows = kernels.reshape(gradOutput, (len(input), -1))
        self.gradInput = kernels.matmul(grad_rows, self._saved.T)[:, :, None, None]
        return self.gradInput


class _Corner(NamedTuple):
    """One of the four pixels around each sampling point."""

    indices: Array  # into the flattened image; -1 outside it
    weights: Array
    derivatives: tuple[Array, Array]  # of the weights, with respect to the grid's y and x


@kernels.formula
def _convert_to_pixels(coordinate: Array, scale: float) -> Array:
    return (coordinate + 1) * scale


@kernels.formula
def _compute_axis_weight(position: Array, pixel: Array, sign: float) -> Array:
    return 1 + sign * (position - pixel)


def _iter_corners(images: Array, grid: Array) -> Iterator[_Corner]:
    xp = namespace(images)
    image_count, channel_count, height, width = images.shape
    shape = 2, image_count, 1, -1, grid.shape[1]
    coordinates = kernels.reshape(grid.transpose(2, 0, 3, 1), shape)
    y_scale = (height - 1) / 2
    x_scale = (width - 1) / 2
    y = _convert_to_pixels(coordinates[0], y_scale)
    x = _convert_to_pixels(coordinates[1], x_scale)
    top, left = (xp.floor(kernels.read_values(position)) for position in (y, x))
    for row_offset, column_offset in itertools.product((0, 1), repeat=2):
        row = top + row_offset
        column = left + column_offset
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        row_index = xp.where(is_inside, row, 0).astype(np.int32)
        column_index = xp.where(is_inside, column, 0).astype(np.int32)
        indices = xp.where(is_inside, row_index * width + column_index, np.int32(-1))
        row_sign = 2.0 * row_offset - 1
        column_sign = 2.0 * column_offset - 1
        row_weight = _compute_axis_weight(y, row, row_sign)
        column_weight = _compute_axis_weight(x, column, column_sign)
        derivatives = (
            kernels.multiply(column_weight, row_sign * y_scale),
            kernels.multiply(row_weight, column_sign * x_scale),
        )
        weights = kernels.multiply(row_weight, column_weight)
        yield _Corner(xp.repeat(indices, channel_count, 1), weights, derivatives)


class BilinearSampler(Module):
    """Bilinear interpolation of images at the coordinates of a grid, with zeros outside them.

    From [images, grid] of (N, C, height, width) and (M N, W, 2, H) to (M N, C, H, W): each image
    has M consecutive grids. A coordinate is (y, x); -1 and 1 are the centres of the outer pixels.
    """

    takes = "table"

    def updateOutput(self, input: Table) -> Array:
        expect_table(input, 2)
        images, grid = input
        expect_shape(images, ("N", "C", "H", "W"))
        expect_shape(grid, ("M", "W", 2, "H"))
        if not len(images) or len(grid) % len(images):
            raise ValueError(f"cannot divide {len(grid)} grids among {len(images)} images")
        self._saved = list(_iter_corners(images, grid))
        terms = [
            kernels.multiply(kernels.gather_at_argmax(images, corner.indices), corner.weights)
            for corner in self._saved
        ]
        stacked = kernels.add(*terms)  # (N, C, M H, W)
        channel_count = images.shape[1]
        size = grid.shape[3], grid.shape[1]
        by_grid = kernels.reshape(stacked, (len(images), channel_count, -1, *size)).swapaxes(1, 2)
        self.output = kernels.reshape(by_grid, (len(grid), channel_count, *size))
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        images, grid = input
        output_width = grid.shape[1]
        by_image = kernels.reshape(gradOutput, (len(images), -1, *gradOutput.shape[1:]))
        grad = kernels.reshape(by_image.swapaxes(1, 2), (*images.shape[:2], -1, output_width))
        grad_images, grad_grid = map(kernels.zeros_like, input)
        for indices, weights, derivatives in self._saved:
            weighted = kernels.multiply(grad, weights)
            scattered = kernels.scatter_to_argmax(weighted, indices, images.shape[2:])
            kernels.add_scaled(grad_images, scattered)
            pixels = kernels.gather_at_argmax(images, indices)
            grad_weights = kernels.multiply.sum(grad, pixels, axis=1)
            for axis, derivative in enumerate(derivatives):
                term = kernels.multiply(grad_weights, derivative)
                term = kernels.reshape(term, (len(grid), -1, output_width))
                kernels.add_scaled(grad_grid[:, :, axis], term.swapaxes(1, 2))
        self.gradInput = [grad_images, grad_grid]
        return self.gradInput
