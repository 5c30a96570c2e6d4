"""Convolution and its gradients as implicit matrix products.

| Product         | Rows             | Depth                  | Columns                |
| output          | output positions | kernel, input channels | filters                |
| weight gradient | kernel, channels | output positions       | filters                |
| input gradient  | output positions | filters                | kernel width, channels |
"""

import math

import numpy as np

from optim.runtime import Shape, empty
from optim.runtime.arrays import get_element_strides
from optim.runtime.caches import cache_plans
from optim.runtime.cpu.launch import get_thread_count, is_tile

from ..arrays import add, contiguous, copy, fill, pad, reduce_sum
from ..constants import prepare_weight
from ..geometry import ConvolutionGeometry
from .epilogue import NO_EPILOGUE, Epilogue
from .gemm_plan import GemmPlan, estimate_row_cost, get_panel_width, pack_panels, split_panels
from .layout import (
    compute_offsets,
    get_channels_last_order,
    to_channels_last,
    to_contiguous_channels,
)

MAX_PARTIAL_SUM_ELEMENTS = 1 << 18  # in all the splits of a weight gradient


def _compute_window_offsets(
    strides: Shape, weight_shape: Shape, output_shape: Shape, geometry: ConvolutionGeometry
) -> tuple[np.ndarray, np.ndarray]:
    """The offset of each window in the padded input, and of each element within a window."""
    window_strides = strides[0], *np.multiply(strides[2:], geometry.stride)
    tap_strides = *np.multiply(strides[2:], geometry.dilation), strides[1]
    return (
        compute_offsets((output_shape[0], *output_shape[2:]), window_strides),
        compute_offsets((*weight_shape[2:], weight_shape[1]), tap_strides),
    )


def _pad_input(input: np.ndarray, geometry: ConvolutionGeometry) -> np.ndarray:
    # The microkernel accepts any strides, but many distant channels cause cache conflict misses.
    return pad(to_contiguous_channels(input) if input.shape[1] >= 16 else input, geometry.padding)


def split_groups(weight: np.ndarray, groups: int) -> np.ndarray:
    """A view of `weight` as (groups, F / groups, C / groups, *kernel)."""
    return weight.reshape(groups, -1, *weight.shape[1:])


def _pack_filters(weight: np.ndarray, groups: int, is_one_row: bool) -> np.ndarray:
    """`weight` as (groups, panels, *kernel, C / groups, panel width)."""
    filters = np.moveaxis(split_groups(weight, groups), (1, 2), (-1, -2))
    return pack_panels(filters, weight.ndim - 1, is_one_row)


