"""Maps classes to their names in a file and back, without importing anything."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator

from ...core.component import TRANSIENT_NAMES, Component, is_user_defined
from ...core.spelling import PyTorchMethod
from .schema import SCHEMAS_BY_CLASS, SCHEMAS_BY_NAME

_RESERVED_NAMES = TRANSIENT_NAMES | {"_builtin", "_computation", "_device"}


def get_serialized_name(component_class: type) -> str:
    """The schema's name for a built-in class, or "my.module:MyLayer" for a user's."""
    if is_user_defined(component_class):
        return f"{component_class.__module__}:{component_class.__qualname__}"
    if component_class not in SCHEMAS_BY_CLASS:
        raise TypeError(
            f"{component_class.__module__}.{component_class.__qualname__} has no serialized name; "
            "register one as nnmod.formats.native.schema describes"
        )
    return SCHEMAS_BY_CLASS[component_class].name


def is_reserved(component_class: type, attribute: str) -> bool:
    """Whether an instance attribute of this name would shadow a method or internal state."""
    if attribute in _RESERVED_NAMES or (attribute.startswith("__") and attribute.endswith("__")):
        return True
    if attribute == "type":  # a common name for a setting; nnmod never calls the method
        return False
    inherited = inspect.getattr_static(component_class, attribute, None)
    if isinstance(inherited, property | functools.cached_property | PyTorchMethod):
        return False
    return callable(inherited) or hasattr(inherited, "__get__")


def find_classes(names: Iterable[str]) -> dict[str, type[Component]]:
    """The class for each serialized name. Raises ValueError that lists all undefined ones."""
    user_classes = list(filter(is_user_defined, dict.fromkeys(iter_subclasses(Component))))
    classes = {}
    missing = []
    for name in dict.fromkeys(names):
        if name in SCHEMAS_BY_NAME:
            classes[name] = SCHEMAS_BY_NAME[name].component_class
        elif user_class := _find_user_class(name, user_classes):
            classes[name] = user_class
        else:
            missing.append(name.replace(":", "."))
    if missing:
        raise ValueError(
            f"the file uses classes that are not defined: {', '.join(missing)}. Define or import "
            "them before nn.load, which never imports what a file names"
        )
    return classes


def iter_subclasses(base: type[Component]) -> Iterator[type[Component]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def _find_user_class(name: str, candidates: list[type[Component]]) -> type[Component] | None:
    if name.startswith(("nnmod:", "nnmod.")):
        return None
    matches = [candidate for candidate in candidates if get_serialized_name(candidate) == name]
    if not matches:  # the class may have moved, as from a script to a package
        short_name = name.rpartition(":")[2].rpartition(".")[2]
        matches = [candidate for candidate in candidates if candidate.__name__ == short_name]
    if len(matching_names := sorted(set(map(get_serialized_name, matches)))) > 1:
        raise ValueError(
            f"the class {name} could be any of {', '.join(matching_names)}; define only one"
        )
    # A notebook keeps the earlier definitions of a class alive.
    current = list(filter(_is_current_definition, matches)) or matches
    return current[-1] if current else None


def _is_current_definition(user_class: type) -> bool:
    module_globals = getattr(sys.modules.get(user_class.__module__), "__dict__", {})
    return module_globals.get(user_class.__name__) is user_class
