"""Pooling of K regions of images (N, C, height, width) in H x W bins each, to (K, D, H, W).

With the mode "max" or "mean", D = C. With "position_sensitive", C = D H W, and each bin takes the
mean of its own channels. An empty bin gives 0. A GPU pools all regions in one launch; elsewhere,
and during tracing, the result is composed of other primitives.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from optim.runtime import Array, Shape, empty, namespace, on_gpu
from optim.runtime.context import TRACER, USE_REFERENCE

from .arrays import constant, zeros_like
from .dispatch import convert_operands, has_kernels_for, load_backend
from .geometry import Windows
from .pooling import gather_at_argmax, max_pool, scatter_to_argmax, sum_pool, sum_pool_backward

type RegionMode = Literal["max", "mean", "position_sensitive"]


class RegionBins(NamedTuple):
    """Host arrays of integers, all within the images."""

    image_indices: np.ndarray
    """(K,)."""
    rows: np.ndarray
    """(K, H, 2): the start and the stop of each bin."""
    columns: np.ndarray
    """(K, W, 2)."""

    def iter_windows(self, size: Shape) -> Iterator[tuple[slice, list[Windows]]]:
        """For each region, the slice that selects its image, and its bins along both axes."""
        for index, *axes in zip(*self, strict=True):
            windows = [
                Windows(length, starts, stops, 1, 1 / np.maximum(stops - starts, 1))
                for length, (starts, stops) in zip(size, map(np.transpose, axes), strict=True)
            ]
            yield slice(index, index + 1), windows


def _uses_gpu_kernel(*arrays: Array) -> bool:
    is_eager = TRACER.get() is None and not USE_REFERENCE.get()
    return is_eager and all(on_gpu(array) and has_kernels_for(array) for array in arrays)


def _compute_mean_weights(bounds: np.ndarray, size: int) -> np.ndarray:
    """From (K, bins, 2) bounds, the weights (bins, K, size) of the mean along an axis."""
    starts, stops = bounds.T[..., None]
    pixels = np.arange(size)
    return ((starts <= pixels) & (pixels < stops)) / np.maximum(stops - starts, 1)


def _iter_sensitive_bins(
    images: Array, bins: RegionBins
) -> Iterator[tuple[tuple[int, slice], tuple[Array, slice, int, int], Array]]:
    """For each image and bin: its index in the images and in the output, and its weights."""
    row_count, column_count = bins.rows.shape[1], bins.columns.shape[1]
    for image_index in np.unique(bins.image_indices).tolist():
        selected = np.flatnonzero(bins.image_indices == image_index)
        row_weights, column_weights = (
            constant(_compute_mean_weights(bounds[selected], size), images)
            for bounds, size in zip(bins[1:], images.shape[2:], strict=True)
        )
        output_rows = namespace(images).asarray(selected)
        for row, column in np.ndindex(row_count, column_count):
            weights = row_weights[row, :, :, None] * column_weights[column, :, None, :]
            yield (
                (image_index, slice(row * column_count + column, None, row_count * column_count)),
                (output_rows, slice(None), row, column),
                weights.reshape(len(selected), -1),
            )


def _get_output_shape(images: Array, bins: RegionBins, mode: RegionMode) -> Shape:
    """Raises ValueError for bins outside the images, which a kernel would read."""
    limits = len(images) - 1, *images.shape[2:]
    for values, limit in zip(bins, limits, strict=True):
        if values.size and not 0 <= values.min() <= values.max() <= limit:
            raise ValueError(f"the regions do not belong to images of shape {images.shape}")
    size = bins.rows.shape[1], bins.columns.shape[1]
    channel_count = images.shape[1] // (size[0] * size[1] if mode == "position_sensitive" else 1)
    return len(bins.image_indices), channel_count, *size


def pool_regions(images: Array, bins: RegionBins, mode: RegionMode) -> tuple[Array, Any]:
    """The result, and for "max" the argmax indices of each region."""
    out = empty(_get_output_shape(images, bins, mode), images)
    if _uses_gpu_kernel(images, out):
        return out, load_backend("cuda").pool_regions(out, images, bins, mode)
    if mode == "position_sensitive":
        for source, destination, weights in _iter_sensitive_bins(images, bins):
            out[destination] = weights @ images[source].reshape(out.shape[1], -1).T
        return out, None
    argmax_indices = []
    for index, (image, windows) in enumerate(bins.iter_windows(images.shape[2:])):
        if mode == "mean":
            out[index] = sum_pool(images[image], windows)[0]
        else:
            argmax_indices.append(max_pool(images[image], windows)[1][0])
            out[index] = gather_at_argmax(images[image], argmax_indices[-1][None])[0]
    return out, argmax_indices


def pool_regions_backward(
    images: Array, gradient: Array, bins: RegionBins, mode: RegionMode, argmax_indices: Any = None
) -> Array:
    """The gradient of `pool_regions` with respect to `images`, of which it reads only the shape."""
    if gradient.shape != (expected := _get_output_shape(images, bins, mode)):
        raise ValueError(f"expected a gradient of shape {expected}, got {gradient.shape}")
    out, gradient = convert_operands(zeros_like(images), gradient)
    size = images.shape[2:]
    if _uses_gpu_kernel(out, gradient) and not isinstance(argmax_indices, list):
        load_backend("cuda").pool_regions_backward(out, gradient, bins, mode, argmax_indices)
    elif mode == "position_sensitive":
        for source, destination, weights in _iter_sensitive_bins(images, bins):
            out[source] = (gradient[destination].T @ weights).reshape(-1, *size)
    elif mode == "mean":
        for grad, (image, windows) in zip(gradient[:, None], bins.iter_windows(size), strict=True):
            out[image] += sum_pool_backward(grad, windows)
    else:
        regions = zip(gradient[:, None], bins.image_indices.tolist(), argmax_indices, strict=True)
        for grad, index, indices in regions:
            out[index : index + 1] += scatter_to_argmax(grad, indices[None], size)
    return out
