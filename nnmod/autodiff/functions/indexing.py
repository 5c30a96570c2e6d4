"""Slicing, and indexing by integers and by arrays of integers."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from optim.runtime import to_host
from optim.runtime.trace import Traced

from ...core.axes import AxisRoles
from .. import operations
from ..symbol import Symbol, implements
from .arguments import convert_to_symbols
from .shapes import insert_axes, move_axes, reshape_with_roles

type IndexArray = Symbol | np.ndarray


def _convert_entry(entry: Traced) -> Traced:
    """One entry of an index as None, an ellipsis, a slice, an int, or an array of integers."""
    if entry is None or entry is ...:
        return entry
    if isinstance(entry, slice):
        bounds = entry.start, entry.stop, entry.step
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(entry, Symbol):
        if entry.is_boolean:
            raise TypeError(
                f"indexing by a boolean array of shape {entry.shape} is not supported, as the "
                "result's shape would depend on its values; use np.where"
            )
        return entry
    array = to_host(entry)
    if array.dtype.kind not in "iu" and array.size:
        raise IndexError(f"an index must be an integer, a slice or integers, got {entry!r:.60}")
    return array.astype(np.int64) if array.ndim else int(array)


def _apply_slices(a: Symbol, selection: Sequence[int | slice]) -> Symbol:
    if all(entry == slice(None) for entry in selection):
        return a
    roles = a.roles
    for axis, entry in reversed(list(enumerate(selection))):
        size = a.shape[axis]
        if isinstance(entry, int):
            if not -size <= entry < size:
                raise IndexError(f"index {entry} is out of bounds for axis {axis} of {a.shape}")
            roles = roles.remove_axis(axis)
        if isinstance(entry, int) or range(size)[entry] != range(size):
            a.graph.reject_batch_axis("indexing", a, [axis])
    return a.graph.apply_operation(operations.Slice(tuple(selection)), [a], roles)


@implements("getitem")
def index_array(a: Symbol, index: Traced) -> Symbol:
    entries = list(map(_convert_entry, index if isinstance(index, tuple) else (index,)))
    remaining_count = a.ndim - sum(entry is not None and entry is not ... for entry in entries)
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    if remaining_count < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of shape {a.shape}: {index!r:.80}")
    # NumPy puts the axes of the index arrays first, unless those and the integers are adjacent.
    advanced = [
        i for i, entry in enumerate(entries) if isinstance(entry, int | Symbol | np.ndarray)
    ]
    is_adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
    start = ellipses[0] if ellipses else len(entries)
    entries[start : start + 1] = [slice(None)] * remaining_count
    selection = [x if isinstance(x, int | slice) else slice(None) for x in entries if x is not None]
    result = _apply_slices(a, selection)
    entries = [entry for entry in entries if not isinstance(entry, int)]
    if new_axes := [axis for axis, entry in enumerate(entries) if entry is None]:
        result = insert_axes(result, new_axes)
    arrays = {axis: x for axis, x in enumerate(entries) if isinstance(x, Symbol | np.ndarray)}
    return _gather_elements(result, arrays, min(arrays) if is_adjacent else 0) if arrays else result


def _normalize_indices(indices: Traced, count: int) -> Traced:
    """Validate `indices`, and count the negative ones from the end."""
    if isinstance(indices, Symbol):
        operations.validate_indices(indices.graph.evaluate_symbol(indices), count)
    elif message := operations.describe_invalid_index(indices, count):
        raise IndexError(message)
    return np.where(indices < 0, indices + count, indices)


def _find_gathered_roles(a: Symbol, arrays: dict[int, IndexArray], rank: int) -> AxisRoles:
    """The roles of a result whose first `rank` axes are those of the index arrays."""
    other_axes = [axis for axis in range(a.ndim) if axis not in arrays]
    roles = a.roles.map_axes(lambda axis: None if axis in arrays else rank + other_axes.index(axis))
    if a.roles.batch_axis in arrays:
        # As in x[np.arange(len(x)), labels], each sample may select from itself.
        indices = arrays[a.roles.batch_axis]
        count = a.shape[a.roles.batch_axis]
        if (
            isinstance(indices, np.ndarray)
            and count in indices.shape
            and np.array_equal(indices.ravel(), np.arange(count))
        ):
            roles = roles._replace(batch_axis=rank - indices.ndim + indices.shape.index(count))
        else:
            a.graph.reject_mixing("indexing", a.roles)
    symbols = [indices for indices in arrays.values() if isinstance(indices, Symbol)]
    index_roles = a.graph.merge_roles(symbols, rank)
    if roles.batch_axis is None and index_roles.batch_size is not None:
        return index_roles.with_class_axis(roles.class_axis)
    if index_roles.batch_axis not in (None, roles.batch_axis):
        a.graph.reject_mixing("indexing", a.roles)
    return roles


def _gather_elements(a: Symbol, arrays: dict[int, IndexArray], position: int) -> Symbol:
    """Index the axes that key `arrays`. The axes of the index arrays start at `position`."""
    graph = a.graph
    row_count = math.prod(a.shape[axis] for axis in arrays)
    if row_count > 2 ** (np.finfo(graph.dtype).nmant + 1):
        raise ValueError(
            f"the indexed axes of shape {a.shape} have {row_count} elements, more than "
            f"{graph.dtype} counts exactly; select with np.where and sum, or use double()"
        )
    rows: Traced = None
    for axis, indices in arrays.items():
        normalized = _normalize_indices(indices, a.shape[axis])
        rows = normalized if rows is None else rows * a.shape[axis] + normalized
    rows = graph.to_symbol(rows)
    roles = _find_gathered_roles(a, arrays, rows.ndim)
    moved = move_axes(a, list(arrays), range(len(arrays)))
    row_shape = moved.shape[len(arrays) :]
    table = reshape_with_roles(moved, (row_count, math.prod(row_shape)))
    inputs = [table, reshape_with_roles(rows, (rows.size,))]
    selected = graph.apply_operation(operations.TakeRows(), inputs)
    result = reshape_with_roles(selected, (*rows.shape, *row_shape), roles)
    return move_axes(result, range(rows.ndim), range(position, position + rows.ndim))


@implements("take")
def take_elements(a: Symbol, indices: Traced, axis: int | None = None) -> Symbol:
    if axis is None:
        return a.reshape(-1)[indices]
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), indices)]


@implements("take_along_axis")
def take_along_axis(arr: Traced, indices: Traced, axis: int = -1) -> Symbol:
    source, selected = convert_to_symbols(arr, indices)
    if source.ndim != selected.ndim:
        raise ValueError(
            f"np.take_along_axis needs indices of {source.ndim} axes, got shape {selected.shape}"
        )
    index: list[IndexArray] = list(np.indices(source.shape, sparse=True))
    index[axis] = selected
    return source[tuple(index)]


@implements("diagonal")
def select_diagonal(a: Symbol, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Symbol:
    matrices = move_axes(a, (axis1, axis2), (-2, -1))
    rows, columns = np.nonzero(np.eye(matrices.shape[-2], matrices.shape[-1], offset))
    return matrices[..., rows, columns]


@implements("trace")
def compute_trace(a: Symbol, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Symbol:
    return select_diagonal(a, offset, axis1, axis2).sum(-1)
