"""What a method reads besides the attributes that the engine tracks: globals, enclosing variables,
class attributes and the fields of other objects. They are found from the names in its bytecode.
"""

import dis
import functools
import hashlib
import itertools
import random
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from optim.runtime import is_array, to_host

from ..core.component import Component

_LIBRARIES = sys.stdlib_module_names | {"cupy", "nnmod", "numpy", "optim", "scipy"}
_RANDOM_MODULES = ("cupy.random.", "numpy.random.", "random.", "secrets.")
_GENERATOR_TYPES = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random
_CHILD_ENTRY_POINTS = frozenset({"forward", "updateOutput"})  # which a `Call` runs
_SCALAR_TYPES = int, float, str, bytes, np.generic, types.NoneType


class _CodeNames(NamedTuple):
    globals: set[str]
    enclosing: set[str]
    attributes: set[str]
    imports: set[str]


@functools.lru_cache(1024)
def _collect_names(code: types.CodeType) -> _CodeNames:
    names = _CodeNames(set(), set(), set(), set())
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            # A list that is only appended to, such as a log, cannot affect the result.
            if (following.opname, following.argval) != ("LOAD_ATTR", "append"):
                scope = names.globals if instruction.opname == "LOAD_GLOBAL" else names.enclosing
                scope.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.attributes.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.imports.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, nested in zip(names, _collect_names(constant), strict=True):
                own.update(nested)
    return names


def _get_module_name(value: object) -> str:
    is_module = isinstance(value, types.ModuleType)
    return str(getattr(value, "__name__" if is_module else "__module__", ""))


def _is_library_code(value: object) -> bool:
    is_code = isinstance(value, type | types.ModuleType | np.ufunc) or callable(value)
    package = _get_module_name(value).partition(".")[0]
    return is_code and package in _LIBRARIES and not isinstance(value, Component)


def _is_generator(value: object) -> bool:
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        value = value.__self__
    is_random_code = f"{_get_module_name(value)}.".startswith(_RANDOM_MODULES)
    return is_random_code or isinstance(value, _GENERATOR_TYPES)


def describe_value(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Hashable:
    """A key that changes with `value`, even if it is edited in place."""
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)
    if is_array(value):
        return value.shape, value.dtype, hashlib.blake2b(to_host(value).tobytes()).digest()
    if isinstance(value, list | tuple | set | dict) and id(value) not in ancestor_ids:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return tuple(describe_value(item, (*ancestor_ids, id(value))) for item in items)
    return id(value)


def _read_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


class Dependencies:
    """The variables that the method `method_name` of `root` may read, directly or in callees."""

    def __init__(self, root: Component, method_name: str) -> None:
        self.readers: list[Callable[[], object]] = []
        """Each returns the current value of one variable."""
        self._method_name = method_name
        self._generator_paths: list[str] = []
        self._visited: dict[int, object] = {}
        self._attribute_names: set[str] = set()
        self._namespaces: list[tuple[str, Mapping[str, object], set[str], bool]] = []
        for base in type(root).__mro__:
            self._visit_value(vars(base).get(method_name), method_name)
        self._visit_value(root, "self")
        self._visit_attributes()
        if "rvs" in self._attribute_names:
            self._generator_paths.append("of scipy.stats (rvs)")

    def reject_generators(self) -> None:
        if self._generator_paths:
            raise TypeError(
                f"{self._method_name} uses the random generator {self._generator_paths[0]}, whose "
                "noise would be drawn once and repeated at each call; call a child module such as "
                "nn.Dropout or nn.WhiteNoise, or pass the noise as an input"
            )

    def _visit_attributes(self) -> None:
        """Follow each attribute name on each object, until neither set grows."""
        is_complete = False
        while not is_complete:
            is_complete = True
            for path, namespace, excluded_names, is_tracked in list(self._namespaces):
                for name in sorted(self._attribute_names - excluded_names):
                    excluded_names.add(name)
                    if name in namespace:
                        is_complete = False
                        if is_tracked:
                            self._visit_value(namespace[name], f"{path}.{name}")
                        else:
                            self._add_variable(
                                functools.partial(namespace.get, name), f"{path}.{name}"
                            )

    def _add_variable(self, read: Callable[[], object], path: str) -> None:
        value = read()
        if not _is_library_code(value):
            self.readers.append(read)
        self._visit_value(value, path)

    def _visit_value(self, value: Any, path: str) -> None:
        if isinstance(value, _SCALAR_TYPES) or is_array(value) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if _is_generator(value):
            self._generator_paths.append(path)
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._visit_value(item, f"{path}[{key!r}]")
        elif isinstance(value, types.MethodType):
            self._visit_value([value.__func__, value.__self__], path)
        elif isinstance(value, functools.partial):
            self._visit_value([value.func, value.args, value.keywords], path)
        elif isinstance(value, property):
            self._visit_value(value.fget, path)
        elif isinstance(value, staticmethod | classmethod):
            self._visit_value(value.__func__, path)
        elif isinstance(value, types.ModuleType):
            self._namespaces.append((path, vars(value), set(), _is_library_code(value)))
        elif _is_library_code(value):
            return
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        else:
            self._visit_object(value, path)

    def _visit_function(self, function: types.FunctionType) -> None:
        names = _collect_names(function.__code__)
        self._attribute_names |= names.attributes
        for name in sorted(names.globals & function.__globals__.keys()):
            self._add_variable(functools.partial(function.__globals__.get, name), name)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name in names.enclosing:
                self._add_variable(functools.partial(_read_cell, cell), name)
        for name in sorted(names.imports):
            self._visit_value(sys.modules.get(name), name)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                path = f"{function.__name__}.{name}"
                self._add_variable(functools.partial(getattr, function, name), path)

    def _visit_object(self, value: object, path: str) -> None:
        is_component = isinstance(value, Component)
        if not isinstance(value, type):
            # The engine tracks the attributes of the root and of its descendants.
            is_tracked = is_component and path.startswith("self")
            self._namespaces.append((path, getattr(value, "__dict__", {}), set(), is_tracked))
        for base in (value if isinstance(value, type) else type(value)).__mro__:
            if not _is_library_code(base):
                excluded_names = set(_CHILD_ENTRY_POINTS if is_component else ())
                self._namespaces.append((path, vars(base), excluded_names, False))
                self._visit_value(vars(base).get("__call__"), path)
                for name in () if isinstance(value, type) else vars(base).get("__slots__", ()):
                    self._add_variable(functools.partial(getattr, value, name, None), path)


def create_state_reader(root: Component, method_name: str) -> Callable[[], Hashable] | None:
    """A function that describes the method's dependencies, or None if it has none."""
    readers = Dependencies(root, method_name).readers
    return (lambda: tuple(describe_value(read()) for read in readers)) if readers else None
