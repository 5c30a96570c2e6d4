"""Convolution with one filter per channel, on channels-last memory and vectorized over channels.

`taps` lists the elements of each distinct window. Windows omit the padding, so the input is not
copied. Each row of `groups` has a few result positions with the same taps, which share their loads
of the weights. The input gradient is the same sum with other tables.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from optim.runtime import Shape, empty
from optim.runtime.arrays import get_dense_strides, get_element_strides
from optim.runtime.caches import cache_plans, record_plan_size
from optim.runtime.cpu.atomics import Pointer, offset
from optim.runtime.cpu.compiler import inline
from optim.runtime.cpu.launch import is_tile, kernel
from optim.runtime.cpu.target import VECTOR_BYTES
from optim.runtime.cpu.vectors import keep_rolled, load, multiply_add, registers, store

from ..arrays import add_scaled, constant, contiguous, fill, reduce_sum
from ..constants import prepare_weight
from ..geometry import ConvolutionGeometry
from .epilogue import NO_EPILOGUE, UNBOUNDED, Bounds, Epilogue, apply_epilogue, clamp_vector
from .layout import ceil_divide, to_channels_last, to_contiguous_channels

GROUP_SIZE = 4
TAP_START, TAP_STOP, POSITION_COUNT, ORIGINS = range(4)  # the fields of a group
RESULT_OFFSETS = ORIGINS + GROUP_SIZE
GROUP_FIELDS = RESULT_OFFSETS + GROUP_SIZE
SOURCE_OFFSET, WEIGHT_OFFSET = range(2)
TAP_FIELDS = 2

MIN_CHANNEL_COUNT = 8  # with fewer, vectors along the width are faster; see depthwise_planar.py
GROUPS_PER_TASK = 8
MAX_PARTIAL_SUM_COUNT = 32
LANES = 0  # a compile-time constant that each launch sets


def is_depthwise(weight_shape: Shape, geometry: ConvolutionGeometry) -> bool:
    return weight_shape[:2] == (geometry.groups, 1)


def has_channel_vectors(image: np.ndarray) -> bool:
    return image.shape[1] >= MIN_CHANNEL_COUNT and image.strides[1] == image.itemsize


def _find_sources(
    sizes: tuple[int, int, int], stride: int, dilation: int, padding: int, transposed: bool
) -> np.ndarray:
    """Along one axis, the source index for each result index and kernel index; -1 if outside."""
    result_size, source_size, kernel_size = sizes
    result, tap = np.ix_(range(result_size), range(kernel_size))
    if transposed:
        sources, remainders = np.divmod(result + padding - tap * dilation, stride)
        sources[remainders != 0] = -1
    else:
        sources = result * stride + tap * dilation - padding
    return np.where((sources >= 0) & (sources < source_size), sources, -1)


@cache_plans
def _build_tables(
    result_size: Shape,
    source_size: Shape,
    source_strides: Shape,
    weight_shape: Shape,
    geometry: ConvolutionGeometry,
    transposed: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """`groups` and `taps` for one sample, and for a weight that is packed as (*kernel, C)."""
    channel_count, _, *kernel_size = weight_shape
    rank = len(kernel_size)
    weight_strides = get_dense_strides(tuple(kernel_size), range(rank), channel_count)
    origins, class_indices, classes = [], [], []
    for axis, sizes in enumerate(zip(result_size, source_size, kernel_size, strict=True)):
        steps = geometry.stride[axis], geometry.dilation[axis], geometry.padding[axis][0]
        sources = _find_sources(sizes, *steps, transposed)
        origin = sources.max(1)
        distances = np.where(sources < 0, -1, origin[:, None] - sources)
        distinct_rows, indices = np.unique(distances, axis=0, return_inverse=True)
        origins.append(origin * source_strides[axis])
        class_indices.append(indices)
        field_strides = -source_strides[axis], weight_strides[axis]
        classes.append(
            [
                np.stack([row, np.arange(len(row))], 1)[row >= 0] * field_strides
                for row in distinct_rows
            ]
        )
    tap_lists = list(map(_combine_axes, itertools.product(*classes)))
    tap_edges = np.cumsum([0, *map(len, tap_lists)])
    index = np.ravel_multi_index(np.ix_(*class_indices), tuple(map(len, classes)))
    positions, counts = _group_positions(index.ravel())
    tap_list = index.ravel()[positions[:, 0]]
    group_origins = np.ravel(sum(np.ix_(*origins)))[positions]
    fields = tap_edges[tap_list], tap_edges[tap_list + 1], counts
    groups = np.column_stack([*fields, group_origins, positions * channel_count])
    taps = np.concatenate(tap_lists)
    record_plan_size(groups.nbytes + taps.nbytes)
    return np.ascontiguousarray(groups), np.ascontiguousarray(taps)


def _group_positions(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups of GROUP_SIZE indices with equal labels, and how many of each are not padding."""
    order = np.argsort(labels, kind="stable")
    sorted_labels = labels[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels)
    starts = np.flatnonzero(ranks % GROUP_SIZE == 0)
    counts = np.diff(starts, append=len(order))
    positions = order[starts[:, None] + np.minimum(np.arange(GROUP_SIZE), counts[:, None] - 1)]
    memory_order = np.argsort(positions[:, 0])
    return positions[memory_order], counts[memory_order]


