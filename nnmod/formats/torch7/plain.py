"""Converts parsed Lua values to plain Python data, without building any module."""

from typing import Any

from .parser import LuaObject, LuaStorage, LuaTable

CLASS_KEY = "__typename"  # as in a Torch class's metatable


def convert_to_plain_data(root: object) -> object:
    """Tables become lists or dicts, and objects become dicts with their class under `CLASS_KEY`.

    Shared and cyclic references are preserved. It does not recurse, as nngraph's nodes nest deeply.
    """
    results: dict[LuaTable | LuaObject, Any] = {}
    pending: list[tuple[Any, dict[Any, Any]]] = []

    def get_result(stored: object) -> object:
        """The converted value. A container is still empty, and is filled from `pending`."""
        if isinstance(stored, LuaStorage):
            return stored.convert_to_python()
        if not isinstance(stored, LuaTable | LuaObject):
            return stored
        if stored not in results:
            table = stored if isinstance(stored, LuaTable) else stored.fields
            entries = _remove_reverse_index(table.get_data_entries())
            if isinstance(stored, LuaObject):
                results[stored] = {CLASS_KEY: stored.class_name}
            else:
                results[stored] = [] if table.is_list(entries) else {}
            pending.append((results[stored], entries))
        return results[stored]

    result = get_result(root)
    while pending:
        container, entries = pending.pop()
        if isinstance(container, list):
            container.extend(get_result(entries[index + 1]) for index in range(len(entries)))
        else:
            container.update((key, get_result(value)) for key, value in entries.items())
    return result


def _remove_reverse_index(entries: dict[Any, Any]) -> dict[Any, Any]:
    """nngraph's lists also map each of their items, a table or an object, to its index."""
    return {
        key: value
        for key, value in entries.items()
        if not (isinstance(key, LuaTable | LuaObject) and type(value) is int)
        or entries.get(value) is not key
    }
