"""Bounding the rounding error of Winograd convolution.

The transforms mix all elements of a patch, so the error of each result is proportional to the
largest element of its patch, whereas that of a direct sum depends on its own window only. There
are two remedies, both driven by a map of each pixel's magnitude, its maximum over the channels:

- `repair_outputs` recomputes the pixels whose window is much smaller than their patch.
- `flag_outliers` requests a direct convolution where the damage is not local: for outliers among
  the weights, and for the weight gradient, which sums over all patches.
"""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic

from optim.runtime import Shape, empty
from optim.runtime.arrays import get_element_strides
from optim.runtime.cpu.atomics import Pointer, offset
from optim.runtime.cpu.compiler import inline
from optim.runtime.cpu.instructions import INT32, Intrinsic, constant_vector, define_intrinsic
from optim.runtime.cpu.launch import kernel
from optim.runtime.cpu.target import VECTOR_BYTES
from optim.runtime.cpu.vectors import (
    Register,
    Vector,
    absolute,
    full,
    keep_rolled,
    load,
    maximum,
    minimum,
    multiply_add,
    reduce_max,
    reduce_sum,
    registers,
    store,
    where,
)

from ..arrays import fill
from .epilogue import UNBOUNDED, Epilogue, clamp_vector
from .layout import ceil_divide
from .winograd_transforms import OUTPUT_SPAN

# By kernel width, the largest accepted ratio of a patch's magnitude to a window's.
MAX_PATCH_RATIO = {3: 256.0, 5: 128.0}

# The results are checked in tiles of TILE x TILE pixels, aligned with the patches. The source
# pixels that can affect one tile form its region, a square of at most MAX_REGION pixels a side.
TILE = OUTPUT_SPAN
MAX_REGION = 2 * TILE

# Compile-time constants that each launch sets. WIDE_LANES spans several registers, so that
# independent instructions hide each other's latency.
LANES = WIDE_LANES = GROUP_SIZE = WIDTH = REGION = 0


class OutlierRule(NamedTuple):
    """There is an outlier if over `fraction` of the nonzero values are below maximum / `ratio`."""

    ratio: float
    fraction: float


# The fraction is high because trained networks can have many weights that decayed to almost zero.
WEIGHT_OUTLIER_RULE = OutlierRule(ratio=512.0, fraction=0.75)


def get_pixel_outlier_rule(position_count: int, kernel_width: int) -> OutlierRule:
    """The rule for a weight gradient, whose size grows as the root of its number of terms."""
    ratio = MAX_PATCH_RATIO[kernel_width] * max(1.0, math.sqrt(position_count) / 8)
    return OutlierRule(ratio, fraction=0.125)


