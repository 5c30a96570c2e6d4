"""Tracing a model: hiding the symbolic values from everything but the trace itself."""

import copy
import dataclasses
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from optim.runtime import Array, UntraceableError
from optim.runtime.context import TRACER, run_with
from optim.validation import prefix_errors

from ..execution.compiled import CompiledGraph
from ..execution.graph import View
from ..execution.traced_array import TracedArray
from ..execution.traced_scalar import TracedScalar
from ..execution.tracer import Tracer
from ..trees import ArrayTree
from .arrays import convert_arrays
from .axes import AxisSnapshot, get_axis_roles, run_with_axis_roles, validate_output_roles
from .call import Call
from .component import CALL_STATE_NAMES, Component
from .metadata import ModelMetadata, collect_constants, find_eager_ids

if TYPE_CHECKING:
    from .module import Module

_MISSING = object()


def convert_input(
    model: Component, tree: object, metadata: ModelMetadata, keep_indices: bool = True
) -> Any:
    """`tree` in the model's dtype and on its device."""
    with prefix_errors(f"{type(model).__name__}: "):
        keep_integers = keep_indices and metadata.keeps_integers
        return convert_arrays(tree, metadata.dtype, metadata.device, keep_integers)


def call_model(
    model: Module, input: ArrayTree, roles: AxisSnapshot, inner: bool = True
) -> tuple[Call, AxisSnapshot]:
    """Run `model` in a pass whose input has `roles`. Also returns the roles of the output."""

    def run_call() -> tuple[Call, AxisSnapshot]:
        call = Call(model, input, inner=inner)
        return call, get_axis_roles(call.output)

    call, output_roles = run_with_axis_roles(input, roles, run_call)
    validate_output_roles(output_roles, call.output)
    return call, output_roles


def run_with_attributes_restored[Result](
    entries: list[tuple[dict[str, Any], str]], function: Callable[[], Result]
) -> Result:
    """Call `function`, then restore each entry of an attribute dict, even after an interrupt."""
    backups = [(attributes, name, attributes.get(name, _MISSING)) for attributes, name in entries]

    def restore_attributes() -> None:
        for attributes, name, value in backups:
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value

    try:
        return function()
    finally:
        try:
            restore_attributes()
        except BaseException:  # a KeyboardInterrupt within the loop
            restore_attributes()
            raise


class ModelTrace:
    """The components of one model that a tracer runs through, as opposed to calling back."""

    def __init__(self, tracer: Tracer, model: Component, metadata: ModelMetadata) -> None:
        self.tracer = tracer
        self.model = model
        self.metadata = metadata
        components = [model, *metadata.others]
        opaque_ids = tracer.settings.opaque_ids
        if not tracer.is_specialized:
            opaque_ids |= find_eager_ids(components, opaque_ids | metadata.untraceable_ids)
        if id(model) in opaque_ids:
            raise UntraceableError(f"the root, a {type(model).__name__}, runs in Python")
        tracer.skips_frozen_callbacks = metadata.has_frozen_parameters
        self.traced_components = [c for c in components if id(c) not in opaque_ids]
        self._components = components

    def add_inputs(self, tree: object, keep_indices: bool = True) -> Any:
        """Graph inputs for the caller's arrays, in the dtype that the model gets them in."""
        arguments = self.model, tree, self.metadata, keep_indices
        return self.tracer.add_inputs(run_with(TRACER, None, convert_input, *arguments))

    def run_isolated[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` with symbolic scalars in the attributes, then restore the attributes."""
        scalars = [
            (vars(self._components[component_index]), name, self.tracer.get_scalar(index))
            for index, (component_index, name) in enumerate(self.metadata.scalar_names)
            if index in self.tracer.settings.dynamic_indices
            and id(self._components[component_index]) not in self.tracer.settings.opaque_ids
        ]

        def run_with_scalars() -> Result:
            for attributes, name, scalar in scalars:
                attributes[name] = scalar
            return function()

        entries = [(vars(c), name) for c in self.traced_components for name in CALL_STATE_NAMES]
        entries += [(attributes, name) for attributes, name, _ in scalars]
        return run_with_attributes_restored(entries, run_with_scalars)

    def get_call_states(self, *names: str) -> list[dict[str, Any]]:
        """For each traced component, those of the attributes `names` that it has."""
        return [{n: vars(c)[n] for n in names if n in vars(c)} for c in self.traced_components]

    def collect_constants(self) -> list[Array]:
        return [array for c in self.traced_components for array in collect_constants(c)]


class StateTemplate:
    """A value with traced arrays anywhere in it, which become outputs of the graph."""

    def __init__(self, value: object) -> None:
        self.views: list[View] = []
        self.value = _map_state(value, self._convert_to_view, {})

    def _convert_to_view(self, value: object) -> object:
        if type(value) is TracedArray:
            self.views.append(view := value.to_view())
            return view
        return float(value) if type(value) is TracedScalar else value

    def bind(self, compiled: CompiledGraph) -> Any:
        """The value with the compiled graph's real arrays."""
        return _map_state(self.value, lambda v: compiled.get_array(v) if type(v) is View else v, {})


def _map_state(value: Any, function: Callable[[object], object], memo: dict[int, object]) -> Any:
    """Apply `function` to the leaves of what a layer may keep in `_saved`."""
    if id(value) in memo:
        return memo[id(value)]
    result: Any
    if isinstance(value, list | tuple):
        items = [_map_state(item, function, memo) for item in value]
        result = value._make(items) if hasattr(value, "_make") else type(value)(items)
    elif isinstance(value, dict):
        result = {key: _map_state(item, function, memo) for key, item in value.items()}
    elif type(value) is Call:
        result = copy.copy(value)
        for name in ("argument", "input", "output", "saved"):
            setattr(result, name, _map_state(getattr(value, name), function, memo))
    elif type(value) is types.SimpleNamespace or _is_plain_dataclass(value):
        result = copy.copy(value)
        vars(result).update(_map_state(vars(value), function, memo))
    else:
        result = function(value)
    memo[id(value)] = result
    return result


def _is_plain_dataclass(value: object) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type | Component)
    return is_instance and hasattr(value, "__dict__")
