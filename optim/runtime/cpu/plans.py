"""Fitting a formula's loops to the shapes and strides of one call."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from ..arrays import Array, get_dense_strides
from ..axes import Axis, merge_axes
from ..caches import record_plan_size
from ..formula import Operands, Plan, ResultLayout, get_kind, pass_through
from ..memory import empty, get_address
from ..trace import ARRAY, NUMBER, Expression, trace
from .elementary import Elementary
from .launch import create_header, submit_launch
from .loops import Loops, compile_loops
from .target import VECTOR_BYTES
from .threads import HEADER

BLOCK_SIZE = 4096  # elements in a task
LONG_FORMULA_NODE_COUNT = 24  # such a formula gets smaller tasks
MIN_REDUCED_ROWS = 16  # in one block; the prefetcher follows about this many long rows
MAX_SHORT_ROW_BYTES = 512  # starting a row then costs more than its few vectors
GATHER_COST = 8  # of a strided access, relative to a dense one


def plan_formula(function: Callable[..., object], operands: Operands, layout: ResultLayout) -> Plan:
    kinds = tuple(map(get_kind, operands))
    expression = _trace_for_cpu(function, kinds, layout.dtype)
    if any(layout.shape[axis] > 1 for axis in layout.reduced_axes):
        return _plan_reduction(expression, kinds, layout)
    return _plan_map(expression, kinds, layout)


@functools.lru_cache(4096)
def _trace_for_cpu(
    function: Callable[..., object], kinds: tuple[object, ...], dtype: np.dtype
) -> Expression:
    return trace(function, kinds, Elementary(dtype).get_expansions())


def _classify_accesses(axis: Axis, itemsize: int) -> tuple[str, ...]:
    return tuple({itemsize: "dense", 0: "fixed"}.get(stride, "strided") for stride in axis.strides)


def _estimate_cost(axis: Axis, expression: Expression, itemsize: int) -> float:
    """Instructions per element if vectors run along `axis`."""
    accesses = _classify_accesses(axis, itemsize)
    access_cost = sum(GATHER_COST if access == "strided" else 1 for access in accesses)
    vector_count = math.ceil(axis.extent * itemsize / VECTOR_BYTES)
    return (vector_count * (access_cost + len(expression.nodes) / 3) + 2) / axis.extent


def _choose_column_axis(
    axes: Sequence[Axis], expression: Expression, itemsize: int, includes_outputs: bool
) -> int:
    def estimate_axis_cost(index: int) -> float:
        scatters = includes_outputs and axes[index].strides[-1] != itemsize  # slower than gathers
        return _estimate_cost(axes[index], expression, itemsize) * (2 if scatters else 1)

    return min(reversed(range(len(axes))), key=estimate_axis_cost)


class _LoopNest:
    """A compiled formula with its loop bounds. A launch adds the addresses and the numbers."""

    def __init__(
        self,
        loops: Loops,
        outer_axes: Sequence[Axis],
        rows: Axis,
        columns: Axis,
        block_shape: tuple[int, int],
        kinds: tuple[object, ...],
    ) -> None:
        self.offsets = np.zeros((1, len(columns.strides)), np.int64)
        for axis in outer_axes:
            steps = np.outer(np.arange(axis.extent), axis.strides)
            self.offsets = (self.offsets[:, None] + steps).reshape(-1, len(axis.strides))
        record_plan_size(self.offsets.nbytes)
        block_count = -(-rows.extent // block_shape[0]) * -(-columns.extent // block_shape[1])
        size = len(self.offsets) * rows.extent * columns.extent
        self.work = size * _estimate_cost(columns, loops.expression, loops.dtype.itemsize)
        self.array_mask = [kind is ARRAY for kind in kinds]
        self.number_mask = [kind is NUMBER for kind in kinds]
        bounds = rows.extent, columns.extent, *block_shape, get_address(self.offsets)
        fixed_words = *bounds, *rows.strides, *columns.strides
        array_count, number_count = len(columns.strides), sum(self.number_mask)
        word_count = len(fixed_words) + array_count + number_count
        task_count = len(self.offsets) * block_count
        header = create_header(compile_loops(loops), task_count, self.work, word_count)
        self.prefix = struct.pack(f"{HEADER + len(fixed_words)}q", *header, *fixed_words)
        self.pack_arguments = struct.Struct(f"{array_count}q{number_count}d").pack

    def launch(self, operands: Operands, outputs: list[Array]) -> None:
        arrays = [*compress(operands, self.array_mask), *outputs]
        numbers = compress(operands, self.number_mask)
        words = self.pack_arguments(*map(get_address, arrays), *numbers)
        arrays.append(self.offsets)
        submit_launch(self.prefix + words, self.work, arrays)


def _count_registers(columns: Axis, accesses: Sequence[str], itemsize: int) -> int:
    """Two per vector hide the latency of a long formula or a sum, if the rows fill them."""
    register_count = math.ceil(columns.extent * itemsize / VECTOR_BYTES)
    is_filled = register_count % 2 == 0 or register_count > 8
    return 2 if is_filled and {*accesses} <= {"dense", "fixed"} else 1


def _group_rows(rows: Axis) -> tuple[int | None, ...]:
    return tuple(rows.strides.index(stride) if stride else None for stride in rows.strides)


def _plan_map(expression: Expression, kinds: tuple[object, ...], layout: ResultLayout) -> Plan:
    itemsize = layout.dtype.itemsize
    strides = layout.operand_strides + layout.output_strides
    unit_axis = Axis(1, (itemsize,) * len(strides))
    axes = merge_axes(layout.shape, strides, layout.order) or [unit_axis]
    columns = axes.pop(_choose_column_axis(axes, expression, itemsize, includes_outputs=True))
    accesses = list(_classify_accesses(columns, itemsize))
    gathered = [i for i in range(len(layout.operand_strides)) if accesses[i] == "strided"]
    dense_axes = [axis for axis in axes if any(axis.strides[i] == itemsize for i in gathered)]
    rows = (dense_axes or axes or [unit_axis])[-1]
    for index in gathered:
        if rows.strides[index] == itemsize and rows.extent >= 4:
            accesses[index] = "transposed"
    is_long = len(expression.nodes) >= LONG_FORMULA_NODE_COUNT
    # Strided access reuses cache lines from one row to the next, if the rows are short.
    if rows.extent > 1 and {"strided", "transposed"} & {*accesses}:
        width = min(columns.extent, 64)
        block_shape = BLOCK_SIZE // width // 16 * 16, width
    else:
        block_size = BLOCK_SIZE // 4 if is_long else BLOCK_SIZE
        width = min(columns.extent, block_size)
        block_shape = block_size // width, width
    register_count = _count_registers(columns, accesses, itemsize) if is_long else 1
    has_short_rows = rows.extent >= 8 and columns.extent * itemsize <= MAX_SHORT_ROW_BYTES
    row_groups = _group_rows(rows) if has_short_rows and "transposed" not in accesses else None
    loops = Loops(expression, layout.dtype, tuple(accesses), None, None, register_count, row_groups)
    outer_axes = [axis for axis in axes if axis is not rows]
    return _LoopNest(loops, outer_axes, rows, columns, block_shape, kinds).launch


def _plan_reduction(
    expression: Expression, kinds: tuple[object, ...], layout: ResultLayout
) -> Plan:
    """Reduce the blocks of one axis; if that leaves partial results, reduce those in turn."""
    assert layout.reduction is not None
    name, order, itemsize = layout.reduction[0], layout.order, layout.dtype.itemsize
    axes = merge_axes(layout.shape, layout.operand_strides, order, layout.reduced_axes)
    column = _choose_column_axis(axes, expression, itemsize, includes_outputs=False)
    others = [index for index in range(len(axes)) if index != column]
    if axes[column].reduced:
        row = others[-1] if others else None
        block_length = width = min(axes[column].extent, BLOCK_SIZE)
        block_shape = BLOCK_SIZE // width, width
        blocked_axis = column
    else:
        row = blocked_axis = max(
            (i for i in others if axes[i].reduced), key=lambda i: axes[i].extent
        )
        width = min(axes[column].extent, BLOCK_SIZE // 4)
        block_length = max(BLOCK_SIZE // max(width, 16), MIN_REDUCED_ROWS)
        block_shape = block_length, width
    partial_shape = tuple(
        -(-axis.extent // block_length) if index == blocked_axis else axis.extent
        for index, axis in enumerate(axes)
    )
    remaining_axes = tuple(
        i for i, axis in enumerate(axes) if axis.reduced and partial_shape[i] > 1
    )
    final_shape = tuple(1 if axis.reduced else axis.extent for axis in axes)
    partial_strides = get_dense_strides(partial_shape, range(len(axes)), itemsize)
    axes = [
        axis._replace(strides=axis.strides + (stride,) * layout.output_count)
        for axis, stride in zip(axes, partial_strides, strict=True)
    ]
    direction = "columns" if blocked_axis == column else "rows"
    accesses = _classify_accesses(axes[column], itemsize)
    # The sums of short rows are independent of each other, and so overlap anyway.
    has_long_chain = direction == "rows" or axes[column].extent * itemsize > MAX_SHORT_ROW_BYTES
    register_count = _count_registers(axes[column], accesses, itemsize) if has_long_chain else 1
    loops = Loops(expression, layout.dtype, accesses, name, direction, register_count)
    rows = axes[column]._replace(extent=1) if row is None else axes[row]
    outer_axes = [axes[index] for index in others if index != row]
    nest = _LoopNest(loops, outer_axes, rows, axes[column], block_shape, kinds)

    def reduce_in_stages(operands: Operands, outputs: list[Array]) -> None:
        partials = [empty(partial_shape, output) for output in outputs]
        nest.launch(operands, partials)
        merged = tuple(output.transpose(order).reshape(final_shape) for output in outputs)
        pass_through.apply(tuple(partials), merged, (name, remaining_axes))

    return reduce_in_stages if remaining_axes else nest.launch
