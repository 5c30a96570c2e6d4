"""Builds a module or a criterion from its stored fields, through its constructor."""

import functools
import inspect
import itertools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optim.runtime import Shape

from ... import layers
from ...core.component import Component
from ...core.container import Container
from ...core.module import Module, get_gradient_name
from ...core.placeholders import construct_with_placeholders
from ...core.views import get_address
from . import packages  # noqa: F401  # registers its recipes
from .classes import CLASSES
from .fields import Fields, convert_index
from .graphs import build_graph
from .inplace import propagate_inplace_layers
from .recipes import DEFAULT, Recipe, find_recipe
from .registry import USER_CONVERTERS, run_user_converter
from .softmax import simplify_softmaxes

_INDEX_ARGUMENTS = {
    *("dim", "dimension", "inputDimension", "outputDimension", "outputDim", "pos"),
    *("index", "offset", "paddingValue", "device", "outdevice"),
}
# Attributes that the constructor does not take.
_FLAG_NAMES = (
    *("train", "ceil_mode", "count_include_pad", "divide"),
    *("shouldScaleGradByFreq", "newRandomPool"),
)
_BUFFER_NAMES = ("running_mean", "running_var", "kernel")  # the constructor rounds `kernel`

_FORWARD_METHODS = ("forward", "updateOutput")
_TRAINING_METHODS = (
    *("backward", "updateGradInput", "accGradParameters", "accUpdateGradParameters"),
    *("parameters", "updateParameters", "training", "evaluate"),
)


class _Values:
    """Looks a name up in the recipe first, and then in the stored fields."""

    def __init__(self, fields: Fields, recipe: Recipe) -> None:
        self._fields = fields
        self._overrides = recipe.overrides

    def get(self, name: str) -> Any:
        value = self._overrides.get(name)
        if value is None:
            return self._fields.get(name)
        return None if value is DEFAULT else value


class ComponentBuilder:
    def __init__(self) -> None:
        self._gradients: dict[tuple[int, Shape, Shape], np.ndarray] = {}  # by the weight's view

    def build_component(self, fields: Fields) -> Component:
        is_registered = fields.class_name in USER_CONVERTERS
        component = run_user_converter(fields) if is_registered else self._follow_recipe(fields)
        for name, value in fields.raw.items():
            if _is_annotation(name, value):
                vars(component)[name] = value
        return component

    def _follow_recipe(self, fields: Fields) -> Component:
        _check_overridden_methods(fields)
        recipe = find_recipe(fields)
        component_class = recipe.component_class or CLASSES[fields.class_name]
        values = _Values(fields, recipe)
        component: Component
        if component_class is layers.gModule:
            component = build_graph(fields)
        else:
            component = _call_constructor(component_class, values)
            if isinstance(component, Container):
                _set_children(component, values.get("modules") or [])
        if isinstance(component, Module):
            self._set_parameters(component, values)
        _set_attributes(component, values)
        if recipe.finalize:
            recipe.finalize(component)
        return component

    def _set_parameters(self, module: Module, values: _Values) -> None:
        for name in module.parameterNames:
            if (placeholder := getattr(module, name, None)) is None:
                continue
            if values.get(name) is None and name == "bias" and hasattr(module, "noBias"):
                module.noBias()
                continue
            weight = _reshape_tensor(values.get(name), name, placeholder.shape)
            # Tied weights get one gradient. The stored ones may be absent or uninitialized.
            view = get_address(weight), weight.shape, weight.strides
            if view not in self._gradients:
                self._gradients[view] = np.zeros(weight.shape, weight.dtype)
            setattr(module, name, weight)
            setattr(module, get_gradient_name(name), self._gradients[view])


def _is_annotation(name: object, value: object) -> bool:
    """Whether a field is the module's name, or metadata such as waifu2x's `w2nn_offset`."""
    if name == "name":
        return isinstance(value, str)
    return str(name).startswith("w2nn_") and isinstance(value, str | int | float)


def _check_overridden_methods(fields: Fields) -> None:
    """A Lua function stored on an instance replaces the method of that name, and is never run."""
    if methods := fields.find_functions(*_FORWARD_METHODS):
        raise ValueError(
            f"a Lua function replaces its method {methods[0]}, so its output is unknown; in "
            "Torch7, set that field to nil and save the model again"
        )
    if methods := fields.find_functions(*_TRAINING_METHODS):
        warnings.warn(
            f"{fields.class_name}: Lua functions replace its methods {', '.join(methods)}, and "
            "nnmod uses the standard ones. If they froze the layer, call nn.freeze before training",
            stacklevel=1,
        )


@functools.cache
def _get_named_parameters(constructor: Callable[..., None]) -> Mapping[str, inspect.Parameter]:
    _, *parameters = inspect.signature(constructor).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _get_argument(component_class: type, parameter: inspect.Parameter, values: _Values) -> object:
    name = parameter.name
    if name in ("weight", "bias"):  # either a flag or an initial value, which is not needed
        return values.get(name) is not None if parameter.default is True else None
    if name == "module":
        return next(iter(values.get("modules") or ()), None)
    value = values.get(name)
    # The `dim` of Kmeans is a size.
    is_index = name in _INDEX_ARGUMENTS and component_class is not layers.Kmeans
    return convert_index(value) if is_index and value is not None else value


def _call_constructor(component_class: type[Component], values: _Values) -> Component:
    if component_class is layers.Maxout:  # its constructor only creates the stored children
        return component_class.__new__(component_class)
    arguments = {}
    for name, parameter in _get_named_parameters(component_class.__init__).items():
        value = _get_argument(component_class, parameter, values)
        if value is not None:
            arguments[name] = value
        elif parameter.default is parameter.empty:
            raise ValueError(f"the field {name!r} is missing")
    # The sizes are not validated yet, and loading must not advance the random generator.
    return construct_with_placeholders(component_class, **arguments)


def _set_children(container: Container, children: object) -> None:
    if not isinstance(children, list) or not all(isinstance(child, Module) for child in children):
        raise ValueError("the field 'modules' is not a list of modules")
    if isinstance(container, layers.Sequential):
        children = simplify_softmaxes(children)
    elif isinstance(container, layers.ConcatTable | layers.Concat):
        children = propagate_inplace_layers(children)
    container.__setstate__({"modules": children})  # `add` would search each child for cycles


def _reshape_tensor(stored: object, name: str, shape: Shape) -> np.ndarray:
    """Torch7 versions differ in which axes they merge. Any other mismatch is an error."""
    if not isinstance(stored, np.ndarray) or stored.dtype.kind != "f":
        raise ValueError(f"the {name} is missing, or not a floating-point tensor")
    if stored.shape == shape:
        return stored
    actual, expected = (
        set(itertools.accumulate(sizes, operator.mul, initial=1)) for sizes in (stored.shape, shape)
    )
    if max(actual) != max(expected) or not (actual <= expected or expected <= actual):
        raise ValueError(f"the {name} has shape {stored.shape}, but the sizes imply {shape}")
    return stored.reshape(shape)


def _set_attributes(component: Component, values: _Values) -> None:
    for name in _BUFFER_NAMES:
        if (initial := getattr(component, name, None)) is not None:
            setattr(component, name, _reshape_tensor(values.get(name), name, initial.shape))
    for name in _FLAG_NAMES:
        if hasattr(component, name) and (flag := values.get(name)) is not None:
            setattr(component, name, bool(flag))
    if hasattr(component, "setNumInputDims") and (rank := values.get("numInputDims")) is not None:
        component.setNumInputDims(rank)
