"""The kernel of a formula with a sum or a maximum over some axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Shape
from ..axes import Axis
from ..trace import Expression
from .indexing import (
    VectorLayout,
    choose_accesses,
    format_coordinates,
    format_size,
    get_stride_pattern,
    get_vector_width,
    list_axis_arguments,
    list_axis_fields,
    needs_wide_indices,
)
from .programs import (
    BLOCK_SIZE,
    SATURATING_BLOCK_COUNT,
    WARP_SIZE,
    Program,
    ceil_divide,
    round_up_to_power_of_two,
)
from .source import (
    REDUCTION_DEFINITIONS,
    REDUCTIONS,
    count_operand_arrays,
    format_fields,
    format_literal,
    format_statements,
    format_unrolled_loop,
    get_result_nodes,
)

SPLIT_THRESHOLD = 32  # a reduction with more loads per thread is split across blocks
MIN_LOADS_PER_THREAD = 8  # after the split
MAX_LOADS_PER_THREAD = 1024
LOAD_BATCH_SIZE = 4  # terms without a branch between them, so that their latencies overlap
MAX_GRID_HEIGHT = 65535
MAX_VECTORIZED_RESULT_COUNT = 8  # each takes 4 KB of shared memory


def generate_reduction_program(
    expression: Expression, layout: VectorLayout, output_rank: int, operation: str
) -> Program:
    """A kernel that reduces all but the first `output_rank` axes with `operation`.

    `lane_count` threads, a power of two, compute each output, or each vector of outputs. They are
    consecutive threads if the vectors lie along a reduced axis. Each row of the grid reduces a
    subset of the terms, and the partial results of an output are stored contiguously.
    """
    operand_count = count_operand_arrays(expression)
    result_nodes = get_result_nodes(expression)
    initial_value, combine = REDUCTIONS[operation]
    output_axes = range(output_rank)
    term_axes = range(output_rank, len(layout.pattern))
    has_adjacent_lanes = layout.axis in term_axes

    def format_per_result(template: str) -> str:
        return "\n".join(
            template.format(r=index, p=operand_count + index, v=node, combine=combine)
            for index, node in enumerate(result_nodes)
        )

    def format_per_total(template: str) -> str:
        return format_unrolled_loop("OUTPUT_WIDTH", format_per_result(template))

    accumulation = format_statements(expression, layout.dtype, uniform=False) + format_per_result(
        "\ntotals[{r}][k % OUTPUT_WIDTH] = {combine}(totals[{r}][k % OUTPUT_WIDTH], (T)v{v});"
    )

    def format_term(flat_index: str) -> str:
        return f"""{{
{format_coordinates(flat_index, term_axes)}
{layout.format_loads(operand_count)}
{format_unrolled_loop("WIDTH", accumulation)}
}}"""

    body = f"""
