"""The object that all components with arrays in one block of memory share.

Layers are tied when their arrays overlap. A cast or `getParameters` moves arrays to new memory,
and the storage tells it which other components must follow.
"""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from optim.runtime import Array, retire
from optim.runtime.memory import CACHE_LINE

from ..kernels.memory import get_address, get_allocation
from .devices import to_device
from .views import get_base

if TYPE_CHECKING:
    from .component import Component
    from .module import Module

# A user ties layers by assigning a plain array, so its storage must be found from the array alone.
_storages_by_allocation: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


class Storage:
    """One allocation and the components that hold views of it. They keep it alive."""

    def __init__(self, allocation: object) -> None:
        self.owners: weakref.WeakValueDictionary[int, Component] = weakref.WeakValueDictionary()
        self.is_flat = False
        """Whether it holds a flat vector that is not retired."""
        self.vector: Array
        self.may_have_ties = True
        """False if no two array objects in the flat vector overlap."""
        self.pickled_blocks: weakref.WeakValueDictionary[tuple[int, int], object] | None = None
        self.models_by_vector: dict[int, list[weakref.ref[Module]]] = {}
        """The models that returned each slice of the flat vector, by the slice's id."""
        self._allocation = allocation
        self._owns_vector = False
        self._slices: dict[tuple[int, int], Array] = {}

    @classmethod
    def get_or_create(cls, array: Array) -> Storage:
        allocation = get_allocation(array)
        storage = _storages_by_allocation.get(id(allocation))
        if storage is None:
            storage = _storages_by_allocation.setdefault(id(allocation), cls(allocation))
        return storage

    @classmethod
    def adopt_vector(cls, vector: Array) -> Storage:
        """The storage of `vector`, which becomes a flat vector unless it lies in one."""
        storage = cls.get_or_create(vector)
        if not storage.is_flat:
            storage.vector = vector
            storage._slices = {(0, vector.size): vector}
            storage.is_flat = True
            storage._owns_vector = False
        return storage

    @classmethod
    def allocate(cls, size: int, dtype: np.dtype, device: int | None) -> Storage:
        """The storage of a new flat vector of zeros."""
        block = to_device(np.zeros(size + CACHE_LINE, dtype), device)
        start = -get_address(block) % CACHE_LINE // dtype.itemsize
        storage = cls.adopt_vector(block[start : start + size])
        storage._owns_vector = True
        return storage

    @staticmethod
    def find(array: Array) -> Storage | None:
        return _storages_by_allocation.get(id(get_allocation(array)))

    @staticmethod
    def holding(array: Array) -> Storage | None:
        """The storage of the flat vector that `array` is a view of, unless that is retired."""
        storage = Storage.find(array)
        return storage if storage is not None and storage.is_flat else None

    def get_index(self, address: int) -> int:
        return (address - get_address(self.vector)) // self.vector.itemsize

    def get_slice(self, start: int, stop: int) -> Array:
        """A slice of the flat vector; the same object for the same bounds."""
        return self._slices.setdefault((start, stop), self.vector[start:stop])

    def retire(self, reason: str) -> None:
        """Make optimizers reject the flat vector and its slices, which also become read-only."""
        if self.is_flat:
            self.is_flat = False
            retire(get_base(self.vector), reason)
            if self._owns_vector and isinstance(self.vector, np.ndarray):
                for vector in self._slices.values():  # the layers' own views stay writable
                    vector.flags.writeable = False
            for owner in list(self.owners.values()):
                owner._invalidate_caches()


def find_owners(arrays: Iterable[Array]) -> list[Component]:
    """The components that hold an array in the same allocation as one of `arrays`."""
    storages = {storage for array in arrays if (storage := Storage.find(array)) is not None}
    return list({id(c): c for storage in storages for c in list(storage.owners.values())}.values())
