"""Modules that hold other modules."""

import functools
import textwrap
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, overload

from ..trees import ArrayTree
from .call import Call
from .joint import JointModule
from .lua import has_parameters
from .module import Module
from .multipliers import get_layer_name


def _report_changes(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def change_list(self: ModuleList, *args: object, **kwargs: object) -> object:
        before = list(self)
        result = method(self, *args, **kwargs)
        old_ids, new_ids = set(map(id, before)), set(map(id, self))
        try:
            added = [module for module in self if id(module) not in old_ids]
            self._notify_container(
                added, [module for module in before if id(module) not in new_ids]
            )
        except Exception:
            list.__setitem__(self, slice(None), before)
            raise
        return result

    return change_list


class ModuleList(list[Module]):
    """A container's `modules`: a list that reports its changes to the container."""

    def __init__(self, container: Container, modules: Iterable[Module]) -> None:
        super().__init__(modules)
        self._container = weakref.ref(container)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def _notify_container(self, added: list[Module], removed: list[Module]) -> None:
        if (container := self._container()) is not None:
            container._adopt_modules(added, removed)

    def append(self, module: Module) -> None:
        """Unlike the other changes, it takes no time in proportion to the list's length."""
        super().append(module)
        try:
            self._notify_container([module], [])
        except Exception:
            super().pop()
            raise

    clear = _report_changes(list.clear)
    extend = _report_changes(list.extend)
    insert = _report_changes(list.insert)
    pop = _report_changes(list.pop)
    remove = _report_changes(list.remove)
    reverse = _report_changes(list.reverse)
    sort = _report_changes(list.sort)
    __delitem__ = _report_changes(list.__delitem__)
    __iadd__ = _report_changes(list.__iadd__)
    __imul__ = _report_changes(list.__imul__)
    __setitem__ = _report_changes(list.__setitem__)


class Container(JointModule):
    """A module made of the modules in the list `modules`.

    A subclass runs a child with `self.run(index, input)`, keeps the calls in `self._saved`, and
    in `backpropagate` calls their `backward`.
    """

    integers = "pass"

    if TYPE_CHECKING:
        modules: list[Module]
    else:

        @functools.cached_property
        def modules(self) -> list[Module]:
            """The children. It exists even if a subclass does not call `__init__`."""
            return ModuleList(self, ())

    def __init__(self, *modules: Module) -> None:
        self.modules.extend(modules)

    def _set_attribute(self, name: str, value: Any) -> None:
        if name != "modules":
            super()._set_attribute(name, value)
        elif value is not self.modules:
            self.modules[:] = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "modules": ModuleList(self, state.get("modules", ()))})
        self._join_flat_vectors({r for child in self.modules for r in child._flat_storages if r()})

    def _adopt_modules(self, added: list[Module], removed: list[Module]) -> None:
        """Validate a change of `modules` that has been made; an exception undoes it."""
        for module in added:
            if not isinstance(module, Module):
                actual = (
                    f"the class {module.__name__}" if isinstance(module, type) else repr(module)
                )
                raise TypeError(
                    f"{type(self).__name__} holds modules such as nn.Tanh(), got {actual}"
                )
            if any(descendant is self for descendant in module._iter_modules()):
                raise ValueError(f"a {type(self).__name__} cannot contain itself")
        for module in added:
            module._cast_like(self)
        if self._flat_storages and any(map(has_parameters, added + removed)):
            self._retire_flat_vectors(
                "a layer with parameters was added to the model or removed from it"
            )
        for module in added if self._flat_storages else ():
            for descendant in module._iter_modules():
                descendant._join_flat_vectors(self._flat_storages)
        self._invalidate_caches()

    def run(self, index: int, input: ArrayTree) -> Call:
        """Run one child forward."""
        module = self.modules[index]
        label = "" if (name := get_layer_name(module)) is None else f"{name!r} "
        return Call(module, input, f"{type(self).__name__}[{index}] {label}")

    def add(self, module: Module) -> Self:
        """Append a module. Returns the container, so that calls chain."""
        self.modules.append(module)
        return self

    def insert(self, module: Module, index: int | None = None) -> Self:
        """Put a module before position `index`, by default at the end."""
        self.modules.insert(len(self) if index is None else self._validate_index(index, 1), module)
        return self

    def remove(self, index: int = -1) -> Self:
        """Take out the module at `index`, by default the last."""
        del self.modules[self._validate_index(index)]
        return self

    def get(self, index: int) -> Module:
        """The module at `index`, counted from 0, or from the end if negative."""
        return self.modules[self._validate_index(index)]

    def size(self) -> int:
        """The number of modules."""
        return len(self.modules)

    def _validate_index(self, index: int, extra_count: int = 0) -> int:
        if not -len(self) <= index < len(self) + extra_count:
            raise IndexError(
                f"{type(self).__name__} has {len(self)} modules, counted from 0; got index {index}"
            )
        return index

    @overload
    def __getitem__(self, index: int | str) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> list[Module]: ...
    def __getitem__(self, index: Any) -> Module | list[Module]:
        return self.modules[index] if isinstance(index, slice) else self.get(index)

    def __setitem__(self, index: int, module: Module) -> None:
        self.modules[self._validate_index(index)] = module

    def __len__(self) -> int:
        return len(self.modules)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Module]:
        return iter(self.modules)

    def _format_details(self) -> str:
        return " {\n" + textwrap.indent("\n".join(self._format_diagram()), "  ") + "\n}"

    def _format_diagram(self) -> list[str]:
        """The printed form's lines between the braces."""
        return [f"({index}): {module}" for index, module in enumerate(self.modules)]

    def _format_branches(self) -> list[str]:
        """A diagram of modules that run side by side."""
        lines = ["input"]
        for index, module in enumerate(self.modules):
            is_last = index == len(self) - 1
            text = str(module).replace("\n", "\n       " if is_last else "\n  |    ")
            lines.append(f"  {' ' if is_last else '|'}`-> ({index}): {text}")
        return [*lines, "   ... -> output"]
