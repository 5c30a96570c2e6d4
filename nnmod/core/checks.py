"""Validation of a layer's constructor arguments and input shapes."""

import math
from types import EllipsisType

from optim.runtime import Array
from optim.validation import require_float, require_integer

from ..trees import ArrayTree, get_shapes, is_table

type ShapePattern = tuple[int | str | EllipsisType, ...]


def expect_shape(array: Array, *patterns: ShapePattern, hint: str = "") -> None:
    """Require one of `patterns`. A string matches any size, and a leading `...` any axes."""
    shape = array.shape
    for pattern in patterns:
        sizes = pattern[1:] if pattern[:1] == (...,) else pattern
        leading_count = len(shape) - len(sizes)
        if leading_count == 0 or (leading_count > 0 and sizes is not pattern):
            pairs = zip(sizes, shape[leading_count:], strict=True)
            if all(type(size) is str or size == actual for size, actual in pairs):
                return
    expected = " or ".join(str(p).replace("'", "").replace("Ellipsis", "...") for p in patterns)
    raise ValueError(f"expected {expected}, got {shape}" + (f"; {hint}" if hint else ""))


def expect_table(value: ArrayTree, length: int | None = None) -> None:
    """Require a table of `length` entries, or of at least one."""
    if not is_table(value) or (not value if length is None else len(value) != length):
        actual = f"one of {len(value)}" if is_table(value) else f"an array of {get_shapes(value)}"
        raise ValueError(f"expected a list of {length or 'one or more'} entries, got {actual}")


def expect_array(value: object) -> None:
    """Require something other than a table or None."""
    if value is None:
        raise TypeError("expected an array, got None")
    if is_table(value):
        raise TypeError(
            f"expected one array, got a list of {len(value)}. A list is a table; "
            "to make a batch of it, use np.stack"
        )


def expect_arrays(value: ArrayTree, length: int | None = None) -> None:
    """Require a table as `expect_table` does, without nested tables."""
    expect_table(value, length)
    for entry in value:
        expect_array(entry)


def validate_axis(axis: int, rank: int, sample_rank: int | None = None) -> int:
    """`axis` as a non-negative index. With `sample_rank`, it counts after the batch axes."""
    batch_rank = max(rank - sample_rank, 0) if sample_rank else 0
    shifted = axis + batch_rank if axis >= 0 else axis
    if not -rank <= shifted < rank:
        raise ValueError(
            f"there is no axis {axis} in an input with {rank} axes (they count from 0)"
        )
    return shifted % rank


def validate_integer(owner: object, name: str, value: object, minimum: int | None = 1) -> int:
    """The constructor argument `name` of `owner` as an int."""
    return require_integer(f"{type(owner).__name__}: {name}", value, minimum)


def validate_float(
    owner: object, name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """The constructor argument `name` of `owner` as a float in a closed interval."""
    return require_float(f"{type(owner).__name__}: {name}", value, minimum, maximum)
