"""Running a model in evaluation mode without changing it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from optim.runtime import is_array
from optim.validation import prefix_errors

from ..execution.compiled import CompiledGraph
from ..execution.function import Binding, Trace
from ..execution.graph import Operation
from ..execution.primitives import Callback
from ..execution.tracer import Tracer
from ..trees import ArrayTree, iter_leaves, map_arrays
from .arrays import copy_tree, create_copier
from .attributes import is_numeric_array, substitute_objects
from .axes import run_batched
from .cache import ModelCache, get_cache
from .component import Component
from .container import ModuleList
from .devices import get_device
from .forward import ForwardArgument, run_forward_graph, run_locked
from .module import Module
from .tracing import ModelTrace, StateTemplate, call_model

MAX_COPIED_SIZE = 1 << 22  # elements; a larger attribute is data that no forward pass updates


@contextlib.contextmanager
def open_evaluator(
    model: Module, reset_states: bool = False
) -> Iterator[Callable[[ArrayTree], Any]]:
    """A function from a batch to the model's output in evaluation mode, which the caller owns.

    It runs a replica, so the model's modes, statistics, outputs and remembered recurrent state stay
    as they are. The replica starts from that state, or from zeros with `reset_states`, and carries
    it from one batch to the next. Threads that evaluate one model take turns.
    """
    cache = get_cache(model)
    with cache.lock:
        replica = cache.replica = cache.replica or Replica(model, cache)
    with get_cache(replica.model).lock:
        with cache.lock:
            replica.synchronize(model, cache)
        if reset_states:
            reset_remembered_states(replica.model)
        yield lambda batch: run_batched(_run_inference, replica.model, batch)


def reset_remembered_states(model: Module) -> None:
    for module in model.listModules():
        if hasattr(module, "resetStates"):
            module.resetStates()


class Replica:
    """A copy of a model's structure, in evaluation mode, that shares the model's parameters."""

    def __init__(self, model: Module, cache: ModelCache) -> None:
        components = [model, *cache.metadata.others]
        self._copies: dict[int, Any] = {id(c): object.__new__(type(c)) for c in components}
        self._version = -1
        self.model: Module = self._copies[id(model)]
        self.synchronize(model, cache)

    def synchronize(self, model: Module, cache: ModelCache) -> None:
        """Take over the model's current attributes and state."""
        has_changed = self._version != cache.version
        self._version = -1  # until it is complete
        if has_changed:
            self._parameter_ids = set(map(id, iter_leaves(model.parameters())))
            self._stateful = [
                index
                for index, component in enumerate([model, *cache.metadata.others])
                if not component._is_traceable() or self._has_state(component)
            ]
        components = [model, *cache.metadata.others]
        for index in range(len(components)) if has_changed else self._stateful:
            self._copy_attributes(components[index], has_changed)
        if has_changed:
            self.model._invalidate_caches()
        if has_changed or not cache.metadata.replayable:
            self.model.evaluate()
        self._version = cache.version

    def _has_state(self, component: Component) -> bool:
        values = component._get_settings().values()
        has_arrays = any(is_array(v) and id(v) not in self._parameter_ids for v in values)
        return has_arrays or hasattr(component, "resetStates")

    def _copy_attributes(self, component: Component, has_changed: bool) -> None:
        duplicate = self._copies[id(component)]
        attributes, settings = vars(duplicate), component._get_settings()
        copies_all = has_changed or not component._is_traceable()
        for name in duplicate._get_settings().keys() - settings.keys() - {"train"}:
            if is_array(attributes[name]) and component._is_traceable():
                attributes[name].fill(0)  # recurrent state that only the replica has allocated
            elif copies_all:
                del attributes[name]
        for name, value in settings.items():
            if self._is_state(component, value):
                self._copy_state(duplicate, name, value)
            elif isinstance(value, ModuleList) and copies_all:
                attributes[name] = ModuleList(duplicate, (self._copies[id(m)] for m in value))
            elif copies_all and name != "train":
                attributes[name] = substitute_objects(value, self._copies)

    def _is_state(self, component: Component, value: Any) -> bool:
        return (
            is_numeric_array(value)
            and (value.size <= MAX_COPIED_SIZE or hasattr(component, "resetStates"))
            and id(value) not in self._parameter_ids
        )

    def _copy_state(self, duplicate: Component, name: str, value: Any) -> None:
        """Reuse the replica's array if possible, as its graphs point into it."""
        own = vars(duplicate).get(name)
        if (
            is_array(own)
            and own is not value
            and (own.shape, own.dtype, get_device(own))
            == (value.shape, value.dtype, get_device(value))
            and getattr(own.flags, "writeable", True)
        ):
            own[...] = value
        else:
            vars(duplicate)[name] = value.copy()
            if duplicate._is_traceable():
                duplicate._invalidate_caches()


class InferenceBinding(Binding):
    def __init__(self, load_input: Callable[[Any], None], copy_result: Callable[[], Any]) -> None:
        self.load_input = load_input
        self.copy_result = copy_result

    def load_inputs(self, argument: ForwardArgument) -> None:
        self.load_input(argument[1])


def _run_inference(model: Module, batch: ArrayTree) -> Any:
    cache = get_cache(model)
    function = cache.get_function(trace_inference)
    binding = run_locked(cache, run_forward_graph, cache, function, model, batch)
    return model.forward(batch) if binding is None else binding.copy_result()


def trace_inference(tracer: Tracer, argument: ForwardArgument) -> Trace[InferenceBinding]:
    """Only the model's output is an output of the graph, so other activations share memory."""
    model, batch, roles = argument
    trace = ModelTrace(tracer, model, get_cache(model).metadata)
    inputs = trace.add_inputs(batch)
    output = trace.run_isolated(lambda: StateTemplate(call_model(model, inputs, roles)[0].output))
    input_views = map_arrays(tracer.to_view, inputs)
    # A last layer such as DetectionOutput runs after the graph. The graph is then optimized as
    # usual, and is valid for any number of detections.
    final = tracer.pop_sole_callback(output.value, _is_pure)
    output_views = list(final.iter_reads()) if final else output.views

    def bind_graph(compiled: CompiledGraph) -> InferenceBinding:
        if final is None:
            copy_result = create_copier(output.bind(compiled))
        else:
            copy_result = _bind_callback(final, compiled)
        return InferenceBinding(compiled.create_loader(input_views), copy_result)

    return Trace(output_views, bind_graph, trace.collect_constants())


def _is_pure(callback: Callback) -> bool:
    """Tracing has already run the callback once, which must not matter."""
    module = callback.state[0].module
    return bool(module._builtin and module._has_pure_forward)


def _bind_callback(operation: Operation, compiled: CompiledGraph) -> Callable[[], Any]:
    callback = operation.primitive
    assert isinstance(callback, Callback)
    inputs = map_arrays(compiled.get_array, callback.input_tree)

    def run_callback() -> Any:
        with prefix_errors(operation.label):
            return copy_tree(callback.function(None, inputs)[0])

    return run_callback
