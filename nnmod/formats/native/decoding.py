"""Builds values from a file's description, which is untrusted input."""

import base64
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.component import Component
from ...core.module import Module
from ..limits import DEPTH_MESSAGE, MAX_DEPTH, ModuleCounter
from .classes import find_classes, is_reserved
from .encoding import validate_string_array
from .file import DTYPES, ComponentEntry, Description
from .schema import Attributes, collect_schemas, map_fields_to_attributes

_COLLECTION_TYPES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_STRING_DECODERS: dict[str, Callable[[str], object]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "dtype": DTYPES.__getitem__,
}


def decode_description(description: Description, arrays: list[np.ndarray]) -> object:
    classes = find_classes(entry["class"] for entry in description["components"])
    decoder = _Decoder(arrays)
    for entry in description["components"]:
        decoder.add_component(classes[entry["class"]], entry)
    return decoder.decode_value(description["value"], 0)


class _Decoder:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._components: list[Component] = []
        self._heights: list[int] = []  # the nesting depth of each component's attributes
        self._max_depth = 0
        self._module_counter = ModuleCounter()
        self._is_reserved = functools.cache(is_reserved)

    def decode_value(self, encoded: object, depth: int) -> Any:
        if isinstance(encoded, list):
            self._record_depth(depth + 1)
            return [self.decode_value(item, depth + 1) for item in encoded]
        if not isinstance(encoded, dict):
            return encoded
        ((tag, content),) = encoded.items()
        if tag == "array":
            return self._arrays[content]
        if tag == "component":
            self._record_depth(depth + 1 + self._heights[content])
            return self._components[content]
        if tag == "dict":
            self._record_depth(depth + 1)
            return dict(self.decode_value(pair, depth) for pair in content)
        if tag in _COLLECTION_TYPES:
            return _COLLECTION_TYPES[tag](self.decode_value(content, depth))
        if tag in ("slice", "range"):
            return (slice if tag == "slice" else range)(*self.decode_value(content, depth))
        if tag == "scalar":
            dtype_name, number = content
            return DTYPES[dtype_name].type(self.decode_value(number, depth))
        if tag == "texts":
            dtype_kind, shape, strings = content
            return _create_string_array(dtype_kind, shape, self.decode_value(strings, 0))
        return _STRING_DECODERS[tag](content)

    def _record_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(DEPTH_MESSAGE)
        self._max_depth = max(self._max_depth, depth)

    def add_component(self, component_class: type[Component], entry: ComponentEntry) -> None:
        self._max_depth = 0
        attributes = self._decode_attributes(component_class, entry)
        component = component_class.__new__(component_class)
        component.__setstate__(attributes)
        if isinstance(component, Module):
            if component._skips_gradInput:
                component.gradInput = None
            self._module_counter.add_module(component)
        self._components.append(component)
        self._heights.append(self._max_depth)

    def _decode_attributes(self, component_class: type, entry: ComponentEntry) -> Attributes:
        class_name = component_class.__name__
        schemas = collect_schemas(component_class, entry["class"])
        attribute_names = map_fields_to_attributes(schemas)
        attributes = {}
        for field, encoded in entry["attributes"].items():
            name = attribute_names.get(field, field)
            if self._is_reserved(component_class, name):
                raise ValueError(f"the file would replace {class_name}.{name}, which is not data")
            attributes[name] = self.decode_value(encoded, 0)
        if (dtype := attributes.get("_dtype")) not in (None, "float32", "float64"):
            raise ValueError(f"the file is damaged: a {class_name} has the dtype {dtype!r:.40}")
        for schema in reversed(schemas):
            if schema.upgrade:
                schema.upgrade(attributes)
        return attributes


def _create_string_array(
    dtype_kind: str, shape: list[int], strings: list[str | bytes]
) -> np.ndarray:
    if any(type(string) not in (str, bytes) for string in strings):
        raise ValueError("the file is damaged: a string array holds a value of another type")
    validate_string_array(strings)
    return np.array(strings, {"U": str, "S": bytes}[dtype_kind]).reshape(shape)
