"""Freezing layers, and giving them learning rates and weight decays of their own.

A module may carry a `name`, and the dicts `learningRateMultipliers` and `weightDecayMultipliers`
from a parameter's name to a factor, which is 1 where absent. Being attributes, they are saved and
cloned with it.
"""

import fnmatch
from collections.abc import Callable, Collection

from optim.runtime import Array, namespace
from optim.tables import format_suggestion
from optim.validation import require_non_negative

from ..core.module import Module
from ..core.multipliers import (
    LEARNING_RATE_ATTRIBUTE,
    WEIGHT_DECAY_ATTRIBUTE,
    compute_multipliers,
    get_layer_name,
)
from ..core.views import find_regions
from ..layers.normalization.batch import BatchNormalization
from .introspection import get_unique_modules, iter_named_parameters

__all__ = [
    "freeze",
    "learningRates",
    "selectLayers",
    "setMultipliers",
    "unfreeze",
    "weightDecays",
]

type Selector = str | type | Module | Callable[[Module], object]
type Selection = Selector | Collection[Selector]
type ParameterNames = str | list[str]
type _ParameterEntry = tuple[Module, str, Array]  # its module, its name and its array


def selectLayers(model: Module, layers: Selection) -> list[Module]:
    """The modules in `model` that `layers` selects, once each, parents before children.

    `layers` is a module's `name`, a pattern such as "conv*", a class or its name, a module, a
    function from a module to True or False, or a list of these. Each must match something.
    """
    modules = get_unique_modules(model)
    selected_ids: set[int] = set()
    for selector in layers if isinstance(layers, list | tuple | set) and layers else [layers]:
        matches = _find_matches(modules, selector)
        if not matches:
            names = [
                *filter(None, map(get_layer_name, modules)),
                *(type(m).__name__ for m in modules),
            ]
            hint = f". {format_suggestion(selector, names)}" if isinstance(selector, str) else ""
            raise ValueError(f"no layer of the model matches {selector!r}{hint}")
        selected_ids.update(map(id, matches))
    return [module for module in modules if id(module) in selected_ids]


def setMultipliers(
    model: Module,
    layers: Selection | None = None,
    parameters: ParameterNames | None = None,
    *,
    learningRate: float | None = None,
    weightDecay: float | None = None,
) -> Module:
    """Set the factors on the learning rate and the weight decay of some parameters.

    `layers` is as in `selectLayers`, and a container selects all modules in it. `parameters` are
    names such as "bias". Both default to all. Returns `model`.

        nn.setMultipliers(model, parameters="bias", learningRate=2, weightDecay=0)
    """
    factors = {}
    if learningRate is not None:
        factors[LEARNING_RATE_ATTRIBUTE] = require_non_negative("learningRate", learningRate)
    if weightDecay is not None:
        factors[WEIGHT_DECAY_ATTRIBUTE] = require_non_negative("weightDecay", weightDecay)
    if not factors:
        raise TypeError("setMultipliers needs learningRate=, weightDecay= or both")
    roots = [model] if layers is None else selectLayers(model, layers)
    entries = [entry for root in roots for entry in iter_named_parameters(root)]
    normalizations = [
        module
        for root in (roots if learningRate is not None and parameters is None else ())
        for module in root.listModules()
        if isinstance(module, BatchNormalization)
    ]
    if not entries and not normalizations:
        raise ValueError(f"there are no parameters in {'the model' if layers is None else layers}")
    if parameters is not None:
        entries = _filter_by_name(entries, parameters)
    for normalization in normalizations:
        normalization._mark_frozen(learningRate == 0)
    selected_ids = {id(array) for _, _, array in entries}
    all_entries = list(iter_named_parameters(model))
    for region in find_regions(array for _, _, array in all_entries):
        if region.single and not selected_ids.isdisjoint(map(id, region.arrays)):
            selected_ids.update(map(id, region.arrays))  # one weight, shared by several layers
    for module, name, array in all_entries:
        if id(array) in selected_ids:
            for attribute, factor in factors.items():
                set_multiplier(module, attribute, name, factor)
    return model


def freeze(
    model: Module, layers: Selection | None = None, parameters: ParameterNames | None = None
) -> Module:
    """Set a rate multiplier of 0, so that the weights stay bit-identical in any training loop.

    The arguments are those of `setMultipliers`. A frozen batch normalization uses and keeps its
    running statistics.
    """
    return setMultipliers(model, layers, parameters, learningRate=0)


def unfreeze(
    model: Module, layers: Selection | None = None, parameters: ParameterNames | None = None
) -> Module:
    """Set a rate multiplier of 1. The arguments are those of `setMultipliers`."""
    return setMultipliers(model, layers, parameters, learningRate=1)


def learningRates(model: Module) -> Array:
    """Each element's rate multiplier, in a vector like the flat one: optim's `learningRates`."""
    flat = _require_module(model).getParameters()[0]
    rates = compute_multipliers(model, flat).learning_rates
    return namespace(flat).ones_like(flat) if rates is None else rates


def weightDecays(model: Module, weightDecay: float) -> Array:
    """`weightDecay` times each element's decay multiplier: optim's `weightDecays`.

    Leave `weightDecay` itself out of the optimizer's config, where it would replace this vector.
    """
    decay = require_non_negative("weightDecay", weightDecay)
    flat = _require_module(model).getParameters()[0]
    factors = compute_multipliers(model, flat).weight_decays
    return namespace(flat).full_like(flat, decay) if factors is None else factors * decay


def set_multiplier(module: Module, attribute: str, parameter: str, factor: float) -> None:
    """Set one multiplier in a new dict, as a class or another module may share the old one."""
    setattr(module, attribute, {**getattr(module, attribute, {}), parameter: factor})


def _require_module(model: object) -> Module:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a module, got {type(model).__name__}")
    return model


def _find_matches(modules: list[Module], selector: object) -> list[Module]:
    if isinstance(selector, str):
        class_name = selector.removeprefix("nn.")
        return (
            [m for m in modules if get_layer_name(m) == selector]
            or [m for m in modules if any(cls.__name__ == class_name for cls in type(m).__mro__)]
            or [m for m in modules if (n := get_layer_name(m)) and fnmatch.fnmatchcase(n, selector)]
        )
    if isinstance(selector, type):
        return [module for module in modules if isinstance(module, selector)]
    if isinstance(selector, Module):
        return [module for module in modules if module is selector]
    if callable(selector):
        return [module for module in modules if selector(module)]
    raise TypeError(
        "layers must be a name, a class, a module such as model[0], a function or a list of "
        f"these, got {selector!r}"
    )


def _filter_by_name(
    entries: list[_ParameterEntry], parameters: ParameterNames
) -> list[_ParameterEntry]:
    requested = [parameters] if isinstance(parameters, str) else list(parameters)
    available = [name for _, name, _ in entries]
    for name in requested or [""]:
        if name not in available:
            raise ValueError(
                f"no selected layer has a parameter {name!r}. {format_suggestion(name, available)}"
            )
    return [entry for entry in entries if entry[1] in requested]
