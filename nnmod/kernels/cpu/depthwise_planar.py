"""Convolution with one filter per channel, as formulas: for few channels or channels first."""

from collections.abc import Iterator

import numpy as np

from optim.runtime import Array, Shape, empty_like, formula

from ..arrays import add_scaled, copy, fill, pad
from ..geometry import ConvolutionGeometry
from . import depthwise

MAX_TAPS_PER_PASS = 9


@formula
def _add_products(initial: Array, *factors: Array) -> Array:
    """initial + factors[0] * factors[1] + factors[2] * factors[3] + ..."""
    return sum((x * w for x, w in zip(factors[::2], factors[1::2], strict=True)), initial)


@formula
def _multiply_each(gradient: Array, *inputs: Array) -> tuple[Array, ...]:
    return tuple(gradient * x for x in inputs)


def _batch_taps(kernel: Shape) -> Iterator[list[Shape]]:
    taps = list(np.ndindex(kernel))
    for start in range(0, len(taps), MAX_TAPS_PER_PASS):
        yield taps[start : start + MAX_TAPS_PER_PASS]


def _append_axes(x: np.ndarray, count: int) -> np.ndarray:
    return x[(..., *[None] * count)]


def _pack_weights(weight: np.ndarray) -> np.ndarray:
    """`weight` as (*kernel, C, 1, ...): each tap is contiguous and broadcasts against the input."""
    return _append_axes(depthwise.pack_weights(weight), weight.ndim - 2)


def convolve(
    out: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: ConvolutionGeometry,
) -> None:
    padded = pad(input, geometry.padding)
    tap_weights = _pack_weights(weight)
    total = 0.0 if bias is None else _append_axes(bias, out.ndim - 2)
    for taps in _batch_taps(weight.shape[2:]):
        factors = []
        for tap in taps:
            factors += [padded[geometry.get_tap_index(tap, out.shape[2:])], tap_weights[tap]]
        total = _add_products(total, *factors, out=out)


def convolve_transposed(
    out: np.ndarray, gradient: np.ndarray, weight: np.ndarray, geometry: ConvolutionGeometry
) -> None:
    backward_geometry = geometry.get_backward_geometry(weight.shape[2:])
    if max(geometry.stride) == 1 and min(map(min, backward_geometry.padding)) >= 0:
        flipped = np.flip(weight, tuple(range(2, weight.ndim)))
        convolve(out, gradient, flipped, None, backward_geometry)
        return
    padded_shape = (*out.shape[:2], *geometry.get_padded_size(out.shape[2:]))
    padded = fill(empty_like(gradient, padded_shape), 0.0)
    tap_weights = _pack_weights(weight)
    for tap in np.ndindex(weight.shape[2:]):
        destination = padded[geometry.get_tap_index(tap, gradient.shape[2:])]
        _add_products(destination, gradient, tap_weights[tap], out=destination)
    copy(padded[geometry.get_interior_index(out.shape[2:])], out)


def accumulate_weight_gradient(
    out: np.ndarray,
    input: np.ndarray,
    gradient: np.ndarray,
    geometry: ConvolutionGeometry,
    scale: float,
) -> None:
    padded = pad(input, geometry.padding)
    reduced_axes = (0, *range(2, input.ndim))
    tap_gradients = np.moveaxis(out[:, 0], 0, -1)
    for taps in _batch_taps(out.shape[2:]):
        inputs = (padded[geometry.get_tap_index(tap, gradient.shape[2:])] for tap in taps)
        totals = _multiply_each.sum(gradient, *inputs, axis=reduced_axes)
        for tap, total in zip(taps, totals, strict=True):
            add_scaled(tap_gradients[tap], total.reshape(-1), scale)
