"""Parses the Lua values in a Torch7 file, without interpreting them."""

import enum
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.views import create_strided_view
from ..limits import validate_view
from .streams import Stream

# nngraph writes each node inside the previous one, so a deep network nests deeply.
MAX_NESTING = 100_000
MAX_RANK = 32

_ARRAY_CLASS = re.compile(
    r"torch\.(?:Cuda|Cl)?(|Byte|Char|Short|Int|Long|Half|Float|Double)(Tensor|Storage)"
)
_ELEMENT_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "": "float32",  # torch.CudaTensor
    "Double": "float64",
}
_CLASSES_WITH_DEVICE_LIST = ("nn.GPU", "nn.DataParallelTable")  # may write it before their fields

type ParseTask[Result] = Generator[None, object, Result]
"""Parses a nested value without recursion. Each `yield` receives the next value in the file."""


class TypeTag(enum.IntEnum):
    """Precedes each value."""

    NIL = 0
    NUMBER = 1
    STRING = 2
    TABLE = 3
    OBJECT = 4
    BOOLEAN = 5
    UNINDEXED_FUNCTION = 6
    LEGACY_FUNCTION = 7
    FUNCTION = 8


class LuaTable(dict[Any, Any]):
    """A Lua table. It is hashed by identity, because it can be a key of another table."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __repr__ = object.__repr__

    def get_sequence(self) -> list[Any]:
        """The values under the keys 1, 2, 3 and so on, up to the first gap."""
        items: list[object] = []
        while len(items) + 1 in self:
            items.append(self[len(items) + 1])
        return items

    def get_data_entries(self) -> dict[Any, Any]:
        """The entries without functions. Under an integer key, a function remains as None."""
        return {key: item for key, item in self.items() if item is not None or type(key) is int}

    def is_list(self, entries: dict[Any, Any]) -> bool:
        """Whether `entries`, a subset of this table's, have the keys 1 to n."""
        return 0 < len(entries) == len(self.get_sequence())


class LuaVector(LuaTable):
    """A tds.Vec, which is a list even if it is empty."""

    def is_list(self, entries: dict[Any, Any]) -> bool:
        return True


@dataclass(eq=False)
class LuaObject:
    """An instance of a Torch class, such as nn.Linear. `offset` is its position in the file."""

    class_name: str
    offset: int
    fields: LuaTable = field(default_factory=LuaTable, repr=False)


@dataclass(eq=False)
class LuaStorage:
    vector: np.ndarray

    def convert_to_python(self) -> list[int] | np.ndarray:
        """A list for a LongStorage, which holds sizes, and otherwise the array."""
        return self.vector.tolist() if self.vector.dtype == np.int64 else self.vector


_TDS_TABLES = {"tds.Hash": LuaTable, "tds_hash": LuaTable, "tds.Vec": LuaVector}


