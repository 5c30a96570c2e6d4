"""3 x 3 and 5 x 5 convolution with a quarter to a sixth of the multiplications.

Patches and filters are transformed to 36 or 64 points, where convolution is one matrix product per
point (Lavin and Gray, 2016). The patches are transformed, multiplied and transformed back a few
dozen at a time, so that the transformed data stays in the cache; see winograd_schedule.py.

The transforms spread a NaN, an infinity or an outlier's rounding error over a patch; see
winograd_accuracy.py. Each function returns a checksum, and if that is not finite, the caller must
compute the result again with a direct convolution.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from optim.runtime import Shape, empty
from optim.runtime.arrays import get_element_strides
from optim.runtime.caches import cache_plans
from optim.runtime.cpu.launch import get_thread_count, is_tile
from optim.runtime.cpu.target import VECTOR_BYTES

from ..arrays import add, constant, contiguous, copy, fill, reduce_sum
from ..constants import prepare_weight
from ..geometry import ConvolutionGeometry
from .epilogue import NO_EPILOGUE, UNBOUNDED, Epilogue
from .gemm_blocks import COPY_ROWS, IN_PLACE
from .gemm_plan import (
    GemmPlan,
    estimate_row_cost,
    get_panel_width,
    pack_panels,
)
from .layout import ROW_ALIGNMENT, align_row_length, ceil_divide, to_contiguous_channels
from .matrices import matmul
from .winograd_accuracy import (
    WEIGHT_OUTLIER_RULE,
    TileGrid,
    flag_outliers,
    get_pixel_outlier_rule,
    measure_pixels,
    repair_outputs,
)
from .winograd_schedule import (
    Layout,
    PatchTable,
    PrivateSchedule,
    Schedule,
    SharedSchedule,
    get_patch_grid,
    get_span,
)
from .winograd_transforms import (
    FROM_INPUT,
    FROM_OUTPUT,
    TO_INPUT,
    TO_OUTPUT,
    build_filter_transform,
)

PATCHES_PER_ROUND = 24  # of one thread, whose cache they fit in
PATCHES_PER_SHARED_ROUND = 64
MIN_LARGE_FILTER_BYTES = 512 << 10  # when transformed; they then take much of a thread's cache
MAX_TRANSFORMED_FILTER_BYTES = 10 << 20  # more would not stay in the last-level cache
SPLIT_COUNT = 16  # partial sums of a small weight gradient
MAX_PARTIAL_SUM_BYTES = 160 << 10  # in one split


def estimate_cost(
    weight_shape: Shape,
    output_shape: Shape,
    geometry: ConvolutionGeometry,
    itemsize: int,
    has_constant_weight: bool = False,
) -> float:
    """The vector instruction count plus a margin; infinity if the algorithm does not apply."""
    if not geometry.has_unit_steps() or weight_shape[2:] not in ((3, 3), (5, 5)):
        return math.inf
    filter_count, channel_count, width, _ = weight_shape
    point_count = get_span(width) ** 2
    if point_count * filter_count * channel_count * itemsize > MAX_TRANSFORMED_FILTER_BYTES:
        return math.inf
    lanes = VECTOR_BYTES // itemsize
    product_cost = (channel_count + 6) * estimate_row_cost(filter_count, itemsize)
    vector_count = ceil_divide(channel_count, lanes) + ceil_divide(filter_count, lanes)
    patch_cost = product_cost + (width + 4) * vector_count
    filter_cost = (
        filter_count * channel_count / lanes * (10 if has_constant_weight else width * width + 30)
        + 1000
    )
    patch_count = math.prod(get_patch_grid(output_shape))
    return 1.15 * point_count * (patch_count * patch_cost + filter_cost)


def _get_layout(image: np.ndarray) -> Layout:
    return image.shape, get_element_strides(image)


def _get_leading_padding(geometry: ConvolutionGeometry) -> Shape:
    return tuple(before for before, _ in geometry.padding)


@functools.lru_cache(16)
def _get_filter_transform(kernel_width: int, dtype: np.dtype, copies: int = 1) -> np.ndarray:
    return np.tile(build_filter_transform(get_span(kernel_width)), (copies, 1)).astype(dtype)


class _ConvolutionPlan(NamedTuple):
    source: PatchTable
    result: PatchTable
    gemm: GemmPlan
    tile_grid: TileGrid


@cache_plans
def _plan_convolution(
    source_layout: Layout,
    result_layout: Layout,
    kernel_width: int,
    padding: Shape,
    transposed: bool,
    itemsize: int,
    thread_count: int,
) -> _ConvolutionPlan:
    """No choice here affects the order of summation."""
    source_shape = source_layout[0]
    result_shape = result_layout[0]
    channel_counts = source_shape[1], result_shape[1]
    filter_nbytes = get_span(kernel_width) ** 2 * math.prod(channel_counts) * itemsize
    has_large_filters = filter_nbytes >= MIN_LARGE_FILTER_BYTES
    patch_count = math.prod(get_patch_grid(result_shape))
    has_few_patches = patch_count <= min(channel_counts)
    schedule: Schedule
    if has_large_filters and has_few_patches and thread_count > 1 and not transposed:
        schedule = SharedSchedule(kernel_width, result_shape, PATCHES_PER_SHARED_ROUND)
        source_strides, result_strides = map(schedule.get_point_major_strides, channel_counts)
    else:
        schedule = PrivateSchedule(
            kernel_width,
            output_shape=source_shape if transposed else result_shape,
            task_count=2 * thread_count if thread_count > 1 else 1,
            round_size=PATCHES_PER_ROUND * (2 if has_large_filters else 1),
            align_to_samples=transposed,  # the patches of a sample overlap
        )
        source_strides = result_strides = schedule.get_patch_major_strides(max(channel_counts))
    source = PatchTable(schedule, source_layout, (0, 0) if transposed else padding, source_strides)
    result = PatchTable(schedule, result_layout, padding if transposed else (0, 0), result_strides)
    gemm = _plan_point_products(source, result, itemsize, prefetches=has_large_filters)
    tile_grid = TileGrid.create(result_shape[2:], padding, kernel_width, transposed)
    return _ConvolutionPlan(source, result, gemm, tile_grid)


def _plan_point_products(
    source: PatchTable, result: PatchTable, itemsize: int, prefetches: bool
) -> GemmPlan:
    """`b` is the filters' points, each of which is packed panel by panel."""
    schedule = source.schedule
    patch = np.arange(schedule.round_sizes.max())
    panel_width = get_panel_width(result.row_length, itemsize)
    gemm = GemmPlan(
        a_rows=patch * source.patch_stride,
        a_depths=np.arange(source.channel_count),
        out_rows=patch * result.patch_stride,
        b_stride=panel_width,
        itemsize=itemsize,
    )
    round_index, point, column, column_count = schedule.index_blocks(result.row_length, itemsize)
    a = source.round_offsets[round_index] + point * source.point_stride
    b = (point * len(column) * panel_width + column) * source.channel_count
    out = result.round_offsets[round_index] + point * result.point_stride + column
    return gemm.set_blocks(
        schedule.gemm_task_rank,
        offsets=(a, b, out, 0),
        rows=(0, schedule.round_sizes[round_index]),
        depths=(0, source.channel_count),
        column_count=column_count,
        accumulate=False,
        prefetches=prefetches,
    )