def convolve(
    out: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: ConvolutionGeometry,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    padded = _pad_input(input, geometry)
    packed = prepare_weight(_pack_filters, weight, geometry.groups, out.size == out.shape[1])
    plan = _plan_output(
        get_element_strides(padded),
        weight.shape,
        out.shape,
        geometry,
        packed[0].size,
        input.itemsize,
        get_thread_count(),
    )
    plan.launch(padded, packed, out, None if bias is None else contiguous(bias), epilogue=epilogue)


@cache_plans
def _plan_output(
    strides: Shape,
    weight_shape: Shape,
    output_shape: Shape,
    geometry: ConvolutionGeometry,
    packed_group_stride: int,
    itemsize: int,
    thread_count: int,
) -> GemmPlan:
    windows, taps = _compute_window_offsets(strides, weight_shape, output_shape, geometry)
    filter_count, channel_count = weight_shape[:2]
    filters_per_group = filter_count // geometry.groups
    panel_width = get_panel_width(filters_per_group, itemsize, len(windows) == 1)
    group = np.arange(geometry.groups)
    group_offsets = (
        group * channel_count * strides[1],
        group * packed_group_stride,
        group * filters_per_group,
        group * filters_per_group,
    )
    plan = GemmPlan(windows, taps, np.arange(len(windows)) * filter_count, panel_width, itemsize)
    return plan.partition_blocks(
        filters_per_group, group_offsets, thread_count, panel_stride=len(taps) * panel_width
    )


def compute_weight_gradient(
    input: np.ndarray, gradient: np.ndarray, geometry: ConvolutionGeometry, weight_shape: Shape
) -> np.ndarray:
    """Return the gradient as (groups, F / groups, C / groups, *kernel)."""
    padded = _pad_input(input, geometry)
    gradient = to_channels_last(gradient)
    position_count = gradient.size // gradient.shape[1]
    max_splits = min(16, MAX_PARTIAL_SUM_ELEMENTS // math.prod(weight_shape), position_count // 256)
    split_count = 1 if is_tile() else 2 ** int(math.log2(max(1, max_splits)))
    thread_count = get_thread_count()
    groups = geometry.groups
    filter_count, channel_count, *kernel_size = weight_shape
    sum_shape = groups, *kernel_size, channel_count, filter_count // groups
    partial_sums = empty((split_count, *sum_shape), input)
    strides = get_element_strides(padded)
    plan = _plan_weight_gradient(
        strides, weight_shape, gradient.shape, geometry, split_count, input.itemsize, thread_count
    )
    plan.launch(padded, gradient, partial_sums)
    total = partial_sums if split_count == 1 else reduce_sum(partial_sums, 0)
    return np.moveaxis(total[0], (-1, -2), (1, 2))


@cache_plans
def _plan_weight_gradient(
    strides: Shape,
    weight_shape: Shape,
    output_shape: Shape,
    geometry: ConvolutionGeometry,
    split_count: int,
    itemsize: int,
    thread_count: int,
) -> GemmPlan:
    windows, taps = _compute_window_offsets(strides, weight_shape, output_shape, geometry)
    filter_count, channel_count = weight_shape[:2]
    filters_per_group = filter_count // geometry.groups
    group = np.arange(geometry.groups)
    group_offsets = (
        group * channel_count * strides[1],
        group * filters_per_group,
        group * len(taps) * filters_per_group,
        0,
    )
    plan = GemmPlan(taps, windows, np.arange(len(taps)) * filters_per_group, filter_count, itemsize)
    return plan.partition_blocks(
        filters_per_group,
        group_offsets,
        thread_count,
        split_count=split_count,
        split_stride=math.prod(weight_shape),
    )


def _pack_kernel_rows(weight: np.ndarray, groups: int) -> np.ndarray:
    """`weight` as (groups, *kernel[:-1], F / groups, kernel[-1], C / groups)."""
    return contiguous(np.moveaxis(split_groups(weight, groups), (1, 2), (-3, -1)))


def convolve_transposed(
    out: np.ndarray, gradient: np.ndarray, weight: np.ndarray, geometry: ConvolutionGeometry
) -> None:
    """Compute the input gradient by scatter-adding each output position into its window."""
    # Windows overlap, so each task owns a sample. Small batches are also split by kernel row.
    batch_size, channel_count = out.shape[:2]
    size = out.shape[2:]
    split_count = weight.shape[2] if batch_size < 4 and weight.ndim > 3 and not is_tile() else 1
    sums_shape = (split_count * batch_size, channel_count, *geometry.get_padded_size(size))
    order = get_channels_last_order(out.ndim)
    sums = fill(out if sums_shape == out.shape else empty(sums_shape, out, order), 0.0)
    packed = prepare_weight(_pack_kernel_rows, weight, geometry.groups)
    plan = _plan_input_gradient(
        get_element_strides(gradient),
        get_element_strides(sums),
        weight.shape,
        gradient.shape,
        geometry,
        split_count,
        weight.itemsize,
    )
    plan.launch(gradient, packed, sums)
    if sums is not out:
        interior = sums[geometry.get_interior_index(size)]
        if split_count == 1:
            copy(interior, out)
        else:
            add(*interior.reshape(split_count, *out.shape), out=out)


def _count_adjacent_taps(weight_shape: Shape, geometry: ConvolutionGeometry) -> int:
    """The number of taps on the kernel's last axis that are contiguous in a channels-last input."""
    return weight_shape[-1] if geometry.groups == 1 and geometry.dilation[-1] == 1 else 1


def estimate_cost(weight_shape: Shape, output_shape: Shape, itemsize: int) -> float:
    """The microkernel's instruction count in `convolve`, for one group."""
    row_cost = estimate_row_cost(weight_shape[0], itemsize)
    return output_shape[0] * math.prod(output_shape[2:] + weight_shape[1:]) * row_cost


def estimate_transposed_cost(
    weight_shape: Shape, output_shape: Shape, geometry: ConvolutionGeometry, itemsize: int
) -> float:
    """The same for `convolve_transposed`, in which each microkernel call also updates its sums."""
    tap_count = _count_adjacent_taps(weight_shape, geometry)
    row_count = output_shape[0] * math.prod(output_shape[2:] + weight_shape[2:]) / tap_count
    row_cost = estimate_row_cost(tap_count * weight_shape[1], itemsize)
    return row_count * (weight_shape[0] + 12) * row_cost


@cache_plans
def _plan_input_gradient(
    gradient_strides: Shape,
    sum_strides: Shape,
    weight_shape: Shape,
    output_shape: Shape,
    geometry: ConvolutionGeometry,
    split_count: int,
    itemsize: int,
) -> GemmPlan:
    filters_per_group = weight_shape[0] // geometry.groups
    channel_count = weight_shape[1]
    batch_size = output_shape[0]
    kernel_row_count = math.prod(weight_shape[2:-1])
    adjacent_taps = _count_adjacent_taps(weight_shape, geometry)
    panel_starts, panel_widths = split_panels(adjacent_taps * channel_count, itemsize)

    # Positions are in column-major order, so that the rows of one microkernel call rarely overlap.
    reversed_size = output_shape[:1:-1]
    window_strides = np.multiply(sum_strides[2:], geometry.stride)
    plan = GemmPlan(
        a_rows=compute_offsets(reversed_size, gradient_strides[:1:-1]),
        a_depths=np.arange(filters_per_group) * gradient_strides[1],
        out_rows=compute_offsets(reversed_size, window_strides[::-1]),
        b_stride=weight_shape[-1] * channel_count,
        itemsize=itemsize,
    )

    # The first three axes index the tasks.
    split, sample, group, row_in_split, tap, panel = np.ix_(
        range(split_count),
        range(batch_size),
        range(geometry.groups),
        range(kernel_row_count // split_count),
        range(0, weight_shape[-1], adjacent_taps),
        range(len(panel_starts)),
    )
    kernel_row = split * row_in_split.size + row_in_split
    column = panel_starts[panel]
    tap_strides = np.multiply(sum_strides[2:], geometry.dilation)
    a = sample * gradient_strides[0] + group * filters_per_group * gradient_strides[1]
    b = (group * kernel_row_count + kernel_row) * filters_per_group * plan.b_stride
    b = b + tap * channel_count + column
    out = (split * batch_size + sample) * sum_strides[0] + group * channel_count + column
    out = out + compute_offsets(weight_shape[2:-1], tap_strides[:-1])[kernel_row]
    out = out + tap * tap_strides[-1]
    return plan.set_blocks(
        3,
        offsets=(a, b, out, 0),
        rows=(0, len(plan.a_rows)),
        depths=(0, filters_per_group),
        column_count=panel_widths[panel],
        accumulate=True,
    )
