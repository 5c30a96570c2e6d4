"""A model's learning-rate and weight-decay multipliers, as vectors like its flat vector.

A module may have the dicts `learningRateMultipliers` and `weightDecayMultipliers`, from a
parameter's name to a factor that is 1 where absent.
"""

from typing import TYPE_CHECKING

import numpy as np

from optim.runtime import Array, is_array, namespace
from optim.runtime.arrays import get_element_strides
from optim.runtime.registry import Multipliers
from optim.validation import require_float

from .views import create_strided_view, get_address

if TYPE_CHECKING:
    from .module import Module

LEARNING_RATE_ATTRIBUTE = "learningRateMultipliers"
WEIGHT_DECAY_ATTRIBUTE = "weightDecayMultipliers"


def get_layer_name(module: Module) -> str | None:
    """The module's `name` attribute, if that is a string."""
    name = getattr(module, "name", None)
    return name if isinstance(name, str) else None


def get_named_parameters(module: Module) -> dict[str, Array]:
    """The parameters that belong to the module itself and not to its children, by attribute."""
    if module._overrides_parameters():
        parameter_ids = set(map(id, (module.parameters() or [[]])[0]))
        return {name: value for name, value in vars(module).items() if id(value) in parameter_ids}
    named = ((name, getattr(module, name, None)) for name in module.parameterNames)
    return {name: value for name, value in named if is_array(value)}


def get_parameter_view(vector: Array, parameter: Array, flat: Array) -> Array:
    """The view of `vector` at the position that `parameter` has in `flat`."""
    offset = (get_address(parameter) - get_address(flat)) // flat.itemsize if parameter.size else 0
    return create_strided_view(vector, offset, parameter.shape, get_element_strides(parameter))


def get_frozen_names(module: Module) -> list[str]:
    """The names of the module's own parameters whose learning-rate multiplier is 0."""
    factors = getattr(module, LEARNING_RATE_ATTRIBUTE, None)
    if not factors or not isinstance(factors, dict):
        return []
    return [name for name in get_named_parameters(module) if factors.get(name) == 0]


def compute_multipliers(model: Module, flat: Array) -> Multipliers:
    """The factors for each element of `flat`, the flat vector of `model`."""
    modules = list({id(module): module for module in model.listModules()}.values())
    return Multipliers(
        _compute_factors(modules, flat, LEARNING_RATE_ATTRIBUTE),
        _compute_factors(modules, flat, WEIGHT_DECAY_ATTRIBUTE),
    )


def _compute_factors(modules: list[Module], flat: Array, attribute: str) -> Array | None:
    modules = [module for module in modules if getattr(module, attribute, {}) != {}]
    if not modules:
        return None
    xp = namespace(flat)
    vector = xp.full_like(flat, np.nan)  # NaN marks the elements that have no factor yet
    for module in modules:
        label = f"{get_layer_name(module) or type(module).__name__}.{attribute}"
        factors = getattr(module, attribute)
        if not isinstance(factors, dict):
            raise TypeError(f'{label} must be a dict such as {{"bias": 2}}, got {factors!r}')
        parameters = get_named_parameters(module)
        for name, factor in factors.items():
            if name in parameters:
                maximum = float(np.finfo(flat.dtype).max)
                factor = flat.dtype.type(require_float(f"{label}[{name!r}]", factor, 0, maximum))
                view = get_parameter_view(vector, parameters[name], flat)
                if not (xp.isnan(view) | (view == factor)).all():
                    raise ValueError(f"{label}: a layer that shares its {name} has another factor")
                view[...] = factor
            elif name not in module.parameterNames or not parameters:
                raise ValueError(f"{label}: it has no parameter {name!r}; use nn.setMultipliers")
    vector[xp.isnan(vector)] = 1
    return None if (vector == 1).all() else vector
