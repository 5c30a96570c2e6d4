"""Reading and restoring the parts of a model that training changes."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from optim.runtime import Array, is_array, on_gpu, to_host

from ..core.devices import copy_into, get_device, to_device
from ..core.module import Module
from ..trees import get_shapes, is_table, iter_leaves, map_arrays

type AttributeKey = tuple[int, str]  # a component's index among the descendants, and a name

_UNTRACKED_ATTRIBUTES = ("train", "_dtype", "_device")


class Snapshot:
    """A host copy of a model's parameters, its buffers and every other array attribute.

    The other arrays are included because a user's module need not declare its `bufferNames`.
    """

    def __init__(self, model: Module) -> None:
        weights, gradients = model.parameters()
        parameter_ids = set(map(id, weights + gradients))
        self.parameters = _copy_to_host(model.getParameters()[0])
        self.arrays = [
            {
                name: map_arrays(_copy_to_host, value)
                for name, value in component._get_settings().items()
                if _is_array_tree(value) and parameter_ids.isdisjoint(map(id, iter_leaves(value)))
            }
            for component in model._collect_descendants()
        ]

    def restore(self, model: Module) -> None:
        """Write the arrays in place into `model`, which must have the same structure."""
        parameters = model.getParameters()[0]
        _assign_array(parameters, self.parameters)
        copy_to_device = partial(_copy_to_device, device=get_device(parameters))
        for component, arrays in zip(model._collect_descendants(), self.arrays, strict=True):
            for name, value in arrays.items():
                current = getattr(component, name, None)
                if _is_array_tree(current) and get_shapes(current) == get_shapes(value):
                    map_arrays(_assign_array, current, value)
                else:
                    setattr(component, name, map_arrays(copy_to_device, value))


def _copy_to_host(array: Array) -> np.ndarray:
    return to_host(array) if on_gpu(array) else array.copy()


def _copy_to_device(array: np.ndarray, device: int | None) -> Array:
    return to_device(array.copy(), device)


def _is_array_tree(value: object) -> bool:
    leaves = list(iter_leaves(value))
    return bool(leaves) and all(is_array(leaf) and leaf.dtype.kind in "fiub" for leaf in leaves)


def _assign_array(array: Array, values: np.ndarray) -> None:
    if getattr(array.flags, "writeable", True):
        copy_into(array, values)


def list_buffer_attributes(model: Module) -> list[tuple[Module, str]]:
    """Each distinct module with the names of its floating-point buffers."""
    return [
        (component, name)
        for component in model._collect_descendants()
        if isinstance(component, Module)
        for name in component.bufferNames
        if is_array(value := getattr(component, name, None)) and value.dtype.kind == "f"
    ]


def get_buffers(model: Module) -> list[Array]:
    """The floating-point buffers, such as running statistics, of each distinct module."""
    return [getattr(module, name) for module, name in list_buffer_attributes(model)]


def format_plain_attributes(model: Module) -> dict[AttributeKey, str]:
    """The repr of each attribute that holds no array or module."""
    return {
        (index, name): repr(value)
        for index, component in enumerate(model._collect_descendants())
        for name, value in component._get_settings().items()
        if _is_plain_value(value) and name not in _UNTRACKED_ATTRIBUTES
    }


def _is_plain_value(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain_value, value.values()))
    if is_table(value):
        return all(map(_is_plain_value, value))
    return value is None or isinstance(value, str | numbers.Number)


def describe_structure(model: Module) -> str:
    """The printed form and the parameter shapes. Checkpoints store it, so it must not change."""
    return f"{model}\nwith parameters {get_shapes(model.parameters()[0])}"


@contextmanager
def preserve_modes(model: Module) -> Iterator[None]:
    """Restore each module's training or evaluation mode on exit."""
    modes = [(module, module.train) for module in model.listModules()]
    try:
        yield
    finally:
        for module, train in modes:
            module.train = train
