"""Pooling of regions of interest (Girshick, 2015)."""

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, to_host

from ... import kernels
from ...core.checks import expect_shape, expect_table, validate_float, validate_integer
from ...core.module import Module
from ...kernels.regions import RegionMode
from ...trees import Table

MIN_REGION_SIZE = 0.1  # in position-sensitive pooling, in pixels of the feature map


def round_half_away(values: np.ndarray) -> np.ndarray:
    """C's `round`, which rounds a half away from zero."""
    return np.trunc(values.astype(np.float64) + np.copysign(0.5, values))


def _unpack_input(input: Table) -> tuple[Array, Array]:
    expect_table(input, 2)
    images, regions = input
    expect_shape(images, ("N", "C", "H", "W"))
    expect_shape(regions, ("K", 5))
    return images, regions


def _read_regions(regions: Array, image_count: int) -> np.ndarray:
    rows = to_host(regions).astype(np.float64)
    is_valid = np.isin(rows[:, 0], np.arange(image_count)) & np.isfinite(rows).all(1)
    if not is_valid.all():
        raise ValueError(
            f"a region must have an image index from 0 to {image_count - 1} and finite "
            f"corners, got {rows[~is_valid][0].tolist()}"
        )
    return rows


def _round_edges(edges: np.ndarray, size: int, origins: ArrayLike = 0) -> np.ndarray:
    """From (K, bins + 1) edges, each bin's start and stop: rounded outwards, moved and clipped."""
    bounds = np.add(np.stack([np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])], -1), origins)
    return np.fmin(np.fmax(bounds, 0), size).astype(np.int64)  # also if an edge overflowed to NaN


class ROIPooling(Module):
    """The maximum or the mean in each of H x W bins of K rectangular regions of images.

    From [images, regions] of (N, C, height, width) and (K, 5) to (K, C, H, W). A region is (image
    index, left, top, right, bottom), counted from 0 and including both corners. The 2 x 3 matrix
    `transform` maps a corner (x, y, 1) to pixel coordinates. A bin outside its image gives 0.
    """

    takes = "table"

    def __init__(
        self, W: int, H: int, transform: ArrayLike = ((1, 0, 0), (0, 1, 0)), average: bool = False
    ) -> None:
        self.W = validate_integer(self, "W", W)
        self.H = validate_integer(self, "H", H)
        self.transform = transform
        self.average = average

    def _round_corners(self, corners: np.ndarray) -> np.ndarray:
        return np.floor(corners + 0.5)

    def _divide_lengths(self, lengths: np.ndarray, count: int) -> np.ndarray:
        """From (K, 1) lengths, the (K, count + 1) edges of their bins."""
        return np.arange(count + 1) * lengths / count

    def _compute_bins(self, images: Array, regions: Array) -> kernels.RegionBins:
        regions = _read_regions(regions, len(images))
        transform = np.array(self.transform)
        corners = regions[:, 1:].reshape(-1, 2, 2) @ transform[:, :2].T + transform[:, 2]
        corners = self._round_corners(corners)

        def compute_bounds(axis: int, count: int, size: int) -> np.ndarray:
            first, last = corners[:, :1, axis], corners[:, 1:, axis]
            edges = self._divide_lengths(np.maximum(last - first + 1, 1), count)
            return _round_edges(edges, size, first[..., None])

        rows = compute_bounds(1, self.H, images.shape[2])
        columns = compute_bounds(0, self.W, images.shape[3])
        return kernels.RegionBins(regions[:, 0].astype(int), rows, columns)

    def updateOutput(self, input: Table) -> Array:
        images, regions = _unpack_input(input)
        bins = self._compute_bins(images, regions)
        mode: RegionMode = "mean" if self.average else "max"
        self.output, argmax_indices = kernels.pool_regions(images, bins, mode)
        self._saved = bins, mode, argmax_indices
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        grad_images = kernels.pool_regions_backward(input[0], gradOutput, *self._saved)
        self.gradInput = [grad_images, kernels.zeros_like(input[1])]
        return self.gradInput


class PositionSensitiveROIPooling(Module):
    """R-FCN's mean in each of G x G bins of K regions, where each bin has its own channels.

        y[k, d, i, j] = the mean of images[n, (d G + i) G + j] in bin (i, j) of region k

    From [images, regions] of (N, D G G, H, W) and (K, 5) to (K, D, G, G), with G = `binCount`.
    Regions are those of ROIPooling; their corners are rounded, then multiplied by `scale`.
    """

    takes = "table"

    def __init__(self, binCount: int, scale: float = 1.0) -> None:
        self.binCount = validate_integer(self, "binCount", binCount)
        self.scale = validate_float(self, "scale", scale, 0)

    def _compute_bounds(self, corners: np.ndarray, size: int) -> np.ndarray:
        """From K (first, last) coordinates, the (K, G, 2) bounds of the bins along an axis."""
        count = self.binCount
        corners = np.add(round_half_away(corners), (0, 1)).astype(np.float32)  # R-FCN's precision
        start, stop = corners.T[..., None] * np.float32(self.scale)
        bin_size = np.maximum(stop - start, MIN_REGION_SIZE) / count
        return _round_edges(np.arange(count + 1, dtype=np.float32) * bin_size + start, size)

    def _compute_bins(self, images: Array, regions: Array) -> kernels.RegionBins:
        regions = _read_regions(regions, len(images))
        rows = self._compute_bounds(regions[:, 2::2], images.shape[2])
        columns = self._compute_bounds(regions[:, 1::2], images.shape[3])
        return kernels.RegionBins(regions[:, 0].astype(int), rows, columns)

    def updateOutput(self, input: Table) -> Array:
        images, regions = _unpack_input(input)
        bin_count = self.binCount**2
        if images.shape[1] % bin_count:
            raise ValueError(f"expected a multiple of {bin_count} channels, got {images.shape}")
        bins = self._compute_bins(images, regions)
        self.output = kernels.pool_regions(images, bins, "position_sensitive")[0]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        images, regions = input
        bins = self._compute_bins(images, regions)
        grad_images = kernels.pool_regions_backward(images, gradOutput, bins, "position_sensitive")
        self.gradInput = [grad_images, kernels.zeros_like(regions)]
        return self.gradInput
