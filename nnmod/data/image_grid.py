"""Plotting a batch of images as a grid."""

import math
from typing import TYPE_CHECKING

import numpy as np

from optim.files import PathLike
from optim.plotting import create_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ROWS = 4
_MAX_COLUMNS = 8


def plot_image_grid(
    inputs: list[np.ndarray], targets: list[np.ndarray], path: PathLike | None
) -> Figure:
    """Plot the first input with 3 or 4 axes, with scalar targets as titles. `path` saves it."""
    images = next((array for array in inputs if array.ndim in (3, 4)), None)
    if images is None:
        raise ValueError(
            "picture needs inputs of shape (N, C, H, W) or (N, H, W), got the sample shapes "
            f"{[array.shape[1:] for array in inputs]}"
        )
    titles = next((array.ravel() for array in targets if array.size == len(images)), None)
    images = _normalize_for_display(images[: _MAX_ROWS * _MAX_COLUMNS])
    column_count = min(len(images), _MAX_COLUMNS)
    row_count = math.ceil(len(images) / column_count)
    figure = create_figure((1.1 * column_count, 1.3 * row_count))
    for index, image in enumerate(images):
        axes = figure.add_subplot(row_count, column_count, index + 1, xticks=[], yticks=[])
        axes.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        if titles is not None:
            axes.set_title(f"{float(titles[index]):g}", fontsize=9)
    if path is not None:
        save_figure(figure, path)
    return figure


def _normalize_for_display(images: np.ndarray) -> np.ndarray:
    """Three channels as RGB, otherwise the first as grayscale, rescaled to [0, 1]."""
    if images.ndim == 4:
        images = np.moveaxis(images, 1, -1) if images.shape[1] == 3 else images[:, 0]
    finite = np.isfinite(images)
    values = np.where(finite, images, images[finite].min() if finite.any() else 0).astype(float)
    return (values - values.min()) / (np.ptp(values) or 1)
