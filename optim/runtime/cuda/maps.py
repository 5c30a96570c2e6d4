"""The kernel of a formula without a reduction: one thread per element, or per 16 bytes."""

import math
from collections.abc import Sequence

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
from .programs import BLOCK_SIZE, Program, ceil_divide
from .source import (
    count_operand_arrays,
    format_fields,
    format_statements,
    format_unrolled_loop,
    get_result_nodes,
)


def generate_map_program(expression: Expression, layout: VectorLayout) -> Program:
    """The kernel loads before it stores, so a result may alias an operand.

    Only a one-dimensional array may end in a partial vector.
    """
    operand_count = count_operand_arrays(expression)
    results = list(enumerate(get_result_nodes(expression), operand_count))
    axes = range(len(layout.pattern))
    has_partial_vector = layout.width > 1 and len(axes) == 1
    computation = format_statements(expression, layout.dtype, uniform=False)
    computation += "".join(f"\ny{i}.values[k] = (T)v{node};" for i, node in results)
    stores = (f"store_vector(y{i}, {layout.format_address(i)}, valid_count);" for i, _ in results)
    body = f"""
const Index count = {format_size(axes)};
const Index first = ((Index)blockIdx.x * blockDim.x + threadIdx.x) * WIDTH;
if (first >= count) return;
const int valid_count = {"count - first < WIDTH ? count - first : " * has_partial_vector}WIDTH;
{format_coordinates("first", axes)}
{layout.format_loads(operand_count, "valid_count")}
{format_statements(expression, layout.dtype, uniform=True)}
{" ".join(f"Vector y{i};" for i, _ in results)}
{format_unrolled_loop("WIDTH", computation)}
{" ".join(stores)}
"""
    fields = format_fields(expression, list_axis_fields(layout.pattern))
    return Program("formula", layout.define_types(), fields, body)


def configure_map(
    expression: Expression, dtype: np.dtype, axes: list[Axis], are_aligned: Sequence[bool] | None
) -> tuple[Program, Shape, list[int]]:
    """The program, its grid and its integers. Without `are_aligned`, it uses no vectors."""
    vector_axis = len(axes) - 1
    width = 1 if are_aligned is None else get_vector_width(dtype)
    accesses = choose_accesses(axes, vector_axis, width, are_aligned or ())
    has_split_vectors = vector_axis > 0 and axes[-1].extent % width
    if has_split_vectors or "strided" in accesses[count_operand_arrays(expression) :]:
        return configure_map(expression, dtype, axes, None)
    pattern = get_stride_pattern(axes)
    layout = VectorLayout(dtype, pattern, needs_wide_indices(axes), vector_axis, width, accesses)
    block_count = ceil_divide(math.prod(axis.extent for axis in axes), width * BLOCK_SIZE)
    return generate_map_program(expression, layout), (block_count,), list_axis_arguments(axes)
