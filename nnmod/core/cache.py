"""The state that each model keeps between calls: its metadata, its graphs and its lock."""

import copy
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.array_like import convert_array_like
from optim.runtime import Array
from optim.runtime.arrays import get_device
from optim.runtime.context import TRACER, USE_REFERENCE
from optim.runtime.registry import Multipliers

from ..execution.arena import Arena
from ..execution.function import CallCounts, TracedFunction
from ..execution.graph import Graph
from ..execution.traced_scalar import Scalars
from ..trees import is_table
from .component import Component
from .hooks import ACTIVE_HOOKS
from .metadata import Fingerprint, ModelMetadata
from .storage import Storage

if TYPE_CHECKING:
    from .curvature import Point
    from .forward import ForwardBinding
    from .inference import Replica

MAX_METADATA_COUNT = 16  # structures, such as modes, whose graphs can be found again

_caches_for_fork: weakref.WeakSet[ModelCache] = weakref.WeakSet()


class ModelCache:
    """Components report their changes to the caches of the models that contain them.

    So a call checks one flag, and a change to one model costs the others nothing.
    """

    metadata: ModelMetadata

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.needs_refresh = True
        self.version = 0
        """Counts the changes of structure or attributes."""
        self.scalars: Scalars = ()
        """The float attributes, which are inputs of the graphs rather than part of their keys."""
        self.counts = CallCounts()
        self.flat: tuple[Array, Array] | None = None
        self.multipliers: Multipliers | None = None
        self.value_key: Hashable = None
        """For a criterion: equal for any two that one graph can serve."""
        self.latest_forward: ForwardBinding | None = None
        self.latest_bindings: dict[str, Any] = {}
        """For a criterion: the binding of the latest call of "loss" and of "gradient". For a
        model on a GPU: that of the latest "step"."""
        self.replica: Replica | None = None
        self.curvature_point: Point | None = None
        self._is_structure_stale = True
        self._are_scalars_stale = False
        self._object_ids: list[int] = []
        self._watched: list[Any] = []
        self._watched_copies: list[Any] = []
        self._metadata_by_key: dict[Hashable, ModelMetadata] = {}
        self.functions: dict[object, TracedFunction[Any]] = {}
        """The traced functions so far, by their trace function."""
        self._arenas: dict[object, Arena] = {}
        _caches_for_fork.add(self)

    def invalidate_structure(self) -> None:
        self._is_structure_stale = self.needs_refresh = True

    def invalidate_scalars(self) -> None:
        self._are_scalars_stale = self.needs_refresh = True

    def clear_graphs(self) -> None:
        """Free the graphs and their memory."""
        self.functions = {}
        self._arenas = {}
        self.latest_forward = None
        self.latest_bindings = {}
        self.replica = None
        self.curvature_point = None

    def release_arrays(self) -> None:
        """Drop every reference to the model's arrays, some of which have moved."""
        self.clear_graphs()
        self.flat = None
        self._metadata_by_key = {}
        self._object_ids = []
        if hasattr(self, "metadata"):
            self.metadata.referenced_objects = []
        self.invalidate_structure()

    def get_function(
        self, trace: Callable[..., Any], variant: Hashable = None
    ) -> TracedFunction[Any]:
        """The model's traced function for `trace`. Each `variant` has its own graphs and memory."""
        name = trace if variant is None else (trace, variant)
        function = self.functions.get(name)
        if function is None:
            function = self.functions[name] = TracedFunction(
                trace, self.get_arena(name), self.counts
            )
        return function

    def get_graphs(self) -> list[Graph]:
        """The optimized graphs of the forward passes and steps. Each prints as a listing."""
        functions = self.functions.values()
        return [compiled.graph for f in functions for compiled in f.get_compiled_graphs()]

    def create_function(self, trace: Callable[..., Any]) -> TracedFunction[Any]:
        """A traced function that the caller keeps. All those for one `trace` share an arena."""
        return TracedFunction(trace, self.get_arena(trace), self.counts)

    def get_arena(self, name: Hashable) -> Arena:
        """All arenas of a model share their scratch memory."""
        if name not in self._arenas:
            scratch = next((arena.scratch for arena in self._arenas.values()), None)
            self._arenas[name] = Arena(self.metadata.device, scratch)
        return self._arenas[name]

    def refresh(self, root: Component) -> None:
        if not self._is_structure_stale and self._has_edited_collection():
            self._is_structure_stale = True
        if not (self._is_structure_stale or self._are_scalars_stale):
            return
        with self.lock:
            is_structure_stale = self._is_structure_stale
            try:
                # Cleared first, so that a change by another thread meanwhile is not lost.
                self._is_structure_stale = self._are_scalars_stale = False
                if is_structure_stale:
                    self._refresh_structure(root)
                self._refresh_scalars(root)
                self.version += 1
                if TRACER.get() is not None:  # attributes may hold symbolic values for now
                    self._is_structure_stale = True
                is_stale = self._is_structure_stale or self._are_scalars_stale
                self.needs_refresh = is_stale or bool(self._watched)
            except BaseException:
                self._is_structure_stale = self.needs_refresh = True
                raise

    def _has_edited_collection(self) -> bool:
        try:
            return self._watched != self._watched_copies
        except ValueError:  # an array was replaced, and the comparison is ambiguous
            return True

    def _refresh_structure(self, root: Component) -> None:
        components = root._collect_descendants()
        for component in components:
            if component._observers is None:
                component._observers = weakref.WeakValueDictionary()
            component._observers[id(self)] = self
        fingerprint = Fingerprint(components)
        metadata = self._metadata_by_key.get(fingerprint.key) or ModelMetadata(
            components, fingerprint
        )
        object_ids = [*map(id, fingerprint.referenced_objects), id(metadata.device)]
        if object_ids != self._object_ids:
            # The graphs would keep alive arrays that the model no longer holds.
            latest_forward = self.latest_forward
            self.clear_graphs()
            self.latest_forward = latest_forward
            self._metadata_by_key = {}
            self._object_ids = object_ids
            self.flat = None
        if len(self._metadata_by_key) >= MAX_METADATA_COUNT:
            del self._metadata_by_key[next(iter(self._metadata_by_key))]
        self.metadata = self._metadata_by_key[fingerprint.key] = metadata
        self._watched = fingerprint.watched_collections
        self._watched_copies = list(map(copy.copy, self._watched))
        self.multipliers = None
        self.value_key = None
        if self.flat and not (metadata.builtin and all(map(Storage.holding, self.flat))):
            self.flat = None

    def _refresh_scalars(self, root: Component) -> None:
        others = self.metadata.others
        self.scalars = tuple(
            vars(others[index - 1] if index else root)[name]
            for index, name in self.metadata.scalar_names
        )


def get_cache(component: Component) -> ModelCache:
    """The up-to-date cache of the model or criterion whose root is `component`."""
    cache = component._cache
    if cache is None:
        cache = vars(component).setdefault("_cache", ModelCache())
    if cache.needs_refresh:
        cache.refresh(component)
    return cache


def may_replay() -> bool:
    """False within a trace, on the reference backend, and while a hook observes the calls."""
    return TRACER.get() is None and not USE_REFERENCE.get() and ACTIVE_HOOKS.get() is None


def get_signature(tree: Any) -> Hashable:
    """All about an input that a graph depends on."""
    if type(tree) is np.ndarray:
        return tree.shape, tree.dtype
    if (device := get_device(tree)) is not None:
        return tree.shape, tree.dtype, device
    if is_table(tree):
        return tuple(map(get_signature, tree))
    return get_signature(convert_array_like(tree))


def _reset_locks_after_fork() -> None:
    """A thread that held a model's lock does not exist in the child, and would never release it."""
    for cache in list(_caches_for_fork):
        if cache.lock.acquire(blocking=False):
            cache.lock.release()
        else:
            cache.lock = threading.RLock()
            cache.clear_graphs()
            cache.invalidate_structure()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks_after_fork)
