"""Limits on the contents of a model file. Real models stay far below them."""

from collections.abc import Sequence

from ..core.module import Module

MAX_DEPTH = 200  # of nested modules and tables
MAX_MODULE_COUNT = 1_000_000  # a shared module counts once per use
DEPTH_MESSAGE = f"values are nested more than {MAX_DEPTH} deep"


class ModuleCounter:
    """Counts modules once per use, which bounds the time that a walk over a network takes."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def add_module(self, module: Module) -> None:
        """Raise ValueError if `module` exceeds the limit. Its children must be added first."""
        count = 1 + sum(self._counts.get(id(child), 1) for child in module._get_children())
        if count > MAX_MODULE_COUNT:
            raise ValueError(f"a network unfolds to more than {MAX_MODULE_COUNT:,} modules")
        self._counts[id(module)] = count


def validate_view(size: int, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Raise ValueError unless the view lies within a vector of `size` elements."""
    if len(shape) != len(strides) or any(type(n) is not int for n in (offset, *shape, *strides)):
        raise ValueError(f"an array's shape {shape!r:.80} or strides {strides!r:.80} are malformed")
    extents = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first = offset + sum(extent for extent in extents if extent < 0)
    last = offset + sum(extent for extent in extents if extent > 0)
    is_in_bounds = first >= 0 and last < size
    if min(shape, default=0) < 0 or (all(shape) and not is_in_bounds):
        raise ValueError(
            f"an array of shape {tuple(shape)} does not fit its storage of {size} elements"
        )
