"""Keeping arrays that share memory tied through `pickle` and `copy.deepcopy`.

Both copy each view on its own. So a view is stored as a position in a block, and the block is
stored once. The pickler keeps a block alive until it finishes; until then, other components find
it through their storage.
"""

import weakref
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optim.runtime import Array, Shape
from optim.runtime.arrays import get_element_strides

from ..kernels import as_strided
from ..kernels.memory import get_address
from .attributes import collect_arrays, is_numeric_array
from .storage import Storage
from .views import Region, create_strided_view, find_regions, get_byte_bounds

if TYPE_CHECKING:
    from .component import Component


class PickledBlock:
    def __init__(self, vector: Array, is_flat: bool) -> None:
        self.vector = vector
        self.is_flat = is_flat


class PickledView(NamedTuple):
    block: PickledBlock
    offset: int
    shape: Shape
    strides: Shape

    def restore_array(self) -> tuple[Array, Storage]:
        """The view, and its storage, which must stay alive until a component holds the view."""
        vector = self.block.vector
        storage = (Storage.adopt_vector if self.block.is_flat else Storage.get_or_create)(vector)
        return create_strided_view(vector, self.offset, self.shape, self.strides), storage


def create_flat_blocks(components: list[Component]) -> list[PickledBlock]:
    """A block for each flat vector that the arrays of `components` span from end to end."""
    bounds: dict[Storage, tuple[int, int]] = {}
    for array in collect_arrays(components):
        if array.size and (storage := Storage.holding(array)):
            start, stop = get_byte_bounds(array)
            lowest, highest = bounds.get(storage, (start, stop))
            bounds[storage] = min(lowest, start), max(highest, stop)
    return [
        _register_block(storage, PickledBlock(storage.vector, is_flat=True))
        for storage, span in bounds.items()
        if span == get_byte_bounds(storage.vector)
    ]


def encode_view(value: object) -> object:
    """A `PickledView` if `value` is an array that shares memory with another, else `value`."""
    if not (isinstance(value, np.ndarray) or is_numeric_array(value)):
        return value
    array: Array = value  # type: ignore[assignment]
    if not array.size or (storage := Storage.find(array)) is None:
        return array
    block = _find_block(storage, array)
    if block is None:
        if storage.is_flat and not storage.may_have_ties:
            return array
        neighbours = collect_arrays(list(storage.owners.values()))
        (region,) = find_regions([array], neighbours)
        if all(other is array for other in region.arrays):
            return array
        block = _register_block(storage, PickledBlock(_view_region(region), is_flat=False))
    offset = (get_address(array) - get_address(block.vector)) // array.itemsize
    return PickledView(block, offset, array.shape, get_element_strides(array))


def _find_block(storage: Storage, array: Array) -> PickledBlock | None:
    start, stop = get_byte_bounds(array)
    for (block_start, block_stop), block in list((storage.pickled_blocks or {}).items()):
        assert isinstance(block, PickledBlock)
        if block_start <= start and stop <= block_stop and block.vector.dtype == array.dtype:
            return block
    return None


def _register_block(storage: Storage, block: PickledBlock) -> PickledBlock:
    if storage.pickled_blocks is None:
        storage.pickled_blocks = weakref.WeakValueDictionary()
    registered = storage.pickled_blocks.setdefault(get_byte_bounds(block.vector), block)
    assert isinstance(registered, PickledBlock)
    return registered


def _view_region(region: Region) -> Array:
    """All memory from the region's first byte to its last, as a vector."""
    lowest = min(region.arrays, key=lambda array: get_byte_bounds(array)[0])
    reversed_axes = tuple(axis for axis, stride in enumerate(lowest.strides) if stride < 0)
    ascending = np.flip(lowest, reversed_axes) if reversed_axes else lowest
    stop = max(get_byte_bounds(array)[1] for array in region.arrays)
    size = (stop - get_address(ascending)) // lowest.itemsize
    return as_strided(ascending, (size,), (lowest.itemsize,))