def _combine_axes(axis_taps: tuple[np.ndarray, ...]) -> np.ndarray:
    """The sum of one tap per axis, for each combination."""
    taps = np.zeros((1, TAP_FIELDS), np.int64)
    for other in axis_taps:
        taps = (taps[:, None] + other).reshape(-1, TAP_FIELDS)
    return taps


@inline
def _sum_taps(
    operands: tuple[Pointer, ...], group: Pointer, bounds: Bounds, count: int, lanes: int
) -> None:
    """Compute `count` channels of a group. Its padding repeats the last position."""
    out, source, weights, bias, taps = operands
    totals = registers(load(bias, 0, lanes, count), GROUP_SIZE)
    for index in range(group[TAP_START], group[TAP_STOP]):
        tap = offset(taps, TAP_FIELDS * index)
        weight = load(weights, tap[WEIGHT_OFFSET], lanes, count)
        for i in range(GROUP_SIZE):
            value = load(offset(source, group[ORIGINS + i]), tap[SOURCE_OFFSET], lanes, count)
            totals[i] = multiply_add(value, weight, totals[i])
        keep_rolled()
    for i in range(GROUP_SIZE):
        store(out, group[RESULT_OFFSETS + i], clamp_vector(totals[i], out, bounds, lanes), count)


@kernel
def _convolve_groups(
    start: int,
    stop: int,
    out: Pointer,
    source: Pointer,
    weights: Pointer,
    bias: Pointer,
    groups: Pointer,
    taps: Pointer,
    group_count: int,
    total_count: int,
    channel_count: int,
    source_stride: int,
    result_stride: int,
    low: float,
    high: float,
) -> None:
    sample, position = divmod(start * GROUPS_PER_TASK, group_count)
    for _ in range(start * GROUPS_PER_TASK, min(stop * GROUPS_PER_TASK, total_count)):
        group = offset(groups, GROUP_FIELDS * position)
        for channel in range(0, channel_count, LANES):
            operands = (
                offset(out, sample * result_stride + channel),
                offset(source, sample * source_stride + channel),
                offset(weights, channel),
                offset(bias, channel),
                taps,
            )
            if channel + LANES <= channel_count:  # needs no masks
                _sum_taps(operands, group, (low, high), LANES, LANES)
            else:
                _sum_taps(operands, group, (low, high), channel_count - channel, LANES)
        position += 1
        if position == group_count:
            sample += 1
            position = 0


@inline
def _add_tap_products(
    operands: tuple[Pointer, ...], group: Pointer, position_count: int, count: int, lanes: int
) -> None:
    sums, input, gradient, taps = operands
    gradients = registers(load(gradient, 0, lanes, 0), GROUP_SIZE)
    for i in range(GROUP_SIZE):
        gradients[i] = load(gradient, group[RESULT_OFFSETS + i], lanes, count)
    for index in range(group[TAP_START], group[TAP_STOP]):
        tap = offset(taps, TAP_FIELDS * index)
        total = load(sums, tap[WEIGHT_OFFSET], lanes, count)
        for i in range(GROUP_SIZE):
            if i < position_count:
                value = load(offset(input, group[ORIGINS + i]), tap[SOURCE_OFFSET], lanes, count)
                total = multiply_add(value, gradients[i], total)
        store(sums, tap[WEIGHT_OFFSET], total, count)
        keep_rolled()


