"""Partitioning a matrix product into blocks for the microkernel, and the blocks into tasks."""

import math
from typing import Self

import numpy as np

from optim.runtime import empty
from optim.runtime.caches import record_plan_size
from optim.runtime.cpu.target import VECTOR_BYTES

from ..arrays import copy, fill
from .epilogue import NO_EPILOGUE, UNBOUNDED, Epilogue
from .gemm_blocks import (
    BLOCK_FIELDS,
    COPY_ROWS,
    COPY_TRANSPOSED,
    HAS_ADDEND,
    HAS_BOUNDS,
    HAS_COLUMN_BIAS,
    HAS_ROW_BIAS,
    IN_PLACE,
    MAX_PANEL_BYTES,
    multiply_blocks,
)
from .layout import ceil_divide
from .microkernel import (
    MAX_HEIGHTS,
    MAX_PANEL_REGISTERS,
    Microkernel,
    compile_microkernel,
)

MIN_ROW_COST = 1.3  # a panel that is one register wide is bound by its loads
MIN_STEP_ROWS = 3  # fewer rows take as long, as they are bound by loading `b`
MAX_ONE_ROW_REGISTERS = 8  # one row needs this many independent sums to hide their latency
MAX_BLOCK_DEPTH = 256  # keeps a panel of `b` in the L2 cache
L1_PANEL_BYTES = 16 << 10  # for strided operands, whose lines evict each other
MAX_BLOCK_ROWS = 264
MIN_OWNED_ROWS = 64  # per thread, from which the threads divide the rows instead of the panels
MIN_ROWS_FOR_COPY = 24  # with fewer rows in a block, copying its panel costs more than it saves
MIN_PREFETCHED_SIZE = 1 << 16  # elements of `b` and `out`; fewer are probably cached
TASKS_PER_THREAD = 4

assert MAX_BLOCK_DEPTH * MAX_PANEL_REGISTERS * VECTOR_BYTES <= MAX_PANEL_BYTES

type Integers = int | np.ndarray


def estimate_row_cost(column_count: int, itemsize: int) -> float:
    """The microkernel's instruction count for one row and one step along the depth."""
    return max(MIN_ROW_COST, math.ceil(column_count * itemsize / VECTOR_BYTES))