@intrinsic(prefer_literal=True)
def _reduce_max_each(typing: Context, vectors: types.CPointer, count: types.Literal) -> Intrinsic:
    """A vector of the largest lane of each of `count` registers. They share their shuffles."""
    result_lanes = count.literal_value

    def emit(builder: ir.IRBuilder, pointer: ir.Value, _: ir.Value) -> ir.Value:
        def reduce_adjacent_lanes(a: ir.Value, b: ir.Value, lanes: int) -> ir.Value:
            even, odd = (
                builder.shuffle_vector(a, b, constant_vector(INT32, range(first, 2 * lanes, 2)))
                for first in (0, 1)
            )
            return builder.select(builder.fcmp_ordered(">", even, odd), even, odd)

        values = [Register.load(builder, pointer, index).value for index in range(result_lanes)]
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [reduce_adjacent_lanes(a, b, a.type.count) for a, b in pairs]
        (result,) = values
        while result.type.count > result_lanes:
            result = reduce_adjacent_lanes(result, result, result.type.count // 2)
        return cgutils.pack_array(builder, [result])

    return define_intrinsic(Vector(vectors.dtype.dtype, 1, result_lanes)(vectors, count), emit)


@kernel
def _measure_rows(
    start: int,
    stop: int,
    image: Pointer,
    magnitudes: Pointer,
    row_edges: Pointer,
    channel_count: int,
    height: int,
    width: int,
    sample_stride: int,
    row_stride: int,
    column_stride: int,
    map_sample_stride: int,
    map_row_stride: int,
) -> None:
    zero = full(image, 0, LANES)
    largest = registers(zero, GROUP_SIZE)
    sample, row = divmod(row_edges[start], height)
    for _ in range(row_edges[start], row_edges[stop]):
        map_row = offset(magnitudes, sample * map_sample_stride + row * map_row_stride)
        image_row = offset(image, sample * sample_stride + row * row_stride)
        for column in range(0, width, GROUP_SIZE):
            for i in range(GROUP_SIZE):
                largest[i] = zero
            for channel in range(0, channel_count, LANES):
                keep_rolled()
                for i in range(GROUP_SIZE):  # pixels after the last one repeat it
                    pixel = offset(image_row, min(column + i, width - 1) * column_stride)
                    values = load(pixel, channel, LANES, channel_count - channel)
                    largest[i] = maximum(largest[i], absolute(values))
            store(map_row, column, _reduce_max_each(largest, GROUP_SIZE), width - column)
        row += 1
        if row == height:
            sample += 1
            row = 0


def measure_pixels(magnitudes: np.ndarray, image: np.ndarray, row_edges: np.ndarray) -> None:
    """Fill `magnitudes` (N, H, W) with the largest absolute value of each pixel of `image`.

    The channels of `image` are contiguous. Task i handles the rows from `row_edges[i]` to
    `row_edges[i + 1]`, counted across samples.
    """
    sample_stride, _, row_stride, column_stride = get_element_strides(image)
    lanes = VECTOR_BYTES // image.itemsize
    _measure_rows(
        len(row_edges) - 1,
        0,
        image,
        magnitudes,
        row_edges,
        *image.shape[1:],
        sample_stride,
        row_stride,
        column_stride,
        *get_element_strides(magnitudes)[:2],
        LANES=lanes,
        GROUP_SIZE=min(lanes, 8),
    )


@kernel
def _flag_groups(
    start: int,
    stop: int,
    groups: Pointer,
    flags: Pointer,
    size: int,
    ratio: float,
    fraction: float,
) -> None:
    zero = full(groups, 0, WIDE_LANES)
    for group in range(start, stop):
        values = offset(groups, group * size)
        largest = zero
        for index in range(0, size, WIDE_LANES):
            remaining = min(size - index, WIDE_LANES)
            largest = maximum(absolute(load(values, index, WIDE_LANES, remaining)), largest)
        threshold = reduce_max(largest) / ratio
        # Each small value adds 1 - fraction, and each other nonzero value subtracts fraction.
        excess = zero
        for index in range(0, size, WIDE_LANES):
            remaining = min(size - index, WIDE_LANES)
            magnitude = absolute(load(values, index, WIDE_LANES, remaining))
            small_score = where(magnitude > 0, 1 - fraction, zero)
            excess = excess + where(magnitude > threshold, -fraction, small_score)
        flags[group] = np.inf if reduce_sum(excess) > 0 else 0


def flag_outliers(flags: np.ndarray, values: np.ndarray, rule: OutlierRule) -> None:
    """Split contiguous `values` into one group per flag: infinity if it has an outlier, else 0."""
    wide_lanes = 2 * VECTOR_BYTES // values.itemsize
    size = values.size // len(flags)
    _flag_groups(len(flags), values.size // 4, values, flags, size, *rule, WIDE_LANES=wide_lanes)


class TileGrid(NamedTuple):
    """How the tiles of a result line up with the zero-padded magnitude map of its source.

    The region of the tile (i, j) starts at (TILE * i, TILE * j) in the map. The pairs below are
    (row, column).
    """

    tile_counts: Shape
    source_origin: Shape  # the position of the source's first pixel in the map
    result_origin: Shape  # the position of the result's first pixel in the grid of tiles
    region: int

    @classmethod
    def create(
        cls, result_size: Shape, padding: Shape, kernel_width: int, transposed: bool
    ) -> TileGrid:
        """`padding` is the convolution's padding before the first row and the first column."""
        # If transposed, a tile of the padded input accumulates its patch and the preceding ones.
        source_origin = (TILE, TILE) if transposed else padding
        result_origin = padding if transposed else (0, 0)
        region = MAX_REGION if transposed else TILE + kernel_width - 1
        extents = zip(result_size, result_origin, strict=True)
        tile_counts = tuple(ceil_divide(origin + size, TILE) for size, origin in extents)
        return cls(tile_counts, source_origin, result_origin, region)

    def allocate_map(self, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a map of zeros, and the view of it that corresponds to `source`."""
        top, left = self.source_origin
        height, width = source.shape[2:]
        # Padding that exceeds the kernel leaves source pixels beyond the last region.
        map_height = max(TILE * self.tile_counts[0] + TILE, top + height)
        map_width = max(TILE * self.tile_counts[1] + TILE, left + width)
        magnitudes = fill(empty((len(source), map_height, map_width), source), 0.0)
        return magnitudes, magnitudes[:, top : top + height, left : left + width]


@inline
def _find_square_maximum(origin: Pointer, row_stride: int, size: int) -> float:
    largest = full(origin, 0, MAX_REGION)
    for row in range(size):
        largest = maximum(load(origin, row * row_stride, MAX_REGION, size), largest)
    return reduce_max(largest)


@inline
def _find_smallest_window(first_window: Pointer, row_stride: int, width: int) -> float:
    """The minimum, over the windows of a tile, of the largest magnitude in the window."""
    smallest = full(first_window, np.inf, TILE)
    for row in range(TILE):
        windows = full(first_window, 0, TILE)
        for i in range(width):
            for j in range(width):
                taps = load(first_window, (row + i) * row_stride + j, TILE, TILE)
                windows = maximum(taps, windows)
        smallest = minimum(windows, smallest)
    return -reduce_max(smallest * -1)


@inline
def _has_small_window(first_window: Pointer, row_stride: int, width: int, threshold: float) -> bool:
    # Every window of a tile contains one of the four pixels at its center, so most tiles end here.
    upper = offset(first_window, (TILE + width - 3) // 2 * (row_stride + 1))
    lower = offset(upper, row_stride)
    if min(upper[0], upper[1], lower[0], lower[1]) >= threshold:
        return False
    return _find_smallest_window(first_window, row_stride, width) < threshold


@kernel
def _repair_tile_rows(
    start: int,
    stop: int,
    result: Pointer,
    source: Pointer,
    magnitudes: Pointer,
    weights: Pointer,
    bias: Pointer,
    addend: Pointer,
    has_addend: bool,
    low: float,
    high: float,
    min_fraction: float,
    tile_row_count: int,
    tile_column_count: int,
    source_top: int,
    source_left: int,
    result_top: int,
    result_left: int,
    channel_count: int,
    filter_count: int,
    height: int,
    width: int,
    result_sample_stride: int,
    result_row_stride: int,
    result_column_stride: int,
    source_sample_stride: int,
    source_row_stride: int,
    source_column_stride: int,
    map_sample_stride: int,
    map_row_stride: int,
    weight_row_stride: int,
    weight_column_stride: int,
    weight_channel_stride: int,
) -> None:
    margin = REGION - TILE - WIDTH + 1  # from the start of a region to its first window
    for task in range(start, stop):
        sample, tile_row = divmod(task, tile_row_count)
        sample_map = offset(magnitudes, sample * map_sample_stride)
        top = TILE * tile_row
        for left in range(0, TILE * tile_column_count, TILE):
            region = offset(sample_map, top * map_row_stride + left)
            threshold = _find_square_maximum(region, map_row_stride, REGION) * min_fraction
            first_window = offset(region, margin * (map_row_stride + 1))
            if not _has_small_window(first_window, map_row_stride, WIDTH, threshold):
                continue
            for index in range(TILE * TILE):
                row = top + index // TILE
                column = left + index % TILE
                if not (0 <= row - result_top < height and 0 <= column - result_left < width):
                    continue
                window = offset(sample_map, (row + margin) * map_row_stride + column + margin)
                if _find_square_maximum(window, map_row_stride, WIDTH) >= threshold:
                    continue
                source_offset = (
                    sample * source_sample_stride
                    + (row + margin - source_top) * source_row_stride
                    + (column + margin - source_left) * source_column_stride
                )
                result_offset = (
                    sample * result_sample_stride
                    + (row - result_top) * result_row_stride
                    + (column - result_left) * result_column_stride
                )
                for first in range(0, filter_count, WIDE_LANES):
                    remaining = filter_count - first
                    total = full(bias, 0, WIDE_LANES)
                    for tap in range(WIDTH * WIDTH):
                        keep_rolled()
                        i, j = divmod(tap, WIDTH)
                        if window[i * map_row_stride + j] == 0:  # this includes the padding
                            continue
                        pixel = source_offset + i * source_row_stride + j * source_column_stride
                        tap_offset = i * weight_row_stride + j * weight_column_stride + first
                        for channel in range(channel_count):
                            keep_rolled()
                            weight_offset = tap_offset + channel * weight_channel_stride
                            factors = load(weights, weight_offset, WIDE_LANES, remaining)
                            total = multiply_add(source[pixel + channel], factors, total)
                    total = total + load(bias, first, WIDE_LANES, remaining)
                    if has_addend:
                        total = total + load(addend, result_offset + first, WIDE_LANES, remaining)
                    total = clamp_vector(total, result, (low, high), WIDE_LANES)
                    store(result, result_offset + first, total, remaining)


def repair_outputs(
    result: np.ndarray,
    source: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    magnitudes: np.ndarray,
    grid: TileGrid,
    epilogue: Epilogue,
) -> None:
    """Recompute, as direct sums, the pixels of `result` whose window is small within its region.

    A window of zeros thus gives exactly `bias`. `weights` is (width, width, source channels,
    result channels), contiguous along its last axis. `magnitudes` is from `grid.allocate_map`.
    """
    width = len(weights)
    task_count = len(result) * grid.tile_counts[0]
    result_strides = get_element_strides(result)
    source_strides = get_element_strides(source)
    _repair_tile_rows(
        task_count,
        40 * task_count * grid.tile_counts[1],
        result,
        source,
        magnitudes,
        weights,
        bias,
        result if epilogue.addend is None else epilogue.addend,
        epilogue.addend is not None,
        *(epilogue.bounds or UNBOUNDED),
        1 / MAX_PATCH_RATIO[width],
        *grid.tile_counts,
        *grid.source_origin,
        *grid.result_origin,
        source.shape[1],
        *result.shape[1:],
        result_strides[0],
        *result_strides[2:],
        source_strides[0],
        *source_strides[2:],
        *get_element_strides(magnitudes)[:2],
        *get_element_strides(weights)[:3],
        WIDE_LANES=4 * VECTOR_BYTES // result.itemsize,
        WIDTH=width,
        REGION=grid.region,
    )
