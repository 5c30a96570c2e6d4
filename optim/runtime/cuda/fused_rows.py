"""One kernel for several formulas and reductions over the rows of a matrix.

Softmax and layer normalization are examples. The threads of a row hold its values in registers, so
each array is read or written once. The expression may contain the nodes "sum" and "max", which
reduce their input over a row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Shape
from ..axes import Axis
from ..trace import Expression
from .indexing import (
    StridePattern,
    define_index_types,
    format_coordinates,
    format_offset,
    format_stride,
    get_stride_pattern,
    list_axis_arguments,
    list_axis_fields,
    needs_wide_indices,
)
from .programs import (
    BLOCK_SIZE,
    WARP_SIZE,
    Program,
    ceil_divide,
    launch_program,
    round_up_to_power_of_two,
)
from .source import (
    REDUCTION_DEFINITIONS,
    REDUCTIONS,
    count_operand_arrays,
    format_fields,
    format_literal,
    format_operation,
    format_unrolled_loop,
    get_c_type,
    get_result_nodes,
)

PREFERRED_VALUES_PER_THREAD = 4
MAX_COLUMN_COUNT = 8 * BLOCK_SIZE

_LANE_REDUCTION = f"""
template <T (*combine)(T, T)> __device__ inline T reduce_lanes(T value) {{
    enum {{ WARP_SIZE = {WARP_SIZE}, WARP_COUNT = (LANE_COUNT - 1) / WARP_SIZE + 1 }};
    #pragma unroll
    for (int gap = LANE_COUNT / WARP_COUNT / 2; gap > 0; gap /= 2) {{
        value = combine(value, __shfl_xor_sync(~0u, value, gap));
    }}
    if (WARP_COUNT > 1) {{
        __shared__ T warp_totals[{BLOCK_SIZE // WARP_SIZE}];
        __syncthreads();
        if (threadIdx.x % WARP_SIZE == 0) warp_totals[threadIdx.x / WARP_SIZE] = value;
        __syncthreads();
        const T* totals = warp_totals + threadIdx.x / LANE_COUNT * WARP_COUNT;
        value = totals[0];
        for (int i = 1; i < WARP_COUNT; i++) value = combine(value, totals[i]);
    }}
    return value;
}}
"""


class RowIndexing(NamedTuple):
    """Where an array has each element of the matrix. Strides are in elements."""

    row_extents: Shape
    """The axes that the row index unravels into."""
    row_strides: Shape
    column_stride: int
    """0 for an array with one value per row."""


def _combine_axes(
    indexings: Sequence[RowIndexing], column_count: int
) -> tuple[list[Axis], list[range]]:
    """The axes of each distinct unravelling and then the columns, and the range of each former."""
    axes: list[Axis] = []
    groups = []
    for extents in dict.fromkeys(indexing.row_extents for indexing in indexings):
        groups.append(range(len(axes), len(axes) + len(extents)))
        for axis, extent in enumerate(extents):
            strides = (x.row_strides[axis] if x.row_extents == extents else 0 for x in indexings)
            axes.append(Axis(extent, tuple(strides)))
    return [*axes, Axis(column_count, tuple(x.column_stride for x in indexings))], groups


def _format_element(pattern: StridePattern, array: int) -> str:
    column_axis = len(pattern) - 1
    offset = format_offset(pattern, array, range(column_axis))
    if pattern[column_axis][array] != 0:
        offset += f" + columns[k] * {format_stride(pattern, column_axis, array)}"
    return f"p{array}[{offset}]"


def _format_computation(expression: Expression, dtype: np.dtype, pattern: StridePattern) -> str:
    """Loads, arithmetic and stores. A node that varies along a row is an array over `k`."""
    varying_nodes: set[int] = set()

    def format_node(index: int) -> str:
        return f"v{index}[k]" if index in varying_nodes else f"v{index}"

    loads: list[str] = []
    statements: list[str] = []
    for index, node in enumerate(expression.nodes):
        if node.op in REDUCTIONS:
            initial_value, combine = REDUCTIONS[node.op]
            term = format_node(node.inputs[0])
            update = f"if (is_valid[k]) v{index} = {combine}(v{index}, {term});"
            statements += [
                f"T v{index} = (T){format_literal(initial_value)};",
                format_unrolled_loop("VALUE_COUNT", update),
                f"v{index} = reduce_lanes<{combine}>(v{index});",
            ]
            continue
        if node.op == "array":
            value = _format_element(pattern, node.value)
            is_varying = pattern[-1][node.value] != 0
        else:
            value = format_operation(node, dtype, format_node)
            is_varying = not varying_nodes.isdisjoint(node.inputs)
        # All loads come first, so that their latencies overlap.
        lines = loads if node.op == "array" else statements
        if is_varying:
            varying_nodes.add(index)
            lines.append(f"{get_c_type(node)} v{index}[VALUE_COUNT];")
            lines.append(format_unrolled_loop("VALUE_COUNT", f"v{index}[k] = {value};"))
        else:
            lines.append(f"const {get_c_type(node)} v{index} = {value};")
    # A result may replace a value that other lanes of the row read.
    statements += ["if (LANE_COUNT > 1) __syncthreads();", "if (own_row >= row_count) return;"]
    for array, index in enumerate(get_result_nodes(expression), count_operand_arrays(expression)):
        store = f"{_format_element(pattern, array)} = {format_node(index)};"
        if pattern[-1][array] == 0:
            statements.append(f"if (lane == 0) {store}")
        else:
            statements.append(format_unrolled_loop("VALUE_COUNT", f"if (is_valid[k]) {store}"))
    return "\n".join(loads + statements)


def choose_lanes(column_count: int) -> tuple[int, int]:
    """The threads per row, a power of two, and the values that each holds."""
    lane_count = max(
        min(round_up_to_power_of_two(column_count), WARP_SIZE),
        round_up_to_power_of_two(ceil_divide(column_count, PREFERRED_VALUES_PER_THREAD)),
    )
    lane_count = min(lane_count, BLOCK_SIZE)
    return lane_count, ceil_divide(column_count, lane_count)


class RowKernel(NamedTuple):
    """`expression` on a matrix, with an indexing for each operand array and then each result."""

    expression: Expression
    indexings: Sequence[RowIndexing]
    row_count: int
    column_count: int

    def launch(self, arrays: Sequence[Array], numbers: Sequence[float]) -> None:
        dtype = arrays[0].dtype
        axes, row_groups = _combine_axes(self.indexings, self.column_count)
        pattern = get_stride_pattern(axes)
        is_wide = any(needs_wide_indices([*(axes[i] for i in g), axes[-1]]) for g in row_groups)
        lane_count, value_count = choose_lanes(self.column_count)
        definitions = f"""{define_index_types(dtype, is_wide)}
enum {{ LANE_COUNT = {lane_count}, VALUE_COUNT = {value_count} }};
{REDUCTION_DEFINITIONS}{_LANE_REDUCTION}"""
        # Surplus threads read the last row or the first column, as all must reach the barriers.
        locate_column = f"""is_valid[k] = lane + k * LANE_COUNT < (Index)extent{len(axes) - 1};
columns[k] = is_valid[k] ? lane + k * LANE_COUNT : 0;"""
        body = f"""
const int lane = threadIdx.x % LANE_COUNT;
const Index own_row = (Index)blockIdx.x * {BLOCK_SIZE // lane_count} + threadIdx.x / LANE_COUNT;
const Index row = own_row < (Index)row_count ? own_row : (Index)row_count - 1;
{" ".join(format_coordinates("row", group) for group in row_groups)}
bool is_valid[VALUE_COUNT];
Index columns[VALUE_COUNT];
{format_unrolled_loop("VALUE_COUNT", locate_column)}
{_format_computation(self.expression, dtype, pattern)}
"""
        fields = format_fields(self.expression, [*list_axis_fields(pattern), "row_count"])
        grid = (ceil_divide(self.row_count, BLOCK_SIZE // lane_count),)
        integers = [*list_axis_arguments(axes), self.row_count]
        program = Program("fused_rows", definitions, fields, body)
        launch_program(program, grid, arrays, integers, numbers)
