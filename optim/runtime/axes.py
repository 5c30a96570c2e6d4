"""Merging axes, so that several arrays can be iterated together with few nested loops."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .arrays import Array, Shape


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # in bytes, one for each array
    reduced: bool = False


def broadcast_strides(array: Array, shape: Shape) -> Shape:
    """The strides of `array` when it is broadcast to `shape`; 0 along axes of size 1."""
    axes = zip(array.shape, array.strides, strict=True)
    strides = tuple(0 if size == 1 else stride for size, stride in axes)
    return (0,) * (len(shape) - array.ndim) + strides


def leading_order(shape: Shape, strides: Sequence[Shape]) -> Shape:
    """The memory order of the first of the largest arrays. Its broadcast axes do not move."""
    leading = max(strides, key=lambda array_strides: sum(stride != 0 for stride in array_strides))
    stored_axes = [axis for axis in range(len(shape)) if leading[axis]]
    by_stride = iter(sorted(stored_axes, key=lambda axis: -abs(leading[axis])))
    return tuple(next(by_stride) if leading[axis] else axis for axis in range(len(shape)))


def merge_axes(
    shape: Shape, strides: Sequence[Shape], order: Shape, reduced: Collection[int] = ()
) -> list[Axis]:
    """The axes in `order`, without those of size 1, and merged where every array allows it."""
    axes: list[Axis] = []
    for index in order:
        if shape[index] == 1:
            continue
        axis = Axis(shape[index], tuple(array[index] for array in strides), index in reduced)
        outer_strides = tuple(stride * axis.extent for stride in axis.strides)
        if axes and (axes[-1].strides, axes[-1].reduced) == (outer_strides, axis.reduced):
            axis = axis._replace(extent=axes.pop().extent * axis.extent)
        axes.append(axis)
    return axes
