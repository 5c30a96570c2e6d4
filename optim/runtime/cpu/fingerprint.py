"""Hashing a function's code together with everything that it refers to.

File names, line numbers and modification times are not hashed, so the result is the same in every
installation, and functions from notebooks or `exec` need no special case.
"""

import enum
import hashlib
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.core.typing.templates import builtin_registry

# Definitions from these are hashed by name. The cache key includes their versions or sources.
_VERSIONED_PACKAGES = frozenset(
    {"numba", "numpy", "llvmlite", "builtins", "math", "cmath", "operator", "_operator", "random"}
    | {"abc", "collections", "contextlib", "enum", "functools", "itertools", "typing"}
)
VERSIONED_RUNTIME_MODULES = ("atomics", "instructions", "vectors")

_HASHED_BY_REPR = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice),
    *(np.generic, np.dtype, types.Type, ir.Type),
)
_NATIVE_FUNCTION_TYPES = type(len), type(np.add), type(np.sum)


def _is_versioned(module_name: str | None) -> bool:
    name = module_name or ""
    package, _, basename = name.rpartition(".")
    if package == __package__:
        return basename in VERSIONED_RUNTIME_MODULES
    return name.partition(".")[0] in _VERSIONED_PACKAGES


def _collect_names(code: CodeType) -> set[str]:
    """The global and attribute names that `code` and its nested functions use."""
    nested = (_collect_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*nested)


def hash_strings(strings: Iterable[str]) -> str:
    return hashlib.sha256(repr(list(strings)).encode()).hexdigest()


class Fingerprint:
    """The hash of `root`, following constants, defaults, closure cells and globals recursively."""

    def __init__(self, root: object) -> None:
        # False if some value has a type that cannot be hashed; `digest` is then no cache key.
        self.is_complete = True
        # The digest of each Numba function that `root` calls, callees before their callers.
        self.dispatchers: dict[Dispatcher, str] = {}
        self._definition_digests: dict[object, str] = {}
        self.digest = self._hash_value(root)

    def _hash_value(self, value: object, names: frozenset[str] = frozenset()) -> str:
        """Hash `value`. If it is a module, only its attributes in `names` are hashed."""
        if isinstance(value, enum.Enum):
            return self._hash_values([value.name, value.value])
        if isinstance(value, _HASHED_BY_REPR):
            return repr(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            contents = hashlib.sha256(value.tobytes()).hexdigest()
            return self._hash_values([value.dtype, value.shape, value.strides, contents])
        if isinstance(value, tuple | list):
            return self._hash_values([type(value), *value], names)
        if isinstance(value, dict):
            return self._hash_values(value.items(), names)
        if isinstance(value, set | frozenset):
            return hash_strings(sorted(map(self._hash_value, value)))
        if isinstance(value, CodeType):
            return self._hash_code(value)
        if isinstance(value, _Intrinsic):
            return self._hash_values([value._defn, value._prefer_literal])
        if isinstance(value, classmethod | staticmethod):
            return self._hash_value(value.__func__)
        if isinstance(value, property):
            return self._hash_value(value.fget)
        if isinstance(value, FunctionType | Dispatcher | ModuleType | type):
            return self._hash_definition(value, names)
        module_name = getattr(value, "__module__", None)
        if type(value) in _NATIVE_FUNCTION_TYPES and _is_versioned(module_name):
            return f"{module_name}.{getattr(value, '__name__', '')}"
        self.is_complete = False
        return ""

    def _hash_values(self, values: Iterable[object], names: frozenset[str] = frozenset()) -> str:
        return hash_strings(self._hash_value(value, names) for value in values)

    def _hash_definition(self, definition: object, names: frozenset[str]) -> str:
        """Hash a function, class or module once, although definitions may form cycles."""
        key = (definition, names) if isinstance(definition, ModuleType) else definition
        digests = self._definition_digests
        if key not in digests:
            digests[key] = f"cycle to definition {len(digests)}"
            if isinstance(definition, ModuleType):
                digests[key] = self._hash_module(definition, names)
            elif isinstance(definition, type):
                digests[key] = self._hash_class(definition)
            elif isinstance(definition, FunctionType):
                digests[key] = self._hash_function(definition)
            else:
                digests[key] = self._hash_dispatcher(definition)
        return digests[key]

    def _hash_code(self, code: CodeType) -> str:
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
        body = code.co_code, code.co_exceptiontable, code.co_names, code.co_freevars
        return self._hash_values([repr(arguments), repr(body), code.co_consts])

    def _hash_module(self, module: ModuleType, names: frozenset[str]) -> str:
        if _is_versioned(module.__name__):
            return module.__name__
        return self._hash_value(_select_items(vars(module), names), names)

    def _hash_class(self, cls: type) -> str:
        if _is_versioned(cls.__module__):
            return f"{cls.__module__}.{cls.__qualname__}"
        if issubclass(cls, tuple):
            return self._hash_values([cls.__name__, getattr(cls, "_fields", None)])
        if issubclass(cls, enum.Enum):
            return self._hash_values([cls.__base__, dict(cls.__members__)])
        members = {
            name: member
            for name, member in vars(cls).items()
            if not name.startswith("__") or isinstance(member, FunctionType)
        }
        return self._hash_values([cls.__bases__, members])

    def _hash_function(self, function: FunctionType) -> str:
        module_name = function.__globals__.get("__name__")
        if _is_versioned(module_name) and not function.__closure__:
            return f"{module_name}.{function.__qualname__}"
        names = frozenset(_collect_names(function.__code__))
        references = [
            function.__code__,
            function.__defaults__,
            function.__kwdefaults__,
            [cell.cell_contents for cell in function.__closure__ or ()],
            _select_items(function.__globals__, names),
            _find_overloads(function),
        ]
        return self._hash_values(references, names)

    def _hash_dispatcher(self, dispatcher: Dispatcher) -> str:
        # Explicit signatures convert the arguments. Inferred ones vary with the call history.
        signatures = None if dispatcher._can_compile else repr(dispatcher.nopython_signatures)
        options = dispatcher.targetoptions, dict(dispatcher.locals), signatures
        self.dispatchers[dispatcher] = self._hash_values([dispatcher.py_func, options])
        return self.dispatchers[dispatcher]


def _select_items(namespace: dict[str, object], names: frozenset[str]) -> dict[str, object]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _find_overloads(function: FunctionType) -> list[object]:
    """The implementations that `numba.extending.overload` has registered for `function`."""
    return [
        getattr(template, "_overload_func", template)
        for target, function_type in builtin_registry.globals
        if target is function
        for template in function_type.templates
    ]
