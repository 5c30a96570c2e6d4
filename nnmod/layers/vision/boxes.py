"""Decoding and non-maximum suppression of boxes: NumPy rows of (left, top, right, bottom).

`pixel_size` is 1 for pixel coordinates that include both corners, and 0 for continuous ones.
"""

import numpy as np

from ...kernels.dispatch import load_backend

BOX_CODINGS = ("corner", "center_size", "corner_size")

_BLOCK_SIZE = 64  # boxes whose overlaps are computed at once
_MIN_GPU_BOX_COUNT = 32  # fewer do not repay the transfers


def decode_boxes(
    priors: np.ndarray, offsets: np.ndarray, coding: str, pixel_size: int
) -> np.ndarray:
    """The boxes that `offsets` describe relative to `priors`, in one of `BOX_CODINGS`."""
    if coding == "corner":
        return priors + offsets
    sizes = priors[:, 2:] - priors[:, :2] + pixel_size
    if coding == "corner_size":
        return priors + offsets * np.tile(sizes, 2)
    centers = priors[:, :2] + sizes * (0.5 + offsets[:, :2])
    with np.errstate(over="ignore"):
        half_sizes = 0.5 * sizes * np.exp(offsets[:, 2:])
    return np.hstack([centers - half_sizes, centers + half_sizes])


def compute_overlaps(boxes: np.ndarray, others: np.ndarray, pixel_size: int) -> np.ndarray:
    """The matrix of intersection over union. An empty, inverted or infinite box overlaps none."""
    rows = np.ascontiguousarray(boxes.T)[:, :, None]
    columns = np.ascontiguousarray(others.T)[:, None, :]

    def compute_area(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        width, height = np.maximum(stops - starts + pixel_size, 0)
        return width * height

    with np.errstate(all="ignore"):
        starts = np.maximum(rows[:2], columns[:2])
        intersections = compute_area(starts, np.minimum(rows[2:], columns[2:]))
        areas = compute_area(rows[:2], rows[2:]) + compute_area(columns[:2], columns[2:])
        return np.fmax(intersections / (areas - intersections), 0)


def select_top_indices(scores: np.ndarray, count: int | None) -> np.ndarray:
    """The indices of the `count` highest scores in descending order, the first of a tie first."""
    keys = -scores
    indices = np.arange(len(keys))
    if count is not None and count < len(keys):  # sort only the candidates; NaN comes last
        indices = indices[~(keys > np.partition(keys, count)[count])]
    return indices[np.argsort(keys[indices], kind="stable")[:count]]


def suppress_non_maxima(
    boxes: np.ndarray,
    threshold: float,
    pixel_size: int = 0,
    max_count: int | None = None,
    decay: float = 1.0,
    device: int | None = None,
) -> np.ndarray:
    """The indices of the boxes whose overlap with every earlier kept box is at most `threshold`.

    `boxes` are sorted by descending score. While the threshold exceeds 0.5, each kept box
    multiplies it by `decay`. `device` is a GPU that may do the work.
    """
    if device is not None and len(boxes) >= _MIN_GPU_BOX_COUNT:
        max_count = len(boxes) if max_count is None else max_count
        suppress_on_gpu = load_backend("cuda").suppress_non_maxima
        return suppress_on_gpu(boxes, threshold, pixel_size, max_count, decay, device)
    selected: list[int] = []
    for start in range(0, len(boxes), _BLOCK_SIZE):
        block = boxes[start : start + _BLOCK_SIZE]
        max_overlaps = compute_overlaps(boxes[selected], block, pixel_size).max(0, initial=0)
        overlaps = compute_overlaps(block, block, pixel_size)
        for index in range(len(block)):
            if len(selected) == max_count:
                return np.array(selected, np.intp)
            if max_overlaps[index] <= threshold:
                selected.append(start + index)
                np.maximum(max_overlaps, overlaps[index], out=max_overlaps)
                if threshold > 0.5:
                    threshold *= decay
    return np.array(selected, np.intp)
