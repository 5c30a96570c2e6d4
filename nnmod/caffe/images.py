"""Preprocessing images as Caffe's models expect, with OpenCV's channel order and resizing."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from optim.files import PathLike
from optim.runtime import Shape
from optim.validation import require_integer

from ..data.image_files import read_image

_BLOCK_ROW_COUNT = 32  # rows that are resized at once, so that temporary arrays stay in the cache


def prepare_image(
    image: PathLike | ArrayLike,
    size: Sequence[int] | None = None,
    mean: ArrayLike = 0.0,
    scale: float = 1.0,
) -> np.ndarray:
    """The input of a Caffe model for an image: scale * (BGR pixels - mean), as (1, C, H, W).

    `image` is a file, which is read in colour, a Pillow image, or a uint8 array of (H, W, 3) in
    RGB order or of (H, W). It is resized to `size`, a height and a width. `mean` is a number, one
    per channel in BGR order, or a mean image of the resized shape.
    """
    if isinstance(image, str | os.PathLike):
        image = np.asarray(read_image(Path(image), True))
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise ValueError(
            f"image must be uint8 of (H, W, 3) or (H, W), got {pixels.dtype} of {pixels.shape}"
        )
    channels = np.atleast_3d(pixels).transpose(2, 0, 1)[::-1]
    if size is not None:
        if np.shape(size) != (2,):
            raise ValueError(f"size must be a height and a width, got {size!r}")
        channels = resize_image(channels, tuple(require_integer("size", n, 1) for n in size))
    batch = channels[None].astype(np.float32, order="C")
    means = np.asarray(mean, np.float32)
    if means.shape not in ((), batch.shape[1:2], batch.shape[1:], batch.shape):
        raise ValueError(
            f"mean must be a number, or have the shape {batch.shape[1:2]} or {batch.shape[1:]}; "
            f"got {means.shape}"
        )
    batch -= means[:, None, None] if means.ndim == 1 else means
    batch *= scale
    return batch


def _find_neighbours(input_size: int, output_size: int) -> tuple[np.ndarray, ...]:
    """For each output pixel, the input pixels before and after it, and the weight of the latter."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    positions = np.clip(centers, 0, input_size - 1).astype(np.float32)
    return np.floor(positions).astype(int), np.ceil(positions).astype(int), positions % 1


def _interpolate(lower: np.ndarray, upper: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Overwrites `upper` if it is float32."""
    result = upper.astype(np.float32, copy=False)
    result -= lower
    result *= fraction
    result += lower
    return result


def resize_image(pixels: np.ndarray, size: Shape) -> np.ndarray:
    """Bilinear interpolation of (C, H, W) without antialiasing, as in OpenCV but not Pillow."""
    channel_count, height, width = pixels.shape
    top, bottom, row_fraction = _find_neighbours(height, size[0])
    left, right, column_fraction = _find_neighbours(width, size[1])
    # A decoded image is stored as (H, W, C) in RGB order, so rows are read in that layout.
    step = -1 if pixels.strides[0] < 0 else 1
    interleaved = pixels[::step].transpose(1, 2, 0)
    channels = np.arange(channel_count)[::step, None]
    column_indices = [side * channel_count + channels for side in (left, right)]
    resized = np.empty((channel_count, *size), np.uint8)
    for start in range(0, size[0], _BLOCK_ROW_COUNT):
        block = slice(start, start + _BLOCK_ROW_COUNT)
        above, below = (interleaved[indices[block]] for indices in (top, bottom))
        rows = _interpolate(above, below, row_fraction[block, None, None]).reshape(len(above), -1)
        lower, upper = (rows.take(indices, 1, mode="clip") for indices in column_indices)
        resized[:, block] = np.rint(_interpolate(lower, upper, column_fraction)).swapaxes(0, 1)
    return resized
