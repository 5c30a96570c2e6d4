"""The converter for each module class."""

from collections.abc import Callable
from typing import Any

from ...core.module import Module
from ..native.schema import SCHEMAS_BY_CLASS

type Converter = Callable[..., Any]
"""`convert(graph, module, x)` adds nodes, and returns their result's name or names."""

_CONVERTERS: dict[type | str, Converter] = {}
# A subclass that overrides one of these computes something else than its base class.
_FORWARD_METHODS = {"forward", "updateOutput", "function", "_map", "_reduce_axis", "_step"}


def register[Function: Converter](*classes: type | str) -> Callable[[Function], Function]:
    """Decorate `convert(graph, module, x)`, which adds nodes and returns their result's name.

    It applies to `classes` and to their subclasses that keep the forward computation. A built-in
    class may be identified by its serialized name, such as "nnmod.caffe:Net".
    """
    for module_class in classes:
        if not isinstance(module_class, type | str):
            raise TypeError(
                f"register takes classes, as in @register(MyLayer); got {module_class!r}"
            )

    def add_converter(converter: Function) -> Function:
        _CONVERTERS.update(dict.fromkeys(classes, converter))
        return converter

    return add_converter


def find_converter(module: Module) -> Converter | None:
    if "updateOutput" in vars(module):
        return None
    for module_class in type(module).__mro__:
        converter = _CONVERTERS.get(module_class)
        if converter is None and module_class in SCHEMAS_BY_CLASS:
            converter = _CONVERTERS.get(SCHEMAS_BY_CLASS[module_class].name)
        if converter or _FORWARD_METHODS & vars(module_class).keys():
            return converter
    return None
