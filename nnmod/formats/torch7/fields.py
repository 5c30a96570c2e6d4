"""Validated access to the fields of a stored module."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.views import get_base
from .parser import LuaObject, LuaStorage, LuaTable


def convert_index(index: object) -> int:
    """A 1-based Lua index as a 0-based one. Negative indices mean the same in both."""
    if type(index) is not int or index == 0:
        raise ValueError(f"{index!r:.40} is not an index")
    return index - 1 if index > 0 else index


class Fields:
    """`fields[name]` is a converted Python value, and `fields.raw` holds the Lua values."""

    def __init__(
        self, instance: object, convert: Callable[[object], Any], allows_nested_tables: bool = False
    ) -> None:
        if not isinstance(instance, LuaObject):
            raise ValueError(f"expected a module, found {type(instance).__name__}")
        self.class_name = instance.class_name
        self.raw = instance.fields
        self.convert = convert
        self._allows_nested_tables = allows_nested_tables

    @property
    def is_cudnn(self) -> bool:
        return self.class_name.startswith("cudnn.")

    def __contains__(self, name: str) -> bool:
        """An empty tensor counts as absent."""
        value = self.raw.get(name)
        return value is not None and (not isinstance(value, np.ndarray) or value.size > 0)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"the field {name!r} is missing")
        value = self.raw[name]
        items = value.values() if isinstance(value, LuaTable) else [value]
        # Either could expand to any size when a constructor iterates over it.
        if not self._allows_nested_tables and any(isinstance(item, LuaTable) for item in items):
            raise ValueError(f"the field {name!r} has tables within a table")
        if any(isinstance(item, np.ndarray) and item.size > get_base(item).size for item in items):
            raise ValueError(f"the field {name!r} has more elements than its storage")
        return self.convert(value)

    def get(self, name: str, default: object = None) -> Any:
        return self[name] if name in self else default

    def get_raw_list(self, name: str) -> list[Any]:
        """The unconverted Lua values of a list."""
        value = self.raw.get(name)
        if not isinstance(value, LuaTable | LuaStorage):
            raise ValueError(f"the field {name!r} is not a list")
        return value.get_sequence() if isinstance(value, LuaTable) else value.vector.tolist()

    def get_nested(self, *path: str | int) -> Fields:
        """The fields of an inner module, without building it. An integer indexes `modules`."""
        fields = self
        for key in path:
            is_field = isinstance(key, str)
            instance = fields.raw.get(key) if is_field else fields.get_raw_list("modules")[int(key)]
            fields = Fields(instance, self.convert)
        return fields

    def get_children(self) -> list[Fields]:
        return [Fields(instance, self.convert) for instance in self.get_raw_list("modules")]

    def get_dtype(self, name: str) -> np.dtype | None:
        """The dtype of a tensor, even an empty one."""
        return getattr(self.raw.get(name), "dtype", None)

    def find_functions(self, *names: str) -> list[str]:
        """Those of `names` that hold a Lua function. A table never holds nil, so None is one."""
        return [name for name in names if name in self.raw and self.raw[name] is None]