def split_range(count: int, target_size: int, multiple: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Split `range(count)` evenly, at multiples of `multiple`. Return the starts and the stops."""
    unit_count = math.ceil(count / multiple)
    range_count = min(unit_count, math.ceil(count / target_size))
    edges = np.minimum(np.arange(range_count + 1) * unit_count // range_count * multiple, count)
    return edges[:-1], edges[1:]


def get_panel_width(column_count: int, itemsize: int, is_one_row: bool = False) -> int:
    """The columns of one microkernel call. Only the last panel may be narrower."""
    register_count = ceil_divide(column_count * itemsize, VECTOR_BYTES)
    max_registers = MAX_ONE_ROW_REGISTERS if is_one_row else MAX_PANEL_REGISTERS
    panel_count = ceil_divide(register_count, max_registers)
    return ceil_divide(register_count, panel_count) * VECTOR_BYTES // itemsize


def split_panels(
    column_count: int, itemsize: int, is_one_row: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The first column and the width of each panel."""
    width = get_panel_width(column_count, itemsize, is_one_row)
    starts = np.arange(0, column_count, width)
    return starts, np.minimum(width, column_count - starts)


def pack_panels(b: np.ndarray, depth_rank: int = 1, is_one_row: bool = False) -> np.ndarray:
    """A copy of `b`, (*batch, *depth, columns), as (*batch, panels, *depth, panel width)."""
    *leading, column_count = b.shape
    width = get_panel_width(column_count, b.itemsize, is_one_row)
    full_count, remainder = divmod(column_count, width)
    axis = len(leading) - depth_rank
    packed = empty((*leading[:axis], ceil_divide(column_count, width), *leading[axis:], width), b)
    panels = np.moveaxis(packed, axis, -2)
    if full_count:
        columns = b[..., : full_count * width].reshape(*leading, full_count, width)
        copy(columns, panels[..., :full_count, :])
    if remainder:
        fill(panels[..., -1, remainder:], 0.0)  # Winograd's method computes with whole panels
        copy(b[..., -remainder:], panels[..., -1, :remainder])
    return packed


class GemmPlan:
    """The offset and block tables for one product of fixed shapes and strides."""

    blocks: np.ndarray
    task_count: int
    instruction_count: int
    prefetches: bool

    def __init__(
        self,
        a_rows: np.ndarray,
        a_depths: np.ndarray,
        out_rows: np.ndarray,
        b_stride: int,
        itemsize: int,
        packing: int = IN_PLACE,
    ) -> None:
        """With COPY_TRANSPOSED, the columns of `b` are contiguous, and `b_stride` is theirs."""
        self.a_rows = a_rows
        self.a_depths = a_depths
        self.out_rows = out_rows
        self.b_stride = b_stride
        self.itemsize = itemsize
        self.packing = packing
        self.lanes = VECTOR_BYTES // itemsize

    def set_blocks(
        self,
        task_axis_count: int,
        *,
        offsets: tuple[Integers, Integers, Integers, Integers],
        rows: tuple[Integers, Integers],
        depths: tuple[Integers, Integers],
        column_count: Integers,
        accumulate: Integers,
        prefetches: bool = False,
    ) -> Self:
        """Build the block table by broadcasting the fields against each other.

        `offsets` are into a, b, out and bias; `rows` and `depths` are (start, stop) pairs. The
        first `task_axis_count` axes index the tasks. Within a task, blocks run in order.
        """
        self.prefetches = bool(prefetches)
        row_counts = np.subtract(rows[1], rows[0])
        shapes = np.stack(np.broadcast_arrays(row_counts, column_count), -1)
        distinct, indices = np.unique(shapes.reshape(-1, 2), axis=0, return_inverse=True)
        choices = [self._choose_microkernels(*shape) for shape in distinct]
        first_row_counts, *others = np.array(choices).T[:, indices.reshape(shapes.shape[:-1])]
        row_fields = rows[0], rows[0] + first_row_counts, rows[1], *others
        fields = np.broadcast_arrays(*offsets, *depths, column_count, accumulate, *row_fields)
        self.blocks = np.stack(fields, -1).astype(np.int64, order="C")
        self.task_count = math.prod(self.blocks.shape[:task_axis_count])
        step_costs = np.maximum(row_counts, MIN_STEP_ROWS) * -(-column_count // self.lanes)
        costs = step_costs * (depths[1] - depths[0] + 4)
        self.instruction_count = int(np.broadcast_to(costs, fields[0].shape).sum())
        tables = self.blocks, self.a_rows, self.a_depths, self.out_rows
        record_plan_size(sum(table.nbytes for table in tables))
        return self

    def _choose_microkernels(self, row_count: int, column_count: int) -> tuple[int, ...]:
        """Divide the rows into groups of two adjacent heights.

        Returns the rows in the taller groups, the handles of both variants and the group count.
        """
        register_count = ceil_divide(int(column_count), self.lanes)
        group_count = ceil_divide(int(row_count), MAX_HEIGHTS.get(register_count, 1))
        height = ceil_divide(int(row_count), group_count)
        shorter_count = height * group_count - row_count
        dtype = np.dtype(f"f{self.itemsize}")
        is_masked = bool(column_count % self.lanes)
        first = Microkernel(dtype, height, register_count, is_masked, self.prefetches)
        second = first._replace(height=height - 1) if shorter_count else first
        first_row_count = (group_count - shorter_count) * height
        return first_row_count, compile_microkernel(first), compile_microkernel(second), group_count

    def partition_blocks(
        self,
        column_count: int,
        batch_offsets: tuple[Integers, ...],
        thread_count: int,
        *,
        has_column_bias: bool = True,
        panel_stride: int | None = None,
        split_count: int = 1,
        split_stride: int = 0,
    ) -> Self:
        """Block a batch of independent products with `batch_offsets` into a, b, out and bias.

        `split_count` divides the depth (split-K); the partial sums go to copies of `out` that are
        `split_stride` apart. `panel_stride` means that `b` is from `pack_panels`. `thread_count`
        affects only the division of the rows, and so not the order of summation.
        """
        # The task axes are split, batch item, row block and panel. The last axis is depth block.
        a, b, out, bias = (np.reshape(offsets, (-1, 1, 1, 1)) for offsets in batch_offsets)
        panel_layout = column_count, self.itemsize, len(self.a_rows) == 1
        columns, widths = (values[:, None] for values in split_panels(*panel_layout))
        width = get_panel_width(*panel_layout)
        product_count = split_count * len(a)
        row_starts, row_stops = self._split_rows(width, product_count * len(widths), thread_count)
        has_distant_rows = self.b_stride > width and len(self.a_depths) * self.b_stride > 4096
        if self.packing == IN_PLACE and has_distant_rows and row_stops[0] >= MIN_ROWS_FOR_COPY:
            self.packing = COPY_ROWS

        depth = len(self.a_depths)
        block_depth = MAX_BLOCK_DEPTH
        if (has_distant_rows and self.packing != COPY_TRANSPOSED) or self._has_adjacent_rows():
            block_depth = min(block_depth, L1_PANEL_BYTES // (width * self.itemsize))
        blocks_per_split = ceil_divide(depth, split_count * block_depth)
        depth_block_count = split_count * blocks_per_split
        depth_edges = np.arange(depth_block_count + 1) * depth // depth_block_count
        depth_starts = depth_edges[:-1].reshape(split_count, 1, 1, 1, blocks_per_split)
        depth_stops = depth_edges[1:].reshape(depth_starts.shape)

        if self.packing == COPY_TRANSPOSED:
            b = b + depth_starts + columns * self.b_stride
        else:
            panel_offsets = columns if panel_stride is None else columns // width * panel_stride
            b = b + depth_starts * self.b_stride + panel_offsets
        split_offsets = np.arange(split_count).reshape(-1, 1, 1, 1, 1) * split_stride
        size = len(a) * (depth + len(self.a_rows)) * column_count
        prefetches = size >= MIN_PREFETCHED_SIZE and len(self.a_rows) > 1
        return self.set_blocks(
            4,
            offsets=(a, b, out + columns + split_offsets, bias + columns * has_column_bias),
            rows=(row_starts[:, None, None], row_stops[:, None, None]),
            depths=(depth_starts, depth_stops),
            column_count=widths,
            accumulate=np.arange(blocks_per_split) > 0,
            prefetches=prefetches,
        )

    def _has_adjacent_rows(self) -> bool:
        """Whether `a` is transposed, so that each step along the depth reads another line."""
        return len(self.a_rows) > 1 and self.a_rows[1] - self.a_rows[0] == 1

    def _split_rows(
        self, panel_width: int, panel_count: int, thread_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        row_count = len(self.a_rows)
        height = MAX_HEIGHTS.get(panel_width // self.lanes, 1)
        task_count = TASKS_PER_THREAD * thread_count if thread_count > 1 else 1
        block_count = max(ceil_divide(task_count, panel_count), row_count / MAX_BLOCK_ROWS)
        if row_count >= MIN_OWNED_ROWS * thread_count:
            # Each thread then gets the same rows as in a formula, and finds them in its cache.
            block_count = math.ceil(block_count / thread_count) * thread_count
        rows_per_block = max(2 * height, ceil_divide(row_count, math.ceil(block_count)))
        return split_range(row_count, rows_per_block, height)

    def launch(
        self,
        a: np.ndarray,
        b: np.ndarray,
        out: np.ndarray,
        bias: np.ndarray | None = None,
        scale: float = 1.0,
        epilogue: Epilogue = NO_EPILOGUE,
        has_row_bias: bool = False,
    ) -> None:
        """The addend of `epilogue` must have the strides of `out`."""
        addend, bounds = epilogue
        flags = 0 if bias is None else HAS_ROW_BIAS if has_row_bias else HAS_COLUMN_BIAS
        flags |= HAS_ADDEND * (addend is not None) | HAS_BOUNDS * (bounds is not None)
        multiply_blocks(
            self.task_count,
            self.instruction_count,
            a,
            b,
            out,
            out if bias is None else bias,  # a disabled operand is not read
            out if addend is None else addend,
            flags,
            scale,
            *(bounds or UNBOUNDED),
            self.a_rows,
            self.a_depths,
            self.out_rows,
            len(self.a_depths),
            self.b_stride,
            self.packing,
            self.prefetches,
            self.blocks,
            self.blocks.size // BLOCK_FIELDS // self.task_count,
            LANES=self.lanes,
            PANEL_WIDTH=MAX_PANEL_REGISTERS * self.lanes,
            PANEL_SIZE=MAX_PANEL_BYTES // self.itemsize,
            ITEMSIZE=self.itemsize,
        )
