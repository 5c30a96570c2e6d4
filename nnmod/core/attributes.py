"""Finding and replacing the objects in a component's attributes, lists and dicts included."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from optim.runtime import Array, is_array

from ..trees import iter_leaves
from .storage import find_owners

if TYPE_CHECKING:
    from .component import Component


def iter_attribute_leaves(value: object) -> Iterator[Any]:
    return iter_leaves(list(value.values()) if type(value) is dict else value)


def is_numeric_array(value: object) -> bool:
    return is_array(value) and value.dtype.kind in "fiub"


def collect_arrays(components: Iterable[Component]) -> list[Array]:
    values = (value for component in components for value in component._iter_attribute_values())
    return list(filter(is_numeric_array, values))


def substitute_objects(value: Any, replacements: Mapping[int, object]) -> object:
    """`value` with each object replaced by the entry for its id, if it has one."""
    if type(value) is dict or isinstance(value, list | tuple):
        if not any(id(leaf) in replacements for leaf in iter_attribute_leaves(value)):
            return value
        if type(value) is dict:
            return {key: substitute_objects(item, replacements) for key, item in value.items()}
        items = [substitute_objects(item, replacements) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return replacements.get(id(value), value)


def add_tied_components(components: list[Component], arrays: Iterable[Array]) -> list[Component]:
    """`components`, and those outside them that may hold a view of one of `arrays`."""
    return list({id(c): c for c in (*components, *find_owners(arrays))}.values())


def rebind_arrays(components: list[Component], moved: dict[int, Array], reason: str) -> None:
    """Replace arrays, given by their ids, and retire the flat vectors that they were part of."""
    for component in components if moved else ():
        for name, value in component._get_settings().items():
            if (new_value := substitute_objects(value, moved)) is not value:
                component._retire_flat_vectors(reason)
                setattr(component, name, new_value)
                for cache in component._iter_observers():
                    cache.release_arrays()
