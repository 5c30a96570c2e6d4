"""Matrix products, and convolution as one product for each element of the kernel."""

import math

import numpy as np

from optim.runtime import Array, Shape, namespace

from ..geometry import ConvolutionGeometry, SpatialIndex


def choose_matmul_order(a: Array, b: Array) -> Shape:
    return tuple(range(a.ndim))


def choose_convolution_order(like: Array, weight: Array, geometry: ConvolutionGeometry) -> Shape:
    return tuple(range(like.ndim))


def matmul(
    out: Array, a: Array, b: Array, bias: Array | None, scale: float, accumulate: bool
) -> None:
    result = scale * (a @ b)
    if bias is not None:
        result += bias
    out[...] = out + result if accumulate else result


def _pad_input(input: Array, geometry: ConvolutionGeometry) -> Array:
    return namespace(input).pad(input, ((0, 0), (0, 0), *geometry.padding))


def _split_groups(images: Array, groups: int) -> Array:
    """(N, C, *size) as (N, groups, C / groups, positions)."""
    batch_size, channel_count, *size = images.shape
    return images.reshape(batch_size, groups, channel_count // groups, math.prod(size))


def _get_tap_weights(weight: Array, tap: Shape, groups: int) -> Array:
    """The weights of one kernel element, as (groups, F / groups, C / groups)."""
    index: SpatialIndex = (..., *(slice(position, position + 1) for position in tap))
    return weight[index].reshape(groups, len(weight) // groups, weight.shape[1])


def convolve(
    out: Array, input: Array, weight: Array, bias: Array | None, geometry: ConvolutionGeometry
) -> None:
    padded = _pad_input(input, geometry)
    out.fill(0)
    for tap in np.ndindex(weight.shape[2:]):
        tap_input = _split_groups(
            padded[geometry.get_tap_index(tap, out.shape[2:])], geometry.groups
        )
        out += (_get_tap_weights(weight, tap, geometry.groups) @ tap_input).reshape(out.shape)
    if bias is not None:
        out += bias.reshape(-1, *(1 for _ in out.shape[2:]))


def convolve_transposed(
    out: Array, gradient: Array, weight: Array, geometry: ConvolutionGeometry
) -> None:
    size = out.shape[2:]
    padded = namespace(weight).zeros(
        (*out.shape[:2], *geometry.get_padded_size(size)), weight.dtype
    )
    grouped_gradient = _split_groups(gradient, geometry.groups)
    for tap in np.ndindex(weight.shape[2:]):
        destination = padded[geometry.get_tap_index(tap, gradient.shape[2:])]
        weights = _get_tap_weights(weight, tap, geometry.groups)
        destination += (weights.swapaxes(1, 2) @ grouped_gradient).reshape(destination.shape)
    out[...] = padded[geometry.get_interior_index(size)]


def accumulate_weight_gradient(
    out: Array, input: Array, gradient: Array, geometry: ConvolutionGeometry, scale: float
) -> None:
    padded = _pad_input(input, geometry)
    grouped_gradient = _split_groups(gradient, geometry.groups)
    for tap in np.ndindex(out.shape[2:]):
        tap_input = _split_groups(
            padded[geometry.get_tap_index(tap, gradient.shape[2:])], geometry.groups
        )
        products = grouped_gradient @ tap_input.swapaxes(2, 3)
        out[:, :, *tap] += scale * products.sum(0).reshape(out.shape[:2])
