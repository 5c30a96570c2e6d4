"""Pooling as a loop over the elements of a window, for all windows at once."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from optim.runtime import Array, Shape, namespace

from ..geometry import Windows


def _iterate_taps(windows: tuple[Windows, ...], like: Array) -> Iterator[Array]:
    """For each element of a window, yield its flat position in every window, or -1 if outside."""
    xp = namespace(like)
    offset_ranges = (
        range(0, max((axis.stops - axis.starts).max(), 1), axis.step) for axis in windows
    )
    for offsets in itertools.product(*offset_ranges):
        positions = np.zeros((), np.int64)
        for axis, offset in zip(windows, offsets, strict=True):
            coordinates = axis.starts + offset
            outer_positions = positions[..., None]
            is_inside = (outer_positions >= 0) & (coordinates < axis.stops)
            positions = np.where(is_inside, outer_positions * axis.size + coordinates, -1)
        yield xp.broadcast_to(xp.asarray(positions, np.int32), (*like.shape[:2], *positions.shape))


def _compute_scales(windows: tuple[Windows, ...], like: Array) -> Array:
    scales = functools.reduce(np.multiply.outer, (axis.scales for axis in windows))
    return namespace(like).asarray(scales, like.dtype)


def _compute_flat_indices(positions: Array, size: Shape) -> tuple[Array, Array]:
    """A mask of the valid `positions`, and their indices into a flattened (N, C, *size) array."""
    position_count = math.prod(size)
    channels = namespace(positions).arange(math.prod(positions.shape[:2]))
    channels = channels.reshape(positions.shape[:2] + (1,) * (positions.ndim - 2))
    valid = (positions >= 0) & (positions < position_count)
    return valid, channels * position_count + positions * valid


def _gather_values(input: Array, positions: Array) -> Array:
    valid, indices = _compute_flat_indices(positions, input.shape[2:])
    return namespace(input).where(valid, input.ravel()[indices], input.dtype.type(0))


def _scatter_values(values: Array, positions: Array, size: Shape) -> Array:
    xp = namespace(values)
    valid, indices = _compute_flat_indices(positions, size)
    result = xp.zeros((*values.shape[:2], *size), values.dtype)
    xp.add.at(result.ravel(), indices.ravel(), xp.where(valid, values, 0).ravel())
    return result


def choose_pooling_order(like: Array) -> Shape:
    return tuple(range(like.ndim))


def gather_at_argmax(out: Array, input: Array, argmax_indices: Array) -> None:
    out[...] = _gather_values(input, argmax_indices)


def scatter_to_argmax(out: Array, values: Array, argmax_indices: Array) -> None:
    out[...] = _scatter_values(values, argmax_indices, out.shape[2:])


def max_pool(out: Array, argmax_indices: Array, input: Array, windows: tuple[Windows, ...]) -> None:
    xp = namespace(input)
    out.fill(-np.inf)
    argmax_indices.fill(-1)
    for positions in _iterate_taps(windows, input):
        value = _gather_values(input, positions)
        is_larger = (positions >= 0) & ((argmax_indices < 0) | (~(value <= out) & (out == out)))
        out[...] = xp.where(is_larger, value, out)
        argmax_indices[...] = xp.where(is_larger, positions, argmax_indices)


def sum_pool(out: Array, input: Array, windows: tuple[Windows, ...]) -> None:
    sums = sum(_gather_values(input, positions) for positions in _iterate_taps(windows, input))
    out[...] = sums * _compute_scales(windows, input)


def sum_pool_backward(out: Array, gradient: Array, windows: tuple[Windows, ...]) -> None:
    scaled = gradient * _compute_scales(windows, gradient)
    taps = _iterate_taps(windows, gradient)
    out[...] = sum(_scatter_values(scaled, positions, out.shape[2:]) for positions in taps)
