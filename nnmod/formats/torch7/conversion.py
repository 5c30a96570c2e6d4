"""Converts Lua values to Python values, and Torch7's modules to nnmod's."""

from collections.abc import Callable, Iterable

from ...core.component import Component
from ...core.module import Module
from ..limits import DEPTH_MESSAGE, MAX_DEPTH, ModuleCounter
from .classes import CLASSES, is_component, is_supported
from .construction import ComponentBuilder
from .fields import Fields
from .parser import LuaObject, LuaStorage, LuaTable
from .registry import USER_CONVERTERS

_MALFORMED_FIELD_ERRORS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


class _LocatedError(ValueError):
    """An error whose message already names the module."""


class Converter:
    def __init__(self, lua_objects: Iterable[object]) -> None:
        self._lua_objects = lua_objects
        self._builder = ComponentBuilder()
        self._results: dict[LuaTable | LuaObject | LuaStorage, object] = {}
        self._ancestors: list[LuaTable | LuaObject] = []  # being converted, outermost first
        self._cast_module_ids: set[int] = set()
        self._module_counter = ModuleCounter()
        self._module_depths: dict[int, int] = {}

    def convert_value(self, stored: object) -> object:
        """Convert a value that is outside any module. A module gets its dtype here."""
        value = self._convert_cached(stored, self.convert_value)
        if isinstance(value, Module) and id(value) not in self._cast_module_ids:
            assert isinstance(stored, LuaObject)
            self._cast_module_ids.update(map(id, value._collect_descendants()))
            _cast_network(value, stored)
        return value

    def _convert_field(self, stored: object) -> object:
        """Convert a value inside a module. Its dtype is set later, with the enclosing network's."""
        return self._convert_cached(stored, self._convert_field)

    def _convert_cached(self, stored: object, convert_item: Callable[[object], object]) -> object:
        if not isinstance(stored, LuaTable | LuaObject | LuaStorage):
            return stored
        if stored in self._results:
            return self._results[stored]
        if isinstance(stored, LuaStorage):
            self._results[stored] = stored.convert_to_python()
            return self._results[stored]
        if stored in self._ancestors:
            raise ValueError("the module contains itself")
        if len(self._ancestors) >= MAX_DEPTH // 2:
            raise ValueError(DEPTH_MESSAGE)
        self._ancestors.append(stored)
        if isinstance(stored, LuaObject) and is_component(stored):
            self._results[stored] = self._convert_component(stored)
        else:
            self._convert_table(stored, convert_item)
        self._ancestors.pop()
        return self._results[stored]

    def _convert_table(
        self, stored: LuaTable | LuaObject, convert_item: Callable[[object], object]
    ) -> None:
        """Produce a list if the keys are 1 to n, and otherwise a dict. Functions are omitted.

        The result is cached before it is filled, because a table may refer to itself.
        """
        table = stored if isinstance(stored, LuaTable) else stored.fields
        entries = table.get_data_entries()
        if table.is_list(entries):
            items: list[object] = []
            self._results[stored] = items
            items.extend(convert_item(item) for item in table.get_sequence())
        else:
            mapping: dict[object, object] = {}
            self._results[stored] = mapping
            mapping.update((key, convert_item(item)) for key, item in entries.items())

    def _convert_component(self, stored: LuaObject) -> Component:
        if not is_supported(stored):
            raise _LocatedError(
                f"it has unsupported layers: {self._list_unsupported_classes()}. Add them with "
                "nnmod.formats.torch7.register, or read the weights with nn.load(path, raw=True)"
            )
        is_registered = stored.class_name in USER_CONVERTERS
        # A criterion is never cast, so each module inside it is a network of its own.
        is_module = is_registered or issubclass(CLASSES[stored.class_name], Module)
        convert = self._convert_field if is_module else self.convert_value
        fields = Fields(stored, convert, allows_nested_tables=is_registered)
        try:
            component = self._builder.build_component(fields)
            if isinstance(component, Module):
                self._validate_size(component)
        except _LocatedError:
            raise
        except _MALFORMED_FIELD_ERRORS as error:
            is_descriptive = isinstance(error, ValueError)
            cause = error if is_descriptive else f"a field is malformed ({error!r:.200})"
            raise _LocatedError(f"{stored.class_name} at byte {stored.offset}: {cause}") from error
        return component

    def _validate_size(self, module: Module) -> None:
        """Shared modules let a small file describe a huge or very deep network."""
        self._module_counter.add_module(module)
        child_depths = (self._module_depths.get(id(child), 1) for child in module._get_children())
        depth = self._module_depths[id(module)] = 2 + max(child_depths, default=0)
        if depth > MAX_DEPTH:
            raise ValueError(DEPTH_MESSAGE)

    def _list_unsupported_classes(self) -> str:
        offsets: dict[str, int] = {}
        for value in self._lua_objects:
            if isinstance(value, LuaObject) and is_component(value) and not is_supported(value):
                offsets.setdefault(value.class_name, value.offset)
        return ", ".join(f"{name} (at byte {offset})" for name, offset in offsets.items())


def _cast_network(network: Module, stored: LuaObject) -> None:
    """Use float64 if any parameter does, or, without parameters, if the stored output does."""
    modules = [member for member in network._collect_castable() if isinstance(member, Module)]
    dtypes = {weight.dtype.name for module in modules for weight in module._get_own_parameters()[0]}
    if dtypes:
        is_double = "float64" in dtypes
    else:
        output_dtype = getattr(stored.fields.get("output"), "dtype", None)
        is_double = output_dtype == "float64" or stored.fields.get("_type") == "torch.DoubleTensor"
    if is_double:
        network.double()
    else:
        network.float()
