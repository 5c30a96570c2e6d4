"""Pooling to a fixed output size."""

import functools

from optim.runtime import Shape

from ... import kernels
from ...core.checks import validate_integer
from ..windows import create_bins
from .standard import AveragePooling, MaxPooling, Pooling

__all__ = ["SpatialAdaptiveAveragePooling", "SpatialAdaptiveMaxPooling"]


@functools.lru_cache(1024)
def _create_adaptive_windows(size: int, count: int) -> kernels.Windows:
    if size < 1:
        raise ValueError(f"cannot pool an empty image: an axis has size {size}")
    return create_bins(size, count)


class AdaptivePooling(Pooling):
    """The base of pooling to the output size (H, W)."""

    def __init__(self, W: int, H: int) -> None:
        self.W = validate_integer(self, "W", W)
        self.H = validate_integer(self, "H", H)

    def _create_windows(self, size: Shape) -> list[kernels.Windows]:
        height, width = size
        return [_create_adaptive_windows(height, self.H), _create_adaptive_windows(width, self.W)]

    def _format_details(self) -> str:
        return f"({self.W}, {self.H})"


class SpatialAdaptiveMaxPooling(AdaptivePooling, MaxPooling):
    """Max pooling of an image of any size, or a batch of such, to (C, H, W).

    Along an axis of n elements, window i of m runs from floor(i n / m) to ceil((i + 1) n / m).
    """


class SpatialAdaptiveAveragePooling(AdaptivePooling, AveragePooling):
    """Average pooling of an image of any size, or a batch of such, to (C, H, W).

    Along an axis of n elements, window i of m runs from floor(i n / m) to ceil((i + 1) n / m).
    """