def _pack_weights(weight: np.ndarray, transposed: bool) -> np.ndarray:
    """`weight` as (width, width, source channels, result channels), with zero-padded rows."""
    weights = weight.transpose(2, 3, 0, 1) if transposed else weight.transpose(2, 3, 1, 0)
    row_length = weights.shape[-1]
    packed = empty((*weights.shape[:-1], align_row_length(row_length)), weight)
    if packed.shape[-1] > row_length:
        fill(packed, 0.0)
    copy(weights, packed[..., :row_length])
    return packed


def _transform_filters(weight: np.ndarray, transposed: bool) -> tuple[np.ndarray, ...]:
    """The packed weights, their points, and a flag that is not finite if they have an outlier."""
    weights = _pack_weights(weight, transposed)
    width = weight.shape[-1]
    flag = empty((1,), weight)
    flag_outliers(flag, weights, WEIGHT_OUTLIER_RULE)
    filter_transform = _get_filter_transform(width, weight.dtype)
    row_length = weights.shape[-1]
    is_one_panel = get_panel_width(row_length, weight.itemsize) == row_length
    taps = (weights if is_one_panel else pack_panels(weights)).reshape(width * width, -1)
    points = empty((len(filter_transform), taps.shape[1]), weight)
    matmul(points, filter_transform, taps, None, 1.0, False)
    return weights, points, flag


