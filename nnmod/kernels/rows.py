"""Reading and adding to the rows of a table by index.

A table is (R, D), or a stack (B, R, D) of tables that all get the same indices. An index outside
the table is skipped, so these primitives stay in bounds whatever the indices hold.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from optim.runtime import Array, empty, invalidate_trace, on_gpu
from optim.runtime.arrays import FLOATS
from optim.runtime.context import LAUNCH_RECORDER, TRACER

from .arrays import contiguous, read_values
from .dispatch import convert_operands, has_kernels_for, load_backend, validate_destination
from .primitive import Primitive

type ErrorFinder = Callable[..., str | None]


class _TakeRows(Primitive):
    def run(self, outputs: Sequence[Array], inputs: Sequence[object]) -> None:
        if on_gpu(outputs[0]) and outputs[0].dtype not in FLOATS:
            invalidate_trace()
            load_backend("reference").take_rows(*outputs, *inputs)
        else:
            super().run(outputs, inputs)


class _ValidateIndices(Primitive):
    """The recorded form of `as_indices`."""

    is_barrier = True

    def run(self, outputs: Sequence[Array], inputs: Sequence[Any]) -> None:
        (indices,) = outputs
        values, start, stop, find_error, arguments, is_deferred = inputs
        recorder = LAUNCH_RECORDER.get()
        if recorder is not None and has_kernels_for(values):
            if not on_gpu(values):
                failed = load_backend("cpu").convert_indices(indices, values, start, stop)
                recorder.stop_if(failed, lambda: find_error(values, *arguments))
                return
            if is_deferred:
                convert = load_backend("cuda").convert_indices_deferred
                convert(indices, values, start, stop, find_error, arguments)
                return
        invalidate_trace()
        indices[...] = as_indices(values, start, stop, find_error, *arguments)


TAKE_ROWS = _TakeRows("take_rows")
ADD_ROWS = Primitive("add_rows")
VALIDATE_INDICES = _ValidateIndices("validate_indices", has_side_effects=True)


def _get_selection_shape(table: Array, indices: Array) -> tuple[int, ...]:
    if table.ndim not in (2, 3) or indices.ndim != 1 or indices.dtype != np.int64:
        raise ValueError(
            "expected a table with 2 or 3 axes and a vector of int64, "
            f"got {table.shape} and {indices.dtype} of {indices.shape}"
        )
    if on_gpu(table) != on_gpu(indices):
        raise TypeError("got arrays on both the CPU and the GPU; move them to one device")
    return (*table.shape[:-2], len(indices), table.shape[-1])


def _as_stack(table: Array) -> Array:
    return table if table.ndim == 3 else table[None]


def take_rows(table: Array, indices: Array) -> Array:
    """table[..., indices, :], of any real dtype, with zeros for an index outside the table."""
    out = empty(_get_selection_shape(table, indices), table)
    TAKE_ROWS([_as_stack(out)], [_as_stack(table), contiguous(indices)])
    return out


def add_rows(
    table: Array, indices: Array, rows: Array, scale: float = 1.0, skipped_row: int = -1
) -> None:
    """table[..., indices, :] += scale * rows, except for the row `skipped_row`.

    Repeated indices accumulate: on the CPU in their order, for any number of threads.
    """
    validate_destination(table, table.shape)
    if rows.shape != (expected := _get_selection_shape(table, indices)):
        raise ValueError(f"expected rows of shape {expected}, got {rows.shape}")
    stack, rows = map(_as_stack, convert_operands(table, rows))
    ADD_ROWS([stack], [contiguous(indices), rows, float(scale), int(skipped_row)], accumulates=True)


def as_indices(
    values: Array, start: int, stop: int, find_error: ErrorFinder, *arguments: Hashable
) -> Array:
    """`values` as int64, if they are integers in `range(start, stop)`.

    Otherwise `find_error(values, *arguments)` is raised as a ValueError. A replay on the CPU stops
    at this point. A training step on a GPU continues with a NaN loss, and a later call raises.
    """
    if (tracer := TRACER.get()) is not None and not tracer.is_specialized:
        indices = empty(values.shape, values, dtype=np.int64)
        options = start, stop, find_error, arguments, tracer.defers_index_errors
        VALIDATE_INDICES([indices], [contiguous(values), *options])
        return indices
    values = read_values(values)
    if message := find_error(values, *arguments):
        raise ValueError(message)
    return values.astype(np.int64, copy=False)
