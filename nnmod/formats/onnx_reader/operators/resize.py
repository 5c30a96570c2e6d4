"""Resize, as a weighted sum of neighbours along one axis at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optim.runtime import Array, formula

from .... import kernels
from .base import Gradients, Operator, register_operator, to_integers, validate_size
from .indexing import scatter_along_axis, take_along_axis, upload_array

_ROUNDING_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": tuple(_ROUNDING_FUNCTIONS),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ),
}

_add_weighted = formula(lambda total, x, weight: total + np.where(weight == 0, 0, x * weight))
_replace_where = formula(lambda x, mask, value: np.where(mask != 0, value, x))


class _Stage(NamedTuple):
    """The resampling of one axis. `indices` and `weights` have one row for each neighbour."""

    axis: int
    indices: Array
    weights: Array
    is_outside: Array


@register_operator
class Resize(Operator):
    antialias: int = 0
    axes: Sequence[int] | None = None
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"
    host_inputs = (1, 2, 3)
    is_host_evaluable = False
    needs_truncation = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, which is not supported")

    def _get_scales_and_sizes(
        self, lengths: Array, scales: Array | None, sizes: Array | None
    ) -> tuple[Array, Array]:
        if sizes is None or not sizes.size:
            if scales is None or scales.shape != lengths.shape or not (scales > 0).all():
                raise ValueError(f"expected sizes or {len(lengths)} positive scales, got {scales}")
            return scales.astype(np.float64), np.floor(scales * lengths.astype(scales.dtype))
        ratios = np.array(to_integers(sizes)) / lengths
        if self.keep_aspect_ratio_policy == "stretch":
            return ratios, sizes
        ratio = ratios.min() if self.keep_aspect_ratio_policy == "not_larger" else ratios.max()
        return np.full(len(lengths), ratio), np.floor(ratio * lengths + 0.5)

    def _compute_coordinates(self, length: int, size: int, scale: float, region: Array) -> Array:
        """The position in the input of each output element."""
        positions = np.arange(size, dtype=np.float64)
        match self.coordinate_transformation_mode:
            case "asymmetric":
                return positions / scale
            case "align_corners":
                return positions * (length - 1) / max(size - 1, 1)
            case "tf_crop_and_resize":
                fractions = positions / (size - 1) if size > 1 else positions + 0.5
                return (region[0] + fractions * (region[1] - region[0])) * (length - 1)
            case "pytorch_half_pixel" if size == 1:
                return positions
            case "half_pixel_symmetric":
                return (length - size / scale) / 2 + (positions + 0.5) / scale - 0.5
        return (positions + 0.5) / scale - 0.5

    def _compute_taps(self, coordinates: Array, length: int, scale: float) -> tuple[Array, Array]:
        if self.mode == "nearest":
            indices = _ROUNDING_FUNCTIONS[self.nearest_mode](coordinates)[None]
            return indices, np.ones_like(indices)
        compression = min(scale, 1.0) if self.antialias else 1.0
        radius = math.ceil((1 if self.mode == "linear" else 2) / compression)
        validate_size([2 * radius, len(coordinates)])
        indices = np.floor(coordinates) + np.arange(1 - radius, radius + 1)[:, None]
        distance = abs(indices - coordinates) * compression
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:  # Keys's cubic convolution kernel
            a = self.cubic_coeff_a
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < length))
        totals = weights.sum(0)
        return indices, weights / np.where(totals == 0, 1, totals)

    def _iter_stages(
        self,
        x: Array,
        roi: Array | None = None,
        scales: Array | None = None,
        sizes: Array | None = None,
    ) -> Iterator[_Stage]:
        axes = normalize_axis_tuple(range(x.ndim) if self.axes is None else self.axes, x.ndim)
        lengths = np.array([x.shape[axis] for axis in axes])
        scales, sizes = self._get_scales_and_sizes(lengths, scales, sizes)
        validate_size(to_integers(sizes))
        is_cropped = self.coordinate_transformation_mode == "tf_crop_and_resize"
        if not is_cropped or roi is None or not roi.size:
            roi = np.repeat([0, 1], len(axes))
        regions = roi.reshape(2, -1).T
        for axis, scale, size, region in zip(
            axes, scales, to_integers(sizes), regions, strict=True
        ):
            length = x.shape[axis]
            coordinates = self._compute_coordinates(length, size, scale, region)
            if not np.array_equal(coordinates, np.arange(length)):
                indices, weights = self._compute_taps(coordinates, length, scale)
                is_outside = is_cropped & ((coordinates < 0) | (coordinates > length - 1))
                shape = size, *[1] * (x.ndim - axis - 1)
                yield _Stage(
                    axis,
                    indices.clip(0, length - 1).astype(np.int64),
                    (weights * ~is_outside).reshape(len(weights), *shape),
                    is_outside.reshape(shape),
                )

    def compute(self, x: Array, *arguments: Array) -> Array:
        for stage in self._iter_stages(x, *arguments):
            total: Any = 0.0
            for indices, weights in zip(stage.indices, stage.weights, strict=True):
                neighbours = take_along_axis(x, upload_array(indices, x), stage.axis)
                total = _add_weighted(total, neighbours, kernels.constant(weights, x))
            if stage.is_outside.any():
                mask = kernels.constant(stage.is_outside, x)
                total = _replace_where(total, mask, self.extrapolation_value)
            x = total
        return x

    def backpropagate(
        self, gradient: Array, output: Array, x: Array, *arguments: Array
    ) -> Gradients:
        for stage in reversed(list(self._iter_stages(x, *arguments))):
            total: Any = None
            for indices, weights in zip(stage.indices, stage.weights, strict=True):
                weighted = kernels.multiply(gradient, kernels.constant(weights, x))
                positions = upload_array(indices, x)
                term = scatter_along_axis(weighted, positions, stage.axis, x.shape[stage.axis])
                total = term if total is None else kernels.add(total, term)
            gradient = total
        return [gradient]