@kernel
def _accumulate_groups(
    start: int,
    stop: int,
    partial_sums: Pointer,
    input: Pointer,
    gradient: Pointer,
    groups: Pointer,
    taps: Pointer,
    group_count: int,
    total_count: int,
    channel_count: int,
    source_stride: int,
    result_stride: int,
    groups_per_task: int,
    weight_size: int,
) -> None:
    """Each task adds the weight gradient of its groups to its own partial sum."""
    sample, position = divmod(start * groups_per_task, group_count)
    for task in range(start, stop):
        for _ in range(task * groups_per_task, min((task + 1) * groups_per_task, total_count)):
            group = offset(groups, GROUP_FIELDS * position)
            for channel in range(0, channel_count, LANES):
                operands = (
                    offset(partial_sums, task * weight_size + channel),
                    offset(input, sample * source_stride + channel),
                    offset(gradient, sample * result_stride + channel),
                    taps,
                )
                count = channel_count - channel
                if count >= LANES and group[POSITION_COUNT] == GROUP_SIZE:
                    _add_tap_products(operands, group, GROUP_SIZE, LANES, LANES)
                else:
                    _add_tap_products(operands, group, group[POSITION_COUNT], count, LANES)
            position += 1
            if position == group_count:
                sample += 1
                position = 0


class _Windows(NamedTuple):
    """The arguments that both kernels have in common."""

    groups: np.ndarray
    taps: np.ndarray
    group_count: int  # in one sample
    total_count: int
    channel_count: int
    source_stride: int  # from sample to sample
    result_stride: int


def _describe_windows(
    result: np.ndarray,
    source: np.ndarray,
    weight_shape: Shape,
    geometry: ConvolutionGeometry,
    transposed: bool,
) -> _Windows:
    sample_stride, _, *strides = get_element_strides(source)
    groups, taps = _build_tables(
        result.shape[2:], source.shape[2:], tuple(strides), weight_shape, geometry, transposed
    )
    counts = len(groups), len(result) * len(groups), result.shape[1]
    return _Windows(groups, taps, *counts, sample_stride, result[0].size)


def _estimate_work(result: np.ndarray, weight_shape: Shape) -> int:
    return 2 * result.nbytes * math.prod(weight_shape[2:]) // VECTOR_BYTES


def pack_weights(weight: np.ndarray) -> np.ndarray:
    """`weight` as (*kernel, C), so that each tap is contiguous."""
    return contiguous(np.moveaxis(weight[:, 0], 0, -1))


def convolve(
    out: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: ConvolutionGeometry,
    epilogue: Epilogue = NO_EPILOGUE,
    transposed: bool = False,
) -> None:
    """Fill the channels-last `out`: with the output, or if `transposed` the input gradient."""
    source = to_contiguous_channels(source)
    bounds = epilogue.bounds if epilogue.addend is None else None
    windows = _describe_windows(out, source, weight.shape, geometry, transposed)
    _convolve_groups(
        ceil_divide(windows.total_count, GROUPS_PER_TASK),
        _estimate_work(out, weight.shape),
        out,
        source,
        prepare_weight(pack_weights, weight),
        constant(np.zeros(len(weight)), out) if bias is None else contiguous(bias),
        *windows,
        *(bounds or UNBOUNDED),
        LANES=2 * VECTOR_BYTES // out.itemsize,
    )
    if epilogue.addend is not None:
        apply_epilogue(out, epilogue)


def accumulate_weight_gradient(
    out: np.ndarray,
    input: np.ndarray,
    gradient: np.ndarray,
    geometry: ConvolutionGeometry,
    scale: float,
) -> None:
    gradient = to_channels_last(gradient)
    windows = _describe_windows(gradient, input, out.shape, geometry, False)
    max_task_count = 1 if is_tile() else MAX_PARTIAL_SUM_COUNT
    groups_per_task = max(GROUPS_PER_TASK, ceil_divide(windows.total_count, max_task_count))
    task_count = ceil_divide(windows.total_count, groups_per_task)
    destination = np.moveaxis(out[:, 0], 0, -1)
    partial_sums = fill(empty((task_count, *destination.shape), out), 0.0)
    _accumulate_groups(
        task_count,
        _estimate_work(gradient, out.shape),
        partial_sums,
        input,
        gradient,
        *windows,
        groups_per_task,
        out.size,
        LANES=2 * VECTOR_BYTES // out.itemsize,
    )
    add_scaled(destination, reduce_sum(partial_sums, 0)[0], scale)
