"""Normalization over groups of channels: GroupNorm and InstanceNorm."""

from typing import ClassVar

from optim.runtime import Array

from ...core.axes import get_array_roles, is_batched
from ...core.checks import validate_float, validate_integer
from .standardization import Standardization, StatisticsLayout

__all__ = ["GroupNorm", "InstanceNorm"]


class GroupNorm(Standardization):
    """Normalizes each group of channels in each sample of (N, numChannels, ...) (Wu and He, 2018).

        y = weight * (x - mean) / sqrt(variance + eps) + bias

    The statistics are over `numChannels / numGroups` adjacent channels and all axes after them.
    `weight` and `bias` have one value per channel, and start at 1 and 0. Without `affine` there is
    neither. A single sample is (numChannels, ...). An input whose first two axes both have
    `numChannels` entries is a batch, unless an earlier layer, such as a convolution, has produced
    it as a single sample.
    """

    _min_spatial_rank: ClassVar[int] = 0

    def __init__(
        self, numGroups: int, numChannels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.numChannels = validate_integer(self, "numChannels", numChannels)
        self.numGroups = validate_integer(self, "numGroups", numGroups)
        self.eps = validate_float(self, "eps", eps, 0)
        if self.numChannels % self.numGroups:
            raise ValueError(
                f"GroupNorm: numChannels={numChannels} must be divisible by numGroups={numGroups}"
            )
        self._create_parameters((self.numChannels,), affine, affine)

    def _find_channel_axis(self, input: Array) -> int:
        roles = get_array_roles(input)
        candidates = [1, 0]
        if roles.batch_axis is not None or is_batched():
            candidates = [1]
        elif roles.class_axis == 0:
            candidates = [0, 1]
        for axis in candidates:
            if axis < input.ndim - self._min_spatial_rank and input.shape[axis] == self.numChannels:
                return axis
        sample = f"{self.numChannels}, {'L, ' * self._min_spatial_rank}..."
        alternative = f" or ({sample})" if 0 in candidates else ""
        raise ValueError(f"expected (N, {sample}){alternative}, got {input.shape}")

    def _get_layout(self, input: Array) -> StatisticsLayout:
        axis = self._find_channel_axis(input)
        spatial_axes = tuple(range(axis + 1, input.ndim))
        return StatisticsLayout((axis,), spatial_axes, self.numChannels // self.numGroups)

    def _format_details(self) -> str:
        return f"({self.numGroups}, {self.numChannels})"


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each sample of (N, numChannels, ...) (Ulyanov et al., 2016).

    It is `GroupNorm` with one channel per group, for one or more spatial axes of any size. It keeps
    no running statistics. Unlike PyTorch's, it is `affine` by default.
    """

    _min_spatial_rank = 1

    def __init__(self, numChannels: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(numChannels, numChannels, eps, affine)

    def _format_details(self) -> str:
        return f"({self.numChannels})"
