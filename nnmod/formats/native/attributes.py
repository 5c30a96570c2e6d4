"""Selects the attributes to save. What a user's `clearState` drops is a cache, and is omitted."""

import copy
import functools

import numpy as np

from optim.runtime import is_array

from ...core.component import Component, is_user_defined
from ...core.module import Module
from .schema import Attributes


def collect_saved_attributes(component: Component) -> Attributes:
    """The component's settings, with caches as `clearState` leaves them. It is not changed."""
    component_class = type(component)
    settings = component._get_settings()
    if not is_user_defined(component_class):
        return settings
    settings = {
        name: value
        for name, value in settings.items()
        if name == "modules"
        or not isinstance(getattr(component_class, name, None), functools.cached_property)
    }
    if not isinstance(component, Module) or type(component).clearState is Module.clearState:
        return settings
    cleared = _simulate_clear_state(component, settings)
    return {
        name: cleared[name] if _is_empty(cleared[name]) else value
        for name, value in settings.items()
        if name in cleared
    }


def _simulate_clear_state(module: Module, settings: Attributes) -> Attributes:
    """The attributes after `clearState` on a copy whose arrays and children are placeholders."""
    placeholders: dict[int, object] = {}
    for value in module._iter_attribute_values():
        if is_array(value):
            placeholders[id(value)] = np.broadcast_to(np.zeros((), value.dtype), value.shape)
        elif isinstance(value, Component):
            placeholders[id(value)] = Module()
    clone = type(module).__new__(type(module))
    try:
        clone.__setstate__(copy.deepcopy(settings, placeholders))
        clone.clearState()
    except Exception:  # the user's clearState needs the real values, so save every attribute
        return settings
    return dict(vars(clone))


def _is_empty(value: object) -> bool:
    if is_array(value):
        return value.size == 0
    return value is None or (type(value) in (list, tuple, dict) and not value)
