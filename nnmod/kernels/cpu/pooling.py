"""Pooling on channels-last memory, vectorized over channels.

Two tables describe the windows of one sample. `windows` has one row per output position. `taps`
lists, for each distinct window shape, its elements relative to the window's first element.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from optim.runtime import Shape
from optim.runtime.arrays import get_dense_strides, get_element_strides
from optim.runtime.caches import cache_plans, record_plan_size
from optim.runtime.cpu.atomics import Pointer, offset
from optim.runtime.cpu.launch import kernel
from optim.runtime.cpu.target import VECTOR_BYTES
from optim.runtime.cpu.vectors import full, load, store, where

from ..arrays import fill
from ..geometry import Windows
from .layout import (
    ceil_divide,
    compute_offsets,
    get_channels_last_order,
    to_channels_last,
    to_contiguous_channels,
)

# The fields of a window. A tap has the first two: an offset in memory and a flat spatial index.
OFFSET, FLAT_INDEX, TAP_START, TAP_STOP = range(4)
WINDOW_FIELDS = 4
TAP_FIELDS = 2

ROWS_PER_TASK = 32  # a row is the channels of one output position
LANES = 0  # a compile-time constant that each launch sets


@cache_plans
def _build_tables(axes: tuple[Windows, ...], strides: Shape) -> tuple[np.ndarray, ...]:
    """`windows`, `taps` and the scale of each window, for an input with spatial `strides`."""
    flat_strides = get_dense_strides(tuple(axis.size for axis in axes), range(len(axes)))
    field_strides = strides, flat_strides
    steps = [axis.step for axis in axes]
    lengths = [np.maximum(-((axis.starts - axis.stops) // axis.step), 0) for axis in axes]
    distinct_lengths, length_indices = zip(
        *(np.unique(length, return_inverse=True) for length in lengths), strict=True
    )
    tap_lists = [
        np.stack([compute_offsets(shape, np.multiply(s, steps)) for s in field_strides], 1)
        for shape in itertools.product(*distinct_lengths)
    ]
    tap_edges = np.cumsum([0, *map(len, tap_lists)])
    shape_index = np.ravel_multi_index(np.ix_(*length_indices), tuple(map(len, distinct_lengths)))
    starts = np.ix_(*(axis.starts for axis in axes))
    origins = [sum(map(np.multiply, starts, s)) for s in field_strides]
    windows = np.stack([*origins, tap_edges[shape_index], tap_edges[shape_index + 1]], -1)
    taps = np.concatenate(tap_lists)
    scales = functools.reduce(np.multiply.outer, (axis.scales for axis in axes)).ravel()
    record_plan_size(windows.nbytes + taps.nbytes + scales.nbytes)
    windows = windows.reshape(-1, WINDOW_FIELDS)
    return np.ascontiguousarray(windows), np.ascontiguousarray(taps), scales


@kernel
def _max_pool_rows(
    start: int,
    stop: int,
    input: Pointer,
    output: Pointer,
    argmax_indices: Pointer,
    windows: Pointer,
    taps: Pointer,
    scales: Pointer,
    window_count: int,
    row_count: int,
    channel_count: int,
    sample_stride: int,
) -> None:
    sample, position = divmod(start * ROWS_PER_TASK, window_count)
    for row in range(start * ROWS_PER_TASK, min(stop * ROWS_PER_TASK, row_count)):
        window = offset(windows, WINDOW_FIELDS * position)
        origin = offset(input, sample * sample_stride + window[OFFSET])
        first_index = window[FLAT_INDEX] if window[TAP_START] < window[TAP_STOP] else -1
        for channel in range(0, channel_count, LANES):
            remaining = channel_count - channel
            largest = full(input, -np.inf, LANES)
            argmax = full(argmax_indices, first_index, LANES)
            for tap in range(window[TAP_START], window[TAP_STOP]):
                value = load(origin, taps[TAP_FIELDS * tap + OFFSET] + channel, LANES, remaining)
                is_larger = (value > largest) & (largest == largest)  # selects the first NaN
                largest = where(is_larger, value, largest)
                argmax = where(is_larger, first_index + taps[TAP_FIELDS * tap + FLAT_INDEX], argmax)
            store(output, row * channel_count + channel, largest, remaining)
            store(argmax_indices, row * channel_count + channel, argmax, remaining)
        position += 1
        if position == window_count:
            sample += 1
            position = 0


@kernel
def _sum_pool_rows(
    start: int,
    stop: int,
    input: Pointer,
    output: Pointer,
    windows: Pointer,
    taps: Pointer,
    scales: Pointer,
    window_count: int,
    row_count: int,
    channel_count: int,
    sample_stride: int,
) -> None:
    sample, position = divmod(start * ROWS_PER_TASK, window_count)
    for row in range(start * ROWS_PER_TASK, min(stop * ROWS_PER_TASK, row_count)):
        window = offset(windows, WINDOW_FIELDS * position)
        origin = offset(input, sample * sample_stride + window[OFFSET])
        for channel in range(0, channel_count, LANES):
            remaining = channel_count - channel
            total = full(input, 0, LANES)
            for tap in range(window[TAP_START], window[TAP_STOP]):
                index = taps[TAP_FIELDS * tap + OFFSET] + channel
                total = total + load(origin, index, LANES, remaining)
            store(output, row * channel_count + channel, total * scales[position], remaining)
        position += 1
        if position == window_count:
            sample += 1
            position = 0


@kernel
def _scatter_to_windows(
    start: int,
    stop: int,
    input_gradient: Pointer,
    output_gradient: Pointer,
    windows: Pointer,
    taps: Pointer,
    scales: Pointer,
    window_count: int,
    row_count: int,
    channel_count: int,
    sample_stride: int,
) -> None:
    """A task is one sample, because windows may overlap."""
    for sample in range(start, stop):
        for position in range(window_count):
            window = offset(windows, WINDOW_FIELDS * position)
            row = offset(output_gradient, (sample * window_count + position) * channel_count)
            origin = offset(input_gradient, sample * sample_stride + window[OFFSET])
            for channel in range(0, channel_count, LANES):
                remaining = channel_count - channel
                term = load(row, channel, LANES, remaining) * scales[position]
                for tap in range(window[TAP_START], window[TAP_STOP]):
                    index = taps[TAP_FIELDS * tap + OFFSET] + channel
                    store(origin, index, load(origin, index, LANES, remaining) + term, remaining)


@kernel
def _transfer_samples(
    start: int,
    stop: int,
    images: Pointer,
    pooled: Pointer,
    argmax_indices: Pointer,
    image_size: int,
    window_count: int,
    channel_count: int,
    scatter: bool,
) -> None:
    """Scatter-add `pooled` into zeroed `images` at `argmax_indices`, or gather it from there."""
    for sample in range(start, stop):
        image = offset(images, sample * image_size * channel_count)
        for index in range(image_size * channel_count if scatter else 0):
            image[index] = 0
        for row in range(sample * window_count, (sample + 1) * window_count):
            values = offset(pooled, row * channel_count)
            positions = offset(argmax_indices, row * channel_count)
            for channel in range(channel_count):
                is_valid = np.uint64(positions[channel]) < np.uint64(image_size)
                index = positions[channel] * channel_count + channel
                if not scatter:
                    values[channel] = image[index] if is_valid else 0
                elif is_valid:
                    image[index] += values[channel]


def _launch_over_windows(
    function: Callable[..., None],
    axes: tuple[Windows, ...],
    images: np.ndarray,
    *pooled_arrays: np.ndarray,
    task_per_sample: bool = False,
) -> None:
    strides = get_element_strides(images)
    batch_size, channel_count = images.shape[:2]
    windows, taps, scales = _build_tables(axes, strides[2:])
    row_count = batch_size * len(windows)
    lanes = VECTOR_BYTES // images.itemsize
    tap_count = int(windows[-1, TAP_STOP] - windows[-1, TAP_START])
    function(
        batch_size if task_per_sample else ceil_divide(row_count, ROWS_PER_TASK),
        4 * row_count * ceil_divide(channel_count, lanes) * (tap_count + 1),
        images,
        *pooled_arrays,
        windows,
        taps,
        scales,
        len(windows),
        row_count,
        channel_count,
        strides[0],
        LANES=lanes,
    )


def choose_pooling_order(like: np.ndarray) -> Shape:
    return get_channels_last_order(like.ndim)


def max_pool(
    out: np.ndarray, argmax_indices: np.ndarray, input: np.ndarray, windows: tuple[Windows, ...]
) -> None:
    input = to_contiguous_channels(input)
    _launch_over_windows(_max_pool_rows, windows, input, out, argmax_indices)


def sum_pool(out: np.ndarray, input: np.ndarray, windows: tuple[Windows, ...]) -> None:
    _launch_over_windows(_sum_pool_rows, windows, to_contiguous_channels(input), out)


def sum_pool_backward(out: np.ndarray, gradient: np.ndarray, windows: tuple[Windows, ...]) -> None:
    fill(out, 0.0)
    gradient = to_channels_last(gradient)
    _launch_over_windows(_scatter_to_windows, windows, out, gradient, task_per_sample=True)


def _transfer_at_argmax(
    images: np.ndarray, pooled: np.ndarray, argmax_indices: np.ndarray, scatter: bool
) -> None:
    _transfer_samples(
        len(images),
        4 * pooled.size,
        images,
        pooled,
        to_channels_last(argmax_indices),
        math.prod(images.shape[2:]),
        math.prod(argmax_indices.shape[2:]),
        images.shape[1],
        scatter,
    )


def scatter_to_argmax(out: np.ndarray, values: np.ndarray, argmax_indices: np.ndarray) -> None:
    _transfer_at_argmax(out, to_channels_last(values), argmax_indices, scatter=True)


def gather_at_argmax(out: np.ndarray, input: np.ndarray, argmax_indices: np.ndarray) -> None:
    _transfer_at_argmax(to_channels_last(input), out, argmax_indices, scatter=False)
