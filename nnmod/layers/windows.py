"""Sliding-window views, and the bins of pooling to a fixed output size."""

import numpy as np

from optim.runtime import Array, Shape

from .. import kernels
from ..kernels import as_strided


def create_window_view(x: Array, window: Shape, stride: Shape | None = None) -> Array:
    """A view of (..., *size) as (..., *window counts, *window). Windows overlap: only read it."""
    rank = len(window)
    stride = stride or (1,) * rank
    axis_strides = x.strides[-rank:]
    window_counts = (
        (size - extent) // step + 1
        for size, extent, step in zip(x.shape[-rank:], window, stride, strict=True)
    )
    window_strides = (
        axis_stride * step for axis_stride, step in zip(axis_strides, stride, strict=True)
    )
    shape = (*x.shape[:-rank], *window_counts, *window)
    strides = (*x.strides[:-rank], *window_strides, *axis_strides)
    return as_strided(x, shape, strides)


def create_bins(size: int, bin_count: int) -> kernels.Windows:
    """Windows that divide an axis of `size` evenly.

    Bin edges are rounded outwards. Each window's scale turns its sum into a mean.
    """
    edges = np.arange(bin_count + 1) * size / bin_count
    starts = np.floor(edges[:-1])
    stops = np.ceil(edges[1:])
    return kernels.Windows(size, starts, stops, 1, 1 / np.maximum(stops - starts, 1))
