"""Helpers for layers that operate along one axis."""

from collections.abc import Iterable
from types import EllipsisType
from typing import Self

from optim.runtime import Array, Shape

from ..core.axes import NO_ROLES, AxisRoles, get_array_roles, set_array_roles
from ..core.checks import validate_axis, validate_integer
from ..core.module import Module

type Subscript = tuple[int | slice | EllipsisType | None, ...]


class SampleRankModule(Module):
    """The base of layers that can be given the rank of one sample."""

    numInputDims: int | None = None

    def setNumInputDims(self, numInputDims: int | None) -> Self:
        """Set the number of axes of one sample. Any axes before them are batch axes."""
        self.numInputDims = validate_optional_integer(self, "numInputDims", numInputDims)
        return self


def validate_optional_integer(
    owner: object, name: str, value: object, minimum: int | None = 1
) -> int | None:
    return None if value is None else validate_integer(owner, name, value, minimum)


def build_index(axis: int, index: int | slice | None) -> Subscript:
    """The subscript that applies `index` to `axis`."""
    return (*[slice(None)] * axis, index)


def build_view_index(axis: int, index: int | slice | None) -> Subscript:
    """Like `build_index`, but the subscript yields a 0-d view instead of a scalar."""
    return (*build_index(axis, index), ...)


def insert_unit_axis(array: Array, axis: int) -> Array:
    """A view of `array` with a new axis of size 1."""
    return array[build_view_index(axis, None)]


def select_along_axis(array: Array, axis: int, index: int | slice) -> Array:
    """The view of `array` at `index` along `axis`. An integer index removes the axis."""
    return array[build_view_index(axis, index)]


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `axis` replaced by `sizes`, or removed if there are none."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def validate_new_axis(position: int, rank: int, sample_rank: int | None) -> int:
    """The index in the output of an axis that is inserted at `position`."""
    max_position = min(rank, sample_rank or rank)
    if not -rank - 1 <= position <= max_position:
        raise ValueError(
            f"cannot add an axis at {position} to an input with {rank} axes; "
            f"positions go from {-rank - 1} to {max_position}"
        )
    return validate_axis(position, rank + 1, sample_rank and sample_rank + 1)


def merge_roles(operands: Iterable[AxisRoles]) -> AxisRoles:
    """The roles of an array that combines `operands` whose axes are aligned."""
    result = NO_ROLES
    class_axes = set()
    for roles in operands:
        if roles.class_axis is not None:
            class_axes.add(roles.class_axis)
        if result.batch_axis is None:
            result = result if roles.batch_size is None else roles
        elif roles.batch_axis is None or roles.batch_size == 1:
            continue
        elif (roles.batch_axis, roles.batch_stride) != (result.batch_axis, result.batch_stride):
            raise ValueError(
                f"the entries have different batch layouts (axis {result.batch_axis} with stride "
                f"{result.batch_stride}, and axis {roles.batch_axis} with stride "
                f"{roles.batch_stride}), so combining them would mix the samples"
            )
    return result.with_class_axis(class_axes.pop() if len(class_axes) == 1 else None)


def track_concatenation(parts: Iterable[Array], output: Array, axis: int) -> None:
    """Assign the axis roles of `output`, which is `parts` concatenated along `axis`."""
    roles = merge_roles(map(get_array_roles, parts))
    roles.reject_batch_axis(axis)
    set_array_roles(output, roles)
