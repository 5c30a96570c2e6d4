"""Encodes Python values as JSON, with arrays and components replaced by their indices."""

import base64
import collections
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from optim.runtime import Array, is_array

from ...core.component import Component, is_user_defined
from ...core.container import ModuleList
from ...core.module import Module, get_gradient_name
from ..limits import DEPTH_MESSAGE, MAX_DEPTH, ModuleCounter
from .attributes import collect_saved_attributes
from .classes import get_serialized_name, is_reserved
from .file import DTYPES, ComponentEntry
from .schema import collect_schemas, map_fields_to_attributes

MAX_STRING_ARRAY_CHARACTERS = 1 << 28

_TAGGED_COLLECTIONS = tuple, set, frozenset
_PLAIN_DICTS = dict, collections.OrderedDict


def validate_string_array(strings: Sequence[str | bytes]) -> None:
    """NumPy pads every string to the longest, so a small file could describe a huge array."""
    if len(strings) * max(map(len, strings), default=0) > MAX_STRING_ARRAY_CHARACTERS:
        raise ValueError(f"a string array has more than {MAX_STRING_ARRAY_CHARACTERS} characters")


class Encoder:
    """Enforces the decoder's limits too, so that every saved file can be loaded.

    `location` is a value's path from the root, such as "obj['model'].modules[2]".
    """

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.stored_array_ids: set[int] = set()  # excludes arrays that are only a module's gradient
        self.components: list[ComponentEntry] = []  # each comes after those that it refers to
        self._indices: dict[int, int] = {}  # the id of an array or component -> its index
        self._ancestor_ids: set[int] = set()
        self._heights: list[int] = []  # the nesting depth of each component's attributes
        self._max_depth = 0
        self._module_counter = ModuleCounter()
        self._is_reserved = functools.cache(is_reserved)
        self._get_fields = functools.cache(_map_attributes_to_fields)

    def encode_value(self, value: object, location: str, depth: int = 0) -> object:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if is_array(value) and not isinstance(value, np.ma.MaskedArray):
            return self._encode_array(value, location)
        if isinstance(value, np.generic) and value.dtype.name in DTYPES:
            return {"scalar": [value.dtype.name, self.encode_value(value.item(), location)]}
        if isinstance(value, np.str_ | np.bytes_):
            return self.encode_value(value.item(), location)
        if isinstance(value, np.dtype) and value.name in DTYPES:
            return {"dtype": value.name}
        if type(value) is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if type(value) is complex:
            return {"complex": repr(value)}
        if id(value) in self._ancestor_ids:
            raise ValueError(f"{location} refers back to a value that contains it")
        self._record_depth(depth + 1)
        self._ancestor_ids.add(id(value))
        encoded = self._encode_nested(value, location, depth + 1)
        self._ancestor_ids.remove(id(value))
        return encoded

    def _record_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(DEPTH_MESSAGE)
        self._max_depth = max(self._max_depth, depth)

    def _encode_nested(self, value: object, location: str, depth: int) -> object:
        value_type = type(value)
        if isinstance(value, Component):
            if id(value) not in self._indices:
                self._add_component(value, location, depth)
            index = self._indices[id(value)]
            self._record_depth(depth + self._heights[index])
            return {"component": index}
        # A foreign subclass, such as defaultdict, would load without its behaviour.
        if isinstance(value, dict) and (
            value_type in _PLAIN_DICTS or not is_user_defined(value_type)
        ):
            pairs = [
                [self.encode_value(part, f"{location}[{key!r}]", depth) for part in (key, item)]
                for key, item in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, slice | range):
            bounds = value.start, value.stop, value.step
            return {value_type.__name__: self._encode_items(bounds, location, depth)}
        if isinstance(value, Iterable) and value_type in (list, ModuleList, *_TAGGED_COLLECTIONS):
            items = self._encode_items(value, location, depth)
            return {value_type.__name__: items} if value_type in _TAGGED_COLLECTIONS else items
        raise _create_type_error(f"{location} is of type {value_type.__name__}")

    def _encode_items(self, items: Iterable[object], location: str, depth: int) -> list[object]:
        return [
            self.encode_value(item, f"{location}[{index}]", depth)
            for index, item in enumerate(items)
        ]

    def _encode_array(self, array: Array, location: str, is_stored: bool = True) -> object:
        if array.dtype.kind in "US":
            strings = array.ravel().tolist()
            validate_string_array(strings)
            return {"texts": [array.dtype.kind, array.shape, self.encode_value(strings, location)]}
        if array.dtype.name not in DTYPES:
            raise _create_type_error(f"{location} is an array of {array.dtype}")
        if id(array) not in self._indices:
            self._indices[id(array)] = len(self.arrays)
            self.arrays.append(array)
        if is_stored:
            self.stored_array_ids.add(id(array))
        return {"array": self._indices[id(array)]}

    def _add_component(self, component: Component, location: str, depth: int) -> None:
        outer_max_depth = self._max_depth
        self._max_depth = depth
        fields = self._encode_attributes(component, location, depth)
        self._heights.append(self._max_depth - depth)
        self._max_depth = outer_max_depth
        if isinstance(component, Module):
            self._module_counter.add_module(component)
        self._indices[id(component)] = len(self.components)
        self.components.append(
            {"class": get_serialized_name(type(component)), "attributes": fields}
        )

    def _encode_attributes(
        self, component: Component, location: str, depth: int
    ) -> dict[str, object]:
        component_class: type = type(component)
        field_names = self._get_fields(component_class)
        parameter_names = component.parameterNames if isinstance(component, Module) else ()
        gradient_names = set(map(get_gradient_name, parameter_names))
        fields = {}
        for name, value in collect_saved_attributes(component).items():
            if name == "_device":
                continue
            field = field_names.get(name, name)
            shadows_field = name not in field_names and name in field_names.values()
            if shadows_field or self._is_reserved(component_class, name):
                raise TypeError(
                    f"{location}.{name} shadows a method or field of {component_class.__name__}; "
                    "rename or delete the attribute"
                )
            if name in gradient_names and is_array(value):
                fields[field] = self._encode_array(value, f"{location}.{name}", is_stored=False)
            else:
                fields[field] = self.encode_value(value, f"{location}.{name}", depth)
        return fields


def _map_attributes_to_fields(component_class: type) -> dict[str, str]:
    attribute_names = map_fields_to_attributes(collect_schemas(component_class))
    return {attribute: field for field, attribute in attribute_names.items()}


def _create_type_error(cause: str) -> TypeError:
    return TypeError(
        f"{cause}. A file holds only modules, criterions, arrays, numbers, strings, None, and "
        "plain lists, tuples and dicts of them"
    )