class Parser:
    """Reads nil and functions as None, integral numbers as int, and tensors as arrays."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.objects: dict[int, object] = {}  # by the index that later references use
        self.has_tensor_data = False  # a non-empty tensor parses with only one width of a long

    def parse_value(self) -> object:
        tasks: list[ParseTask[object]] = []
        value = self._begin_value()
        while True:
            if isinstance(value, Generator):
                tasks.append(value)
                value = None
                if len(tasks) > MAX_NESTING:
                    raise ValueError(f"values are nested more than {MAX_NESTING} deep")
            if not tasks:
                return value
            try:
                tasks[-1].send(value)
            except StopIteration as finished:
                tasks.pop()
                value = finished.value
            else:
                value = self._begin_value()

    def _begin_value(self) -> object:
        """The next value, or the ParseTask that produces it."""
        match tag := self.stream.read_integer():
            case TypeTag.NIL:
                return None
            case TypeTag.NUMBER:
                number = self.stream.read_number()
                return int(number) if number.is_integer() and abs(number) <= 2**53 else number
            case TypeTag.STRING:
                return self._read_string()
            case TypeTag.BOOLEAN:
                return bool(self.stream.read_integer())
            case TypeTag.UNINDEXED_FUNCTION:
                return self._skip_function()
        if not TypeTag.NIL <= tag <= TypeTag.FUNCTION:
            raise ValueError(f"the file is damaged: {tag} is not the type tag of a Lua value")
        if (index := self.stream.read_integer()) in self.objects:
            return self.objects[index]
        if tag == TypeTag.TABLE:
            return self._parse_table(index)
        if tag == TypeTag.OBJECT:
            return self._parse_object(index)
        self.objects[index] = None
        return self._skip_function()

    def _read_string(self) -> str:
        # Lua strings are bytes; surrogateescape preserves those that are not UTF-8.
        return self.stream.read_bytes(self.stream.read_integer()).decode(errors="surrogateescape")

    def _read_longs(self, count: int) -> list[int]:
        return self.stream.read_vector(count, np.dtype(np.int64)).tolist()

    def _skip_function(self) -> ParseTask[None]:
        self.stream.read_bytes(self.stream.read_integer())
        yield  # its upvalues, which later values may refer to

    def _parse_table(self, index: int) -> ParseTask[LuaTable]:
        return (yield from self._parse_entries(index, LuaTable(), self.stream.read_integer()))

    def _parse_entries(self, index: int, table: LuaTable, entry_count: int) -> ParseTask[LuaTable]:
        self.objects[index] = table
        stores_keys = not isinstance(table, LuaVector)
        self.stream.begin_item(2 * entry_count)
        for number in range(1, entry_count + 1):
            key = (yield) if stores_keys else number
            value = yield
            table[LuaStorage(key) if isinstance(key, np.ndarray) else key] = value
        return table

    def _parse_object(self, index: int) -> ParseTask[object]:
        offset = self.stream.item_offset
        class_name = self._read_string()
        if class_name.startswith("V "):  # the oldest files have no version
            class_name = self._read_string()
        if not re.fullmatch(r"[\w.]{1,200}", class_name):
            raise ValueError(f"the file is damaged: {class_name!r:.40} is not a class name")
        if match := _ARRAY_CLASS.fullmatch(class_name):
            dtype = np.dtype(_ELEMENT_DTYPES[match[1]])
            if match[2] == "Tensor":
                self.objects[index] = yield from self._parse_tensor(dtype)
            else:
                (size,) = self._read_longs(1)
                self.objects[index] = LuaStorage(self.stream.read_vector(size, dtype))
            return self.objects[index]
        if class_name in _TDS_TABLES:
            (entry_count,) = self._read_longs(1)
            return (yield from self._parse_entries(index, _TDS_TABLES[class_name](), entry_count))
        if class_name == "tds.AtomicCounter":
            (self.objects[index],) = self._read_longs(1)
            return self.objects[index]
        instance = self.objects[index] = LuaObject(class_name, offset)
        if class_name == "torch.Timer":  # which writes nothing
            return instance
        fields = yield
        has_modules = isinstance(fields, LuaTable) and "modules" in fields
        if class_name in _CLASSES_WITH_DEVICE_LIST and not has_modules:
            fields = yield
        if not isinstance(fields, LuaTable):
            raise ValueError(f"{class_name} is damaged, or has a custom serialization format")
        instance.fields = fields
        return instance

    def _parse_tensor(self, dtype: np.dtype) -> ParseTask[np.ndarray]:
        if not 0 <= (rank := self.stream.read_integer()) <= MAX_RANK:
            raise ValueError(f"the file is damaged: a tensor has {rank} axes")
        shape = self._read_longs(rank)
        strides = self._read_longs(rank)
        (start,) = self._read_longs(1)
        if start < 1:
            raise ValueError(f"the file is damaged: a tensor starts at element {start}")
        storage = yield
        if not rank and (storage is None or isinstance(storage, LuaStorage)):
            return np.empty(0, dtype)
        if not isinstance(storage, LuaStorage) or storage.vector.dtype != dtype:
            raise ValueError(f"the file is damaged: a tensor has no storage of {dtype}")
        validate_view(storage.vector.size, start - 1, shape, strides)
        self.has_tensor_data = True
        return create_strided_view(storage.vector, start - 1, tuple(shape), tuple(strides))