enum {{ ADJACENT = {int(has_adjacent_lanes)}, RESULT_COUNT = {max(len(result_nodes), 1)} }};
enum {{ TERM_WIDTH = ADJACENT ? WIDTH : 1, OUTPUT_WIDTH = WIDTH / TERM_WIDTH }};
__shared__ T shared[RESULT_COUNT][OUTPUT_WIDTH][{BLOCK_SIZE}];
const int lanes = 1 << lane_shift;
const int slot_shift = {BLOCK_SIZE.bit_length() - 1} - lane_shift;
const int lane = ADJACENT ? threadIdx.x & (lanes - 1) : threadIdx.x >> slot_shift;
const int slot = ADJACENT ? threadIdx.x >> lane_shift : threadIdx.x & ((1 << slot_shift) - 1);
const Index output = (((Index)blockIdx.x << slot_shift) + slot) * OUTPUT_WIDTH;
const bool is_active = output < {format_size(output_axes)};
const Index term_count = {format_size(term_axes)};
const Index step = gridDim.y * lanes * TERM_WIDTH;
{format_statements(expression, layout.dtype, uniform=True)}
T totals[RESULT_COUNT][OUTPUT_WIDTH];
{format_per_total("totals[{r}][k] = (T)" + format_literal(initial_value) + ";")}
if (is_active) {{
{format_coordinates("output", output_axes)}
Index first = (blockIdx.y * lanes + lane) * TERM_WIDTH;
for (; first + {LOAD_BATCH_SIZE - 1} * step < term_count; first += {LOAD_BATCH_SIZE} * step) {{
#pragma unroll
for (int j = 0; j < {LOAD_BATCH_SIZE}; j++) {format_term("first + j * step")}
}}
#pragma unroll 1
for (; first < term_count; first += step) {format_term("first")}
}}
for (int gap = lanes / 2; gap > 0; gap /= 2) {{
if (gap <= lane && lane < 2 * gap) {{
{format_per_total("shared[{r}][k][threadIdx.x] = totals[{r}][k];")}
}}
__syncthreads();
if (lane < gap) {{
const int partner = threadIdx.x + (ADJACENT ? gap : gap << slot_shift);
{format_per_total("totals[{r}][k] = {combine}(totals[{r}][k], shared[{r}][k][partner]);")}
}}
}}
if (lane == 0 && is_active) {{
{format_per_total("p{p}[(output + k) * (long long)gridDim.y + blockIdx.y] = totals[{r}][k];")}
}}
"""
    fields = format_fields(expression, [*list_axis_fields(layout.pattern), "lane_shift"])
    return Program("reduction", layout.define_types() + REDUCTION_DEFINITIONS, fields, body)


class ReductionAxes(NamedTuple):
    """The merged axes of a reduction, with strides in elements for each operand array."""

    output_axes: list[Axis]
    term_axes: list[Axis]
    reduces_fastest_axis: bool

    def choose_width(self, expression: Expression, dtype: np.dtype) -> int:
        """The elements per load: a vector, if that divides the axis that is fastest in memory."""
        width = get_vector_width(dtype)
        fastest_axis = (self.term_axes if self.reduces_fastest_axis else self.output_axes)[-1]
        has_few_results = len(get_result_nodes(expression)) <= MAX_VECTORIZED_RESULT_COUNT
        return width if has_few_results and fastest_axis.extent % width == 0 else 1

    def choose_grid(self, width: int) -> tuple[int, int, int]:
        """The threads per output, the blocks for all outputs, and the partial results of each."""
        slot_count = math.prod(axis.extent for axis in self.output_axes)
        load_count = math.prod(axis.extent for axis in self.term_axes)
        # Adjacent threads read adjacent elements, whether those belong to one output or to several.
        max_lane_count = BLOCK_SIZE
        if self.reduces_fastest_axis:
            load_count //= width
        else:
            slot_count //= width
            max_lane_count //= min(round_up_to_power_of_two(slot_count), WARP_SIZE // width)
        lane_count = min(round_up_to_power_of_two(load_count), max_lane_count)
        block_count = ceil_divide(slot_count, BLOCK_SIZE // lane_count)
        loads_per_thread = ceil_divide(load_count, lane_count)
        if loads_per_thread <= SPLIT_THRESHOLD:
            return lane_count, block_count, 1
        split_count = max(
            SATURATING_BLOCK_COUNT // max(block_count, 1),
            ceil_divide(loads_per_thread, MAX_LOADS_PER_THREAD),
        )
        max_split_count = min(loads_per_thread // MIN_LOADS_PER_THREAD, MAX_GRID_HEIGHT)
        return lane_count, block_count, min(split_count, max_split_count)


def configure_reduction(
    expression: Expression,
    dtype: np.dtype,
    operation: str,
    reduction_axes: ReductionAxes,
    width: int,
    are_aligned: Sequence[bool] | None,
) -> tuple[Program, Shape, list[int]]:
    """The program, its grid and its integers. A `width` above 1 needs `are_aligned`."""
    output_axes, term_axes, reduces_fastest_axis = reduction_axes
    axes = output_axes + term_axes
    vector_axis = len(axes if reduces_fastest_axis else output_axes) - 1
    accesses = choose_accesses(axes, vector_axis, width, are_aligned or ())
    pattern = get_stride_pattern(axes)
    layout = VectorLayout(dtype, pattern, needs_wide_indices(axes), vector_axis, width, accesses)
    lane_count, block_count, split_count = reduction_axes.choose_grid(width)
    program = generate_reduction_program(expression, layout, len(output_axes), operation)
    integers = [*list_axis_arguments(axes), lane_count.bit_length() - 1]
    return program, (block_count, split_count), integers
