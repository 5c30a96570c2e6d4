"""Gathering a model's parameters, and their gradients, in one vector each."""

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optim.runtime import Array
from optim.runtime.cuda.driver import device_scope

from .attributes import add_tied_components, collect_arrays, rebind_arrays
from .devices import get_device, to_device
from .storage import Storage
from .views import Region, find_regions, get_byte_bounds, is_same_view

if TYPE_CHECKING:
    from .module import Module

RETIREMENT_REASON = (
    "some of its weights were gathered in another flat vector, of a parent or a tied network"
)


def flatten_parameters(model: Module, dtype: np.dtype, device: int | None) -> tuple[Array, Array]:
    """Make the parameters views of one vector, unless they already are, and likewise the gradients.

    Tied weights get one position, and so do their gradients, which therefore accumulate.
    """
    weights, gradients = model.parameters() or ([], [])
    for weight, gradient in zip(weights, gradients, strict=True):
        if weight.shape != gradient.shape:
            raise ValueError(f"a parameter of {weight.shape} has a gradient of {gradient.shape}")
    vectors = _find_disjoint_slices(weights, gradients, dtype, device)
    if vectors is not None:
        storages = list(map(Storage.get_or_create, vectors))
    else:
        owners = add_tied_components(model._collect_descendants(), weights + gradients)
        layout = _Layout(weights, collect_arrays(owners), dtype, device)
        weight_vector, moved_weights = layout.gather_weights()
        gradient_vector, moved_gradients = layout.gather_gradients(gradients)
        vectors = weight_vector, gradient_vector
        storages = list(map(Storage.get_or_create, vectors))
        rebind_arrays(owners, moved_weights | moved_gradients, RETIREMENT_REASON)
        if not all(storage.is_flat for storage in storages):  # moving one retired the other
            return flatten_parameters(model, dtype, device)
        if moved_weights and not all(map(Storage.holding, model.parameters()[0])):
            raise ValueError("parameters() must return arrays that are attributes of the module")
    # A model without parameters has no array that would keep its storages alive.
    vars(model).setdefault("_storages", {})[None] = set() if weights else set(storages)
    references = list(map(weakref.ref, storages))
    for module in model.listModules():
        module._join_flat_vectors(references)
    return vectors


def _find_disjoint_slices(
    weights: list[Array], gradients: list[Array], dtype: np.dtype, device: int | None
) -> tuple[Array, Array] | None:
    """The existing slices, if they can be found without looking at the rest of a larger model."""
    storage = Storage.holding(weights[0]) if weights else None
    if storage is None or storage.may_have_ties:
        return None
    layout = _Layout(weights, [], dtype, device)
    weight_vector, gradient_vector = layout.find_slice(weights), layout.find_slice(gradients)
    if weight_vector is None or gradient_vector is None:
        return None
    return weight_vector, gradient_vector


class _Layout:
    """The position of each parameter in the flat vector."""

    def __init__(
        self, weights: Sequence[Array], neighbours: list[Array], dtype: np.dtype, device: int | None
    ) -> None:
        self.weights = weights
        self.neighbours = neighbours  # arrays that must move with the weights that they overlap
        self.dtype = dtype
        self.device = device
        self.regions = find_regions(weights, neighbours)
        self.offsets = [0, *itertools.accumulate(region.size for region in self.regions)]
        self.size = self.offsets.pop()
        self._locations: dict[int, tuple[Region, int]] = {
            id(array): (region, offset)
            for region, offset in zip(self.regions, self.offsets, strict=True)
            for array in region.arrays
        }
        self._new_storages: list[Storage] = []  # alive here until the modules hold them

    def find_slice(self, arrays: Sequence[Array]) -> Array | None:
        """The slice of a live flat vector in which `arrays` already have this layout."""
        storage = Storage.holding(arrays[0]) if arrays else None
        if storage is None or (arrays[0].dtype, get_device(arrays[0])) != (self.dtype, self.device):
            return None
        first = self.weights[0]
        first_offset = (get_byte_bounds(first)[0] - self.regions[0].start) // first.itemsize
        start = storage.get_index(get_byte_bounds(arrays[0])[0]) - first_offset
        if not 0 <= start <= storage.vector.size - self.size:
            return None
        vector = storage.get_slice(start, start + self.size)
        pairs = zip(self.weights, arrays, strict=True)
        return vector if all(is_same_view(self._get_view(w, vector), a) for w, a in pairs) else None

    def gather_weights(self) -> tuple[Array, dict[int, Array]]:
        """The flat vector, and the new view of each array that moves, by the old one's id."""
        if (vector := self.find_slice(self.weights)) is not None:
            return vector, {}
        vector = self._allocate_vector()
        moved: dict[int, Array] = {}
        for region, offset in zip(self.regions, self.offsets, strict=True):
            moved |= region.copy_to(vector[offset : offset + region.size])
        return vector, moved

    def gather_gradients(self, gradients: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
        if (vector := self.find_slice(gradients)) is not None:
            return vector, {}
        vector = self._allocate_vector()
        moved: dict[int, Array] = {}
        weight_by_id = {id(g): weight for g, weight in zip(gradients, self.weights, strict=True)}
        for region in find_regions(gradients, self.neighbours):
            first = region.arrays[0]
            view = self._get_view(weight_by_id[id(first)], vector)
            with device_scope(self.device):
                view += to_device(first, self.device)
            for array in region.arrays:
                if id(array) in weight_by_id:
                    moved[id(array)] = self._get_view(weight_by_id[id(array)], vector)
                elif is_same_view(array, first):
                    moved[id(array)] = view
        return vector, moved

    def _allocate_vector(self) -> Array:
        storage = Storage.allocate(self.size, self.dtype, self.device)
        is_tied = any(len(region.arrays) > 1 for region in self.regions)
        storage.may_have_ties = is_tied
        self._new_storages.append(storage)
        return storage.vector

    def _get_view(self, weight: Array, vector: Array) -> Array:
        region, offset = self._locations[id(weight)]
        return region.get_view(weight, vector[offset : offset + region.size])
