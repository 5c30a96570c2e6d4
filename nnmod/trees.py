"""Array trees. A tree is an array, or a table: a list of trees."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, overload

import numpy as np

from optim.runtime import Array, Shape

if TYPE_CHECKING:
    from typing import TypeIs


class Table(Protocol):
    """A list or tuple of trees. Unlike `Sequence`, this protocol does not match a string."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __contains__(self, value: object, /) -> bool: ...
    def count(self, value: Any, /) -> int: ...

    @overload
    def __getitem__(self, index: int, /) -> Any: ...
    @overload
    def __getitem__(self, index: slice, /) -> Table: ...


type ArrayTree = Array | Table
type ShapeTree = Shape | list[ShapeTree] | None

_TABLE_TYPES = list, tuple


def is_table(value: object) -> TypeIs[Table]:
    return isinstance(value, _TABLE_TYPES)


def map_arrays(function: Callable[..., object], *trees: object) -> Any:
    """The tree of `function` applied to the corresponding leaves of `trees`. None stays None."""
    if isinstance(trees[0], _TABLE_TYPES):
        entries = zip(*trees, strict=True)
        return [map_arrays(function, *items) for items in entries]
    return None if trees[0] is None else function(*trees)


def iter_leaves(tree: object) -> Iterator[Any]:
    """The leaves in depth-first order, without None."""
    if isinstance(tree, _TABLE_TYPES):
        return (leaf for item in tree for leaf in iter_leaves(item))
    return iter(() if tree is None else (tree,))


def get_shapes(tree: object) -> ShapeTree:
    """The shape of an array, or the list of its entries' shapes for a table."""
    if type(tree) is np.ndarray:
        return tree.shape
    return map_arrays(lambda leaf: getattr(leaf, "shape", ()), tree)
