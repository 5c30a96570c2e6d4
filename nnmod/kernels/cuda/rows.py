"""Gathering and scattering rows of a stack of tables (B, R, D), with one thread per element."""

from collections.abc import Callable, Hashable

import numpy as np

from optim.runtime import Array
from optim.runtime.arrays import get_element_strides
from optim.runtime.cuda.driver import get_device_id
from optim.runtime.cuda.programs import Program, choose_grid, define_types, launch_program

from ..arrays import contiguous
from ..conditions import Condition
from .validation import get_validator

_INTEGER_FIELDS = """
long long count, index_count, row_count, column_count, table_stride, row_stride, column_stride;
"""
_LOCATE_ELEMENT = """
const Index selection = i / (Index)column_count;
const long long row = indices[selection % (Index)index_count];
const bool is_valid = 0 <= row && row < row_count;
const long long offset = selection / (Index)index_count * table_stride
    + (is_valid ? row : 0) * row_stride + i % (Index)column_count * column_stride;
"""
_TAKE_FIELDS = f"const long long* indices; const T* table; T* rows; {_INTEGER_FIELDS}"
_TAKE_BODY = f"""FOR_EACH(i, count) {{ {_LOCATE_ELEMENT}
rows[i] = is_valid ? table[offset] : (T)0;
}}"""
_ADD_FIELDS = f"""const long long* indices; const T* rows; T* table; {_INTEGER_FIELDS}
long long skipped_row; double scale;"""
_ADD_BODY = f"""FOR_EACH(i, count) {{ {_LOCATE_ELEMENT}
if (is_valid && row != skipped_row) atomicAdd(table + offset, (T)scale * rows[i]);
}}"""


def _get_integer_arguments(table: Array, rows: Array) -> list[int]:
    return [rows.size, rows.shape[1], *table.shape[1:], *get_element_strides(table)]


def take_rows(out: Array, table: Array, indices: Array) -> None:
    program = Program("take_rows", define_types(out.dtype, out.size), _TAKE_FIELDS, _TAKE_BODY)
    integers = _get_integer_arguments(table, out)
    launch_program(program, choose_grid(out.size), [indices, table, out], integers)


def add_rows(table: Array, indices: Array, rows: Array, scale: float, skipped_row: int) -> None:
    program = Program("add_rows", define_types(rows.dtype, rows.size), _ADD_FIELDS, _ADD_BODY)
    arrays = [indices, contiguous(rows), table]
    integers = [*_get_integer_arguments(table, rows), skipped_row]
    launch_program(program, choose_grid(rows.size), arrays, integers, [scale])


def _format_index_error(
    index: float,
    dtype: np.dtype,
    find_error: Callable[..., str | None],
    arguments: tuple[Hashable, ...],
) -> str | None:
    return find_error(np.array([index], dtype), *arguments)


def convert_indices_deferred(
    indices: Array,
    values: Array,
    start: int,
    stop: int,
    find_error: Callable[..., str | None],
    arguments: tuple[Hashable, ...],
) -> None:
    """Convert `values` to the int64 `indices`.

    One outside `range(start, stop)` raises ValueError at a later call.
    `find_error(invalid_values, *arguments)` returns the message.
    """
    error_arguments = values.dtype, find_error, arguments
    condition = Condition(start, stop - 1, True, None, _format_index_error, error_arguments)
    get_validator(get_device_id(values)).check_values(values, condition, indices)
