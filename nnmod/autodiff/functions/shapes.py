"""Reshaping, transposing, joining and splitting."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from optim.runtime import Shape
from optim.runtime.trace import Traced

from ...core.axes import NO_ROLES, AxisRoles
from .. import operations
from ..symbol import IMPLEMENTATIONS, Symbol, implements
from .arguments import convert_to_symbols

type Axes = int | Sequence[int]

IMPLEMENTATIONS.update(
    ndim=lambda a: a.ndim,
    shape=lambda a: a.shape,
    size=lambda a, axis=None: a.size if axis is None else a.shape[axis],
    ravel=lambda a: a.reshape(-1),
    matrix_transpose=lambda x: x.mT,
)


def _create_placeholder(shape: Shape) -> np.ndarray:
    """An array without memory, on which NumPy validates arguments and derives shapes."""
    return np.broadcast_to(False, shape)


def reshape_with_roles(a: Symbol, shape: Sequence[int], roles: AxisRoles = NO_ROLES) -> Symbol:
    return a.graph.apply_operation(operations.Reshape(tuple(shape)), [a], roles)


@implements("reshape")
def reshape_array(a: Symbol, shape: Axes) -> Symbol:
    shape = _create_placeholder(a.shape).reshape(shape).shape
    try:
        roles = a.roles.reshape(a.shape, shape)
    except ValueError:
        a.graph.reject_mixing(f"reshaping {a.shape} to {shape}", a.roles)
        roles = NO_ROLES
    return reshape_with_roles(a, shape, roles)


@implements("expand_dims")
def insert_axes(a: Symbol, axis: Axes) -> Symbol:
    inserted = normalize_axis_tuple(axis, a.ndim + np.size(axis))
    shape = np.expand_dims(_create_placeholder(a.shape), inserted).shape
    positions = [position for position in range(len(shape)) if position not in inserted]
    return reshape_with_roles(a, shape, a.roles.map_axes(positions.__getitem__))


@implements("squeeze")
def remove_axes(a: Symbol, axis: int | Shape | None = None) -> Symbol:
    if axis is None:  # the batch axis stays, so that a batch of one is like any other
        axis = tuple(i for i, size in enumerate(a.shape) if size == 1 and i != a.roles.batch_axis)
    shape = _create_placeholder(a.shape).squeeze(axis).shape
    roles = a.roles
    for removed in sorted(normalize_axis_tuple(axis, a.ndim), reverse=True):
        roles = roles.remove_axis(removed)
    return reshape_with_roles(a, shape, roles)


@implements("transpose")
def transpose_array(a: Symbol, axes: Sequence[int] | None = None) -> Symbol:
    order = normalize_axis_tuple(tuple(range(a.ndim)[::-1]) if axes is None else axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(f"transpose needs {a.ndim} axes for shape {a.shape}, got {axes}")
    return a.graph.apply_operation(operations.Transpose(order), [a], a.roles.map_axes(order.index))


@implements("swapaxes")
def swap_axes(a: Symbol, axis1: int, axis2: int) -> Symbol:
    order = list(range(a.ndim))
    first, second = normalize_axis_tuple((axis1, axis2), a.ndim, allow_duplicate=True)
    order[first], order[second] = second, first
    return transpose_array(a, order)


@implements("moveaxis")
def move_axes(a: Symbol, source: Axes, destination: Axes) -> Symbol:
    # Axis i of the placeholder has size i, so the result's shape is the permutation.
    placeholder = _create_placeholder(tuple(range(a.ndim)))
    return transpose_array(a, np.moveaxis(placeholder, source, destination).shape)


@implements("broadcast_to")
def broadcast_array(array: Symbol, shape: Axes) -> Symbol:
    shape = np.broadcast_to(_create_placeholder(array.shape), shape).shape
    roles = array.graph.merge_roles([array], len(shape))
    return array.graph.apply_operation(operations.Broadcast(shape), [array], roles)


@implements("concatenate")
def concatenate_arrays(arrays: Sequence[Traced], axis: int | None = 0) -> Symbol:
    parts = convert_to_symbols(*arrays)
    if axis is None:
        return concatenate_arrays([part.reshape(-1) for part in parts])
    graph = parts[0].graph
    axis = normalize_axis_index(axis, parts[0].ndim)
    for part in parts:
        graph.reject_batch_axis("concatenating", part, [axis])
    roles = graph.merge_roles(parts, parts[0].ndim)
    result = graph.apply_operation(operations.Concatenate(axis), parts, roles)
    result.is_boolean = all(part.is_boolean for part in parts)
    return result


@implements("stack")
def stack_arrays(arrays: Sequence[Traced], axis: int = 0) -> Symbol:
    parts = [insert_axes(part, axis) for part in convert_to_symbols(*arrays)]
    return concatenate_arrays(parts, axis)


def slice_axis(
    a: Traced, axis: int, start: int | None, stop: int | None, step: int | None = None
) -> Traced:
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), slice(start, stop, step))]


@implements("array_split")
def split_unevenly(ary: Symbol, indices_or_sections: Axes, axis: int = 0) -> list[Symbol]:
    if isinstance(indices_or_sections, int | np.integer):
        parts = np.array_split(_create_placeholder((ary.shape[axis],)), indices_or_sections)
        indices_or_sections = list(itertools.accumulate(map(len, parts[:-1])))
    edges = [None, *map(operator.index, indices_or_sections), None]
    return [slice_axis(ary, axis, start, stop) for start, stop in itertools.pairwise(edges)]


@implements("split")
def split_array(ary: Symbol, indices_or_sections: Axes, axis: int = 0) -> list[Symbol]:
    if isinstance(indices_or_sections, int | np.integer) and ary.shape[axis] % indices_or_sections:
        raise ValueError(
            f"np.split cannot divide axis {axis} of shape {ary.shape} "
            f"into {indices_or_sections} equal parts"
        )
    return split_unevenly(ary, indices_or_sections, axis)


@implements("unstack")
def unstack_array(x: Symbol, *, axis: int = 0) -> tuple[Symbol, ...]:
    return tuple(move_axes(x, axis, 0))


@implements("flip")
def flip_axes(m: Symbol, axis: Axes | None = None) -> Symbol:
    for flipped in range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim):
        m = slice_axis(m, flipped, None, None, -1)
    return m


@implements("roll")
def roll_axes(a: Symbol, shift: Axes, axis: Axes | None = None) -> Symbol:
    if axis is None:
        return roll_axes(a.reshape(-1), shift, 0).reshape(a.shape)
    for amount, rolled in np.broadcast(shift, axis):
        if edge := -int(amount) % max(a.shape[rolled], 1):
            parts = slice_axis(a, rolled, edge, None), slice_axis(a, rolled, None, edge)
            a = concatenate_arrays(parts, rolled)
    return a


def _repeat_along(a: Symbol, axis: int, count: int, inserted_axis: int) -> Symbol:
    """Broadcast a new axis before or after `axis` to `count`, and merge the two."""
    expanded = insert_axes(a, inserted_axis)
    repeated = broadcast_array(
        expanded, (*a.shape[:inserted_axis], count, *a.shape[inserted_axis:])
    )
    return repeated.reshape(*a.shape[:axis], a.shape[axis] * count, *a.shape[axis + 1 :])


@implements("repeat")
def repeat_elements(a: Symbol, repeats: int, axis: int | None = None) -> Symbol:
    if axis is None:
        return repeat_elements(a.reshape(-1), repeats, 0)
    axis = normalize_axis_index(axis, a.ndim)
    if np.ndim(repeats):
        return a.take(np.repeat(np.arange(a.shape[axis]), repeats), axis)
    return _repeat_along(a, axis, operator.index(repeats), axis + 1)


@implements("tile")
def tile_array(A: Symbol, reps: Axes) -> Symbol:
    counts = np.atleast_1d(reps).tolist()
    result = insert_axes(A, tuple(range(len(counts) - A.ndim)))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        if count != 1:
            result = _repeat_along(result, axis, count, axis)
    return result


@implements("pad")
def pad_array(
    array: Symbol, pad_width: Traced, mode: str = "constant", *, constant_values: Traced = 0
) -> Symbol:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TypeError(f"np.pad is not supported with mode={mode!r}")
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    values = np.broadcast_to(constant_values, (array.ndim, 2)).tolist()
    for axis, (width, value) in enumerate(zip(widths, values, strict=True)):
        if any(width) and mode != "constant":
            array = array.take(np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
        elif any(width):
            before, after = (
                np.full((*array.shape[:axis], size, *array.shape[axis + 1 :]), fill)
                for size, fill in zip(width, value, strict=True)
            )
            array = concatenate_arrays([x for x in (before, array, after) if x.shape[axis]], axis)
    return array


@implements("diff")
def compute_differences(a: Symbol, n: int = 1, axis: int = -1) -> Symbol:
    for _ in range(n):
        a = slice_axis(a, axis, 1, None) - slice_axis(a, axis, None, -1)
    return a


@implements("tril")
def select_lower_triangle(m: Traced, k: int = 0) -> Traced:
    return np.where(np.tri(m.shape[-2], m.shape[-1], k, dtype=bool), m, np.zeros_like(m))


@implements("triu")
def select_upper_triangle(m: Traced, k: int = 0) -> Traced:
    return np.where(np.tri(m.shape[-2], m.shape[-1], k - 1, dtype=bool), np.zeros_like(m), m)
