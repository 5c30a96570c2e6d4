"""Enumerating a model's modules, parameters and calls."""

from collections.abc import Iterator

from optim.plotting import escape_control_characters
from optim.runtime import Array

from ..core.call import Call
from ..core.module import Module
from ..core.multipliers import get_layer_name, get_named_parameters
from ..trees import iter_leaves


def get_unique_modules(model: Module) -> list[Module]:
    """`model.listModules()` without repetitions. Raises TypeError if `model` is not a module."""
    if not isinstance(model, Module):
        raise TypeError(f"expected a module, got {type(model).__name__}")
    return list({id(module): module for module in model.listModules()}.values())


def iter_named_parameters(model: Module) -> Iterator[tuple[Module, str, Array]]:
    """Each parameter array, with its module and its attribute name."""
    for module in get_unique_modules(model):
        for name, array in get_named_parameters(module).items():
            yield module, name, array


def iter_saved_calls(saved: object) -> Iterator[Call]:
    """The calls to its children that a container has stored in `saved`."""
    for item in iter_leaves(list(saved.values()) if isinstance(saved, dict) else saved):
        if isinstance(item, Call):
            yield item
        elif isinstance(item, dict):
            yield from iter_saved_calls(item)


def iter_call_tree(call: Call) -> Iterator[Call]:
    """`call` and all calls nested in it, each parent before its children."""
    yield call
    for child in iter_saved_calls(call.saved):
        yield from iter_call_tree(child)


def format_row_name(module: Module, is_container: bool) -> str:
    """The module's label in a table of layers. A container is labelled with its class name."""
    if is_container:
        label = type(module).__name__
    else:
        label = str(module).partition("\n")[0].removeprefix("nn.")
    return escape_control_characters(
        f"{name}: {label}" if (name := get_layer_name(module)) else label
    )


def reset_recurrent_states(model: Module) -> None:
    """Discard the state that recurrent layers carry from one call to the next."""
    for module in model.listModules():
        if hasattr(module, "resetStates"):
            module.resetStates()
