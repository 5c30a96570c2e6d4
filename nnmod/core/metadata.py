"""What holds for a whole model until one of its components changes."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from optim.runtime import Array, is_array

from .attributes import is_numeric_array, iter_attribute_leaves
from .component import Component
from .multipliers import get_frozen_names

MAX_CALLBACK_COUNT = 256  # tracing takes time in proportion to callbacks times operations
MAX_WATCHED_LENGTH = 256  # a longer list or dict is data, not a setting; it is compared by id

_RUNTIME_FLOAT = ("float",)


class _WatchedState:
    """Compares unequal, like an edited list to its copy, once the result of `read` changes."""

    def __init__(self, read: Callable[[], Hashable]) -> None:
        self.read = read
        self.value = read()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WatchedState) and self.read() == other.value


class Fingerprint:
    """A hashable description of components: all that a graph depends on, except for floats."""

    def __init__(self, components: list[Component]) -> None:
        self.referenced_objects: list[object] = list(components[1:])
        """They stay alive, so that their ids stay unique."""
        self.watched_collections: list[Any] = []
        """The lists and dicts that could change without an assignment."""
        self.scalar_names: list[tuple[int, str]] = []
        """The component index and the attribute name of each float."""
        self.key = tuple(map(self._describe_component, components, range(len(components))))

    def _describe_component(self, component: Component, index: int) -> Hashable:
        is_traceable = component._is_traceable()
        entries: list[Hashable] = [id(component), is_traceable]
        for name, value in component._get_settings().items():
            if is_traceable and type(value) is float:
                self.scalar_names.append((index, name))
                entries.append((name, _RUNTIME_FLOAT))
            elif is_traceable or component._affects_structure(name, None, value):
                entries.append((name, self.describe_value(value)))
        return *entries, self.describe_external_state(component) if is_traceable else None

    def describe_external_state(self, component: Component) -> Hashable:
        if (read := component._create_state_reader()) is None:
            return None
        self.watched_collections.append(state := _WatchedState(read))
        return state.value

    def describe_value(self, value: Any) -> Hashable:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        is_module_list = isinstance(value, list) and type(value) is not list  # reports its changes
        if is_module_list or (
            isinstance(value, tuple | list | dict) and len(value) <= MAX_WATCHED_LENGTH
        ):
            if type(value) in (list, dict):
                self.watched_collections.append(value)
            items = value.items() if isinstance(value, dict) else value
            return tuple(map(self.describe_value, items))
        if not isinstance(value, Component):
            self.referenced_objects.append(value)
        return "id", id(value)


class ModelMetadata:
    """Facts about a model or a criterion. It does not refer to the root, so it forms no cycle."""

    def __init__(self, components: list[Component], fingerprint: Fingerprint) -> None:
        self.others = components[1:]
        """The root's descendants."""
        castable = components[0]._collect_castable() if self.others else components
        self.cast = next((c._dtype for c in castable if c._dtype), None)
        """The dtype that it was explicitly cast to, if any."""
        self.dtype = np.dtype(self.cast or "float32")
        self.device = next((c._device for c in castable if c._device is not None), None)
        self.keeps_integers = any(getattr(c, "integers", None) == "index" for c in components)
        self.builtin = all(component._builtin for component in components)
        self.has_frozen_parameters = any(map(get_frozen_names, components))  # type: ignore[arg-type]
        self.untraceable_ids = frozenset(id(c) for c in components if not c._is_traceable())
        self.replayable = not self.untraceable_ids
        self.can_trace = (
            id(components[0]) not in self.untraceable_ids
            and len(self.untraceable_ids) <= MAX_CALLBACK_COUNT
        )
        self.scalar_names = fingerprint.scalar_names
        self.referenced_objects = fingerprint.referenced_objects


def find_eager_ids(components: list[Component], opaque_ids: Collection[int]) -> set[int]:
    """The ids of the opaque components and of all that they refer to, which they may read."""
    eager_ids: set[int] = set()
    stack = [component for component in components if id(component) in opaque_ids]
    while stack:
        if id(component := stack.pop()) not in eager_ids:
            eager_ids.add(id(component))
            stack += [v for v in component._iter_attribute_values() if isinstance(v, Component)]
    return eager_ids


def collect_constants(component: Component) -> list[Array]:
    """The array attributes whose values tracing may have read: not parameters or buffers."""
    if hasattr(component, "modules"):  # a container only routes arrays
        return []
    buffer_names = getattr(component, "bufferNames", ())
    return [
        leaf
        for name, value in component._get_settings().items()
        if name not in buffer_names and not (is_array(value) and component._is_parameter(name))
        for leaf in iter_attribute_leaves(value)
        if is_numeric_array(leaf)
    ]


def get_metadata(component: Component) -> ModelMetadata:
    """The current metadata. It is the same object for as long as the structure is the same."""
    from .cache import get_cache  # which imports this module

    return get_cache(component).metadata
