"""Running a user's method on a copy of `self` whose arrays are symbols."""

import functools
from collections.abc import Sequence
from typing import Any

from optim.runtime import Array

from ..core.attributes import is_numeric_array
from ..core.component import Component
from ..core.module import Module
from ..kernels.memory import get_allocation_id
from ..trees import ArrayTree, iter_leaves, map_arrays
from .graph import ExpressionGraph
from .symbol import Symbol


class Binding:
    """Copies of a component and its descendants, in which a child's `forward` adds a step.

    So arithmetic on any array attribute joins the graph, and is repeated at each replay.
    """

    def __init__(
        self, graph: ExpressionGraph, root: Component, parameters: Sequence[Array] = ()
    ) -> None:
        self.parameter_positions: dict[int, int] = {}
        """For each parameter's value index, its position in `parameters`."""
        self._graph = graph
        self._root = root
        self._positions = {id(array): position for position, array in enumerate(parameters)}
        self._copies: dict[int, object] = {}
        self._snapshots: list[tuple[str, Any, dict[object, object]]] = []
        graph.parameter_allocation_ids.update(map(get_allocation_id, parameters))

    def call_method(self, name: str, *arguments: object) -> Any:
        """The tree of symbols that the root's method `name` returns."""
        result = getattr(self._bind_value(self._root, "self"), name)(*arguments)
        self._reject_changes(name)
        leaves = list(iter_leaves(result))
        if not leaves or not all(isinstance(x, Symbol) or is_numeric_array(x) for x in leaves):
            raise TypeError(f"{name} must return an array or a list of arrays, got {result!r:.80}")
        return map_arrays(self._graph.to_symbol, result)

    def _bind_value(self, value: Any, path: str) -> object:
        if id(value) in self._copies:
            return self._copies[id(value)]
        result: Any
        if is_numeric_array(value):
            result = self._graph.add_array(value)
            if id(value) in self._positions:
                self.parameter_positions[result.value_index] = self._positions[id(value)]
        elif isinstance(value, Component):
            result = self._bind_component(value, path)
        elif type(value) is dict:
            result = {key: self._bind_value(x, f"{path}[{key!r}]") for key, x in value.items()}
            self._snapshots.append((path, result, _get_entries(result)))
        elif isinstance(value, list | tuple):
            result = [self._bind_value(x, f"{path}[{index}]") for index, x in enumerate(value)]
            if isinstance(value, list):
                self._snapshots.append((path, result, _get_entries(result)))
            else:
                result = getattr(value, "_make", tuple)(result)
        else:
            return value
        self._copies[id(value)] = result
        return result

    def _bind_component(self, component: Component, path: str) -> Component:
        duplicate = self._copies[id(component)] = object.__new__(type(component))
        attributes = vars(duplicate)
        for name, value in component._get_settings().items():
            attributes[name] = self._bind_value(value, f"{path}.{name}")
        if isinstance(component, Module) and component is not self._root:
            error_prefix = f"{type(self._root).__name__}{path.removeprefix('self')} "
            call_child = functools.partial(self._graph.call_module, component, error_prefix)
            attributes.update(forward=call_child, updateOutput=call_child)
        self._snapshots.append((path, duplicate, _get_entries(duplicate)))
        return duplicate

    def _reject_changes(self, method_name: str) -> None:
        for path, holder, before in self._snapshots:
            after = _get_entries(holder)
            for key in before.keys() | after.keys():
                if before.get(key, before) is not after.get(key, after):
                    target = f"{path}.{key}" if isinstance(holder, Component) else path
                    raise TypeError(
                        f"{method_name} changed {target}, but it runs once per input shape, not at "
                        "each call; use a local variable, or keep state in a child module"
                    )


def _get_entries(holder: Component | dict[object, object] | list[object]) -> dict[Any, object]:
    if isinstance(holder, Component):
        return holder._get_settings()
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def get_value_indices(symbols: ArrayTree) -> tuple[int, ...]:
    return tuple(symbol.value_index for symbol in iter_leaves(symbols))