def convolve(
    out: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: ConvolutionGeometry,
    epilogue: Epilogue = NO_EPILOGUE,
    transposed: bool = False,
) -> np.ndarray:
    """Compute the output from the input `source`, and return the checksum.

    If `transposed`, compute the input gradient from the output gradient `source`.
    """
    source = to_contiguous_channels(source)
    width = weight.shape[-1]
    plan = _plan_convolution(
        _get_layout(source),
        _get_layout(out),
        width,
        _get_leading_padding(geometry),
        transposed,
        source.itemsize,
        get_thread_count(),
    )
    schedule = plan.source.schedule
    checksums = empty(((len(schedule.step_edges) - 1) * VECTOR_BYTES // source.itemsize,), source)
    weights, filter_points, weight_flag = prepare_weight(_transform_filters, weight, transposed)

    zeros = constant(np.zeros(max(out.shape[1], ROW_ALIGNMENT)), source)
    bias = zeros if bias is None else contiguous(bias)
    result_points = plan.result.allocate_points(source)
    if isinstance(schedule, SharedSchedule):
        source_points = plan.source.allocate_points(source)
    else:  # each point's product overwrites the previous point's source, which is still cached
        source_points = result_points[plan.source.point_stride :]
    padded_magnitudes, magnitudes = plan.tile_grid.allocate_map(source)
    if transposed:
        fill(out, 0.0)
    # An accumulated patch is added to `out` itself.
    addend = out if epilogue.addend is None else epilogue.addend
    finish = (
        bias,
        addend,
        transposed or epilogue.addend is not None,
        *(epilogue.bounds or UNBOUNDED),
    )
    source_transform = FROM_OUTPUT if transposed else FROM_INPUT
    result_transform = TO_INPUT if transposed else TO_OUTPUT

    def transform_source() -> None:
        plan.source.launch_transform(source_transform, source, source_points, zeros)
        measure_pixels(magnitudes, source, plan.source.row_edges)

    def transform_result() -> None:
        plan.result.launch_transform(result_transform, out, result_points, checksums, *finish)

    multiply = functools.partial(plan.gemm.launch, source_points, filter_points, result_points)
    schedule.launch_stages(plan.gemm, transform_source, multiply, transform_result)
    window_weights = weights[::-1, ::-1] if transposed else weights
    repair_outputs(out, source, window_weights, bias, padded_magnitudes, plan.tile_grid, epilogue)
    return add(reduce_sum(checksums), weight_flag)


@cache_plans
def _plan_weight_gradient(
    input_layout: Layout,
    gradient_layout: Layout,
    kernel_width: int,
    padding: Shape,
    itemsize: int,
    is_parallel: bool,
) -> tuple[PatchTable, PatchTable, GemmPlan]:
    """Each scratch buffer has its own partial sum."""
    channel_count = input_layout[0][1]
    gradient_shape = gradient_layout[0]
    row_length = align_row_length(gradient_shape[1])
    point_size = channel_count * row_length
    sum_size = get_span(kernel_width) ** 2 * point_size
    is_large = sum_size * itemsize > MAX_PARTIAL_SUM_BYTES
    patch_count = math.prod(get_patch_grid(gradient_shape))
    # Partial sums pay only if they are small beside the transformed patches.
    split_count = min(SPLIT_COUNT, patch_count * (channel_count + row_length) // (4 * point_size))
    schedule: Schedule
    if is_parallel and (is_large or split_count < SPLIT_COUNT):
        schedule = SharedSchedule(kernel_width, gradient_shape, PATCHES_PER_SHARED_ROUND)
    else:
        task_count = SPLIT_COUNT if is_parallel else 1
        schedule = PrivateSchedule(kernel_width, gradient_shape, task_count, PATCHES_PER_ROUND)
    input_strides = schedule.get_point_major_strides(channel_count)
    input = PatchTable(schedule, input_layout, padding, input_strides)
    gradient_strides = schedule.get_point_major_strides(row_length)
    gradient = PatchTable(schedule, gradient_layout, (0, 0), gradient_strides)
    gemm = GemmPlan(
        a_rows=np.arange(channel_count),
        a_depths=np.arange(schedule.round_sizes.max()) * input.patch_stride,
        out_rows=np.arange(channel_count) * row_length,
        b_stride=gradient.patch_stride,
        itemsize=itemsize,
        packing=COPY_ROWS if row_length * itemsize >= 512 and channel_count >= 64 else IN_PLACE,
    )
    round_index, point, column, column_count = schedule.index_blocks(row_length, itemsize)
    a = input.round_offsets[round_index] + point * input.point_stride
    b = gradient.round_offsets[round_index] + point * gradient.point_stride + column
    out = schedule.round_buffers[round_index] * sum_size + point * point_size + column
    continues_sum = np.diff(schedule.round_buffers, prepend=-1) == 0
    gemm.set_blocks(
        schedule.gemm_task_rank,
        offsets=(a, b, out, 0),
        rows=(0, channel_count),
        depths=(0, schedule.round_sizes[round_index]),
        column_count=column_count,
        accumulate=continues_sum[round_index],
        prefetches=is_large,
    )
    return input, gradient, gemm


def compute_weight_gradient(
    input: np.ndarray, gradient: np.ndarray, geometry: ConvolutionGeometry, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient of a weight of shape (F, C, width, width), and the checksum."""
    input = to_contiguous_channels(input)
    gradient = to_contiguous_channels(gradient)
    input_table, gradient_table, gemm = _plan_weight_gradient(
        _get_layout(input),
        _get_layout(gradient),
        width,
        _get_leading_padding(geometry),
        input.itemsize,
        not is_tile(),
    )
    schedule = input_table.schedule
    batch_size, channel_count = input.shape[:2]
    split_count = int(schedule.round_buffers[-1]) + 1
    point_size = channel_count * gradient_table.row_length
    partial_sums = empty((split_count * schedule.point_count, point_size), input)
    zeros = constant(np.zeros(ROW_ALIGNMENT), input)
    input_points = input_table.allocate_points(input)
    gradient_points = gradient_table.allocate_points(input)
    input_magnitudes = empty((batch_size, *input.shape[2:]), input)
    gradient_magnitudes = empty((batch_size, *gradient.shape[2:]), input)

    def transform_operands() -> None:
        input_table.launch_transform(FROM_INPUT, input, input_points, zeros)
        measure_pixels(input_magnitudes, input, input_table.row_edges)
        gradient_table.launch_transform(FROM_OUTPUT, gradient, gradient_points, zeros)
        measure_pixels(gradient_magnitudes, gradient, gradient_table.row_edges)

    multiply = functools.partial(gemm.launch, input_points, gradient_points, partial_sums)
    schedule.launch_stages(gemm, transform_operands, multiply)
    taps = empty((width * width, point_size), input)
    inverse_transform = _get_filter_transform(width, input.dtype, split_count).T
    matmul(taps, inverse_transform, partial_sums, None, 1.0, False)
    result = taps.reshape(width, width, channel_count, -1)[..., : gradient.shape[1]]

    # The gradients of different samples normally differ by orders of magnitude; inputs do not.
    rule = get_pixel_outlier_rule(gradient_magnitudes.size, width)
    flags = empty((batch_size + 1,), input)
    flag_outliers(flags[:-1], gradient_magnitudes, rule)
    flag_outliers(flags[-1:], input_magnitudes, rule)
    return result.transpose(3, 2, 0, 1), add(reduce_sum(result), reduce_sum(flags))
