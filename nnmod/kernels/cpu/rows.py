"""Gathering and scatter-adding rows by index, in a batch of tables (B, R, D)."""

import numpy as np

from optim.runtime.arrays import get_element_strides
from optim.runtime.cores import getNumThreads
from optim.runtime.cpu.atomics import Pointer, offset
from optim.runtime.cpu.launch import kernel

from .layout import ceil_divide

ELEMENTS_PER_TASK = 4096
MIN_PARALLEL_WIDTH = 32  # for narrower rows, scanning the indices costs more than adding the rows

# Compile-time constants that each launch sets. They vectorize or remove the loop over a row.
IS_CONTIGUOUS = IS_SINGLE_COLUMN = True


@kernel
def _gather_rows(
    start: int,
    stop: int,
    tables: Pointer,
    indices: Pointer,
    out: Pointer,
    row_count: int,
    index_count: int,
    width: int,
    rows_per_task: int,
    out_row_count: int,
    table_stride: int,
    row_stride: int,
    column_stride: int,
) -> None:
    width = 1 if IS_SINGLE_COLUMN else width
    out_start = start * rows_per_task
    out_stop = min(stop * rows_per_task, out_row_count)
    for table_index in range(out_start // index_count, (out_stop - 1) // index_count + 1):
        table = offset(tables, table_index * table_stride)
        first_row = table_index * index_count
        for position in range(
            max(out_start - first_row, 0), min(out_stop - first_row, index_count)
        ):
            target = offset(out, (first_row + position) * width)
            index = indices[position]
            if np.uint64(index) < np.uint64(row_count):
                source = offset(table, index * row_stride)
                for column in range(width):
                    target[column] = source[column if IS_CONTIGUOUS else column * column_stride]
            else:
                for column in range(width):
                    target[column] = 0


def take_rows(out: np.ndarray, table: np.ndarray, indices: np.ndarray) -> None:
    batch_size, row_count, width = table.shape
    strides = get_element_strides(table)
    rows_per_task = ceil_divide(ELEMENTS_PER_TASK, width)
    out_row_count = batch_size * len(indices)
    _gather_rows(
        ceil_divide(out_row_count, rows_per_task),
        out_row_count * (4 + width // 4),
        table,
        indices,
        out,
        row_count,
        len(indices),
        width,
        rows_per_task,
        out_row_count,
        *strides,
        IS_CONTIGUOUS=strides[2] == 1,
        IS_SINGLE_COLUMN=width == 1,
    )


@kernel
def _scatter_add_rows(
    start: int,
    stop: int,
    tables: Pointer,
    indices: Pointer,
    sources: Pointer,
    scale: Pointer,
    skipped_row: int,
    row_count: int,
    index_count: int,
    width: int,
    shard_count: int,
    table_stride: int,
    row_stride: int,
    column_stride: int,
    source_table_stride: int,
    source_row_stride: int,
    source_column_stride: int,
) -> None:
    """A task owns every `shard_count`-th row of one table, so no two threads update one row."""
    factor = scale[0]
    width = 1 if IS_SINGLE_COLUMN else width
    for task in range(start, stop):
        table_index, shard = divmod(task, shard_count)
        table = offset(tables, table_index * table_stride)
        source_rows = offset(sources, table_index * source_table_stride)
        for position in range(index_count):
            index = indices[position]
            is_owned = IS_SINGLE_COLUMN or index & (shard_count - 1) == shard
            if is_owned and np.uint64(index) < np.uint64(row_count) and index != skipped_row:
                target = offset(table, index * row_stride)
                source = offset(source_rows, position * source_row_stride)
                for column in range(width):
                    value = source[column if IS_CONTIGUOUS else column * source_column_stride]
                    target[column if IS_CONTIGUOUS else column * column_stride] += factor * value


def add_rows(
    table: np.ndarray, indices: np.ndarray, rows: np.ndarray, scale: float, skipped_row: int
) -> None:
    batch_size, row_count, width = table.shape
    shard_count = 1
    if width >= MIN_PARALLEL_WIDTH:
        shard_count <<= ((getNumThreads() - 1) // batch_size).bit_length()
    table_strides = get_element_strides(table)
    source_strides = get_element_strides(rows)
    _scatter_add_rows(
        batch_size * shard_count,
        batch_size * len(indices) * (4 + width // 4),
        table,
        indices,
        rows,
        np.array([scale], table.dtype),
        skipped_row,
        row_count,
        len(indices),
        width,
        shard_count,
        *table_strides,
        *source_strides,
        IS_CONTIGUOUS=table_strides[2] == source_strides[2] == 1,
        IS_SINGLE_COLUMN=width == 1,
    )
