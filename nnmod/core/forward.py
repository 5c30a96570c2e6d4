"""`forward` and `backward` as the user calls them: replayed if possible, and else eager."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.runtime import Array, UntraceableError, is_array
from optim.runtime.context import HAS_MODE, TRACER
from optim.runtime.cuda.driver import device_scope, get_current_device

from ..execution.compiled import CompiledGraph, copy_input
from ..execution.function import Binding, Trace, TracedFunction
from ..execution.tracer import Tracer
from ..kernels import precision
from ..kernels.memory import get_allocation_id
from ..trees import ArrayTree, get_shapes, is_table, iter_leaves, map_arrays
from .arrays import copy_tree, create_copier
from .axes import AxisSnapshot, get_input_roles, is_batched, set_axis_roles
from .cache import ModelCache, get_cache, get_signature, may_replay
from .call import Call
from .component import EMPTY_ARRAY
from .metadata import ModelMetadata
from .tracing import ModelTrace, StateTemplate, call_model, convert_input
from .user_modules import THREE_METHODS_ADVICE

if TYPE_CHECKING:
    from .module import Module

# A graph copies its input and its result. For a single layer with few operations, that costs more
# than Python does once the arrays are large.
MAX_SINGLE_LAYER_SIZE = 1 << 15
MIN_OPERATION_COUNT = 16

type ForwardArgument = tuple[Module, ArrayTree, AxisSnapshot]
type _BackwardArgument = tuple[Module, ArrayTree, ArrayTree, float, ForwardBinding]


class _StateBinding(Binding):
    """The attributes, such as `output`, that a replay leaves in the modules."""

    def __init__(self, trace: ModelTrace, states: list[dict[str, Any]]) -> None:
        self._root_state = states[0]  # apart, since a reference to the root would form a cycle
        self._assignments = [
            (vars(component), name, value)
            for component, state in zip(trace.traced_components[1:], states[1:], strict=True)
            for name, value in state.items()
        ]

    def restore_states(self, model: Module) -> None:
        model.__dict__.update(self._root_state)
        for attributes, name, value in self._assignments:
            attributes[name] = value


class ForwardBinding(_StateBinding):
    def __init__(self, trace: ModelTrace, values: list[Any], roles: AxisSnapshot) -> None:
        self.inputs, self.output, states = values
        super().__init__(trace, states)
        self.output_roles = roles
        self.copy_result = create_copier(self.output)
        self.is_single_layer = not trace.metadata.others
        self.backward_function: TracedFunction[_BackwardBinding] | None = None
        self.latest_backward: _BackwardBinding | None = None

    def load_inputs(self, argument: ForwardArgument) -> None:
        model, input, _ = argument
        if type(input) is type(self.inputs) is np.ndarray:
            self.inputs[...] = input
        else:  # the entries of a table may be views of the buffers that they are copied to
            copy_input(self.inputs, _detach_table(input, self.inputs) if is_table(input) else input)
        self.restore_states(model)


class _BackwardBinding(_StateBinding):
    def __init__(self, trace: ModelTrace, values: list[Any], scale: float) -> None:
        self.gradOutput, gradInput, states = values
        self.scale = scale
        self.copy_result = create_copier(gradInput)
        super().__init__(trace, states)

    def load_inputs(self, argument: _BackwardArgument) -> None:
        model, input, gradOutput, _, forward = argument
        if forward.is_single_layer:  # as in Torch7, it differentiates at the input that it is given
            copy_input(forward.inputs, input)
        copy_input(self.gradOutput, gradOutput)
        self.restore_states(model)


def run_locked[Result](cache: ModelCache, function: Callable[..., Result], *args: object) -> Result:
    """Call `function` with the model's lock held and, if it is on a GPU, that device current."""
    with cache.lock:
        device = cache.metadata.device
        if device is None:
            return function(*args)
        try:
            if get_current_device() == device:  # the usual case, without the cost of a scope
                return function(*args)
            with device_scope(device):
                return function(*args)
        except MemoryError:
            cache.clear_graphs()  # so that the caller can retry with a smaller batch
            raise


def run_forward_graph[BindingT: Binding](
    cache: ModelCache, function: TracedFunction[BindingT], model: Module, input: Any
) -> BindingT | None:
    """Run the graph of `function`, which takes a ForwardArgument. None asks for an eager call."""
    metadata = cache.metadata
    has_mode = HAS_MODE.get()
    if not metadata.can_trace or (has_mode and not may_replay()):
        return None
    roles = get_input_roles(input) if has_mode else ()
    signature = (input.shape, input.dtype) if type(input) is np.ndarray else get_signature(input)
    key = metadata, signature, has_mode and is_batched(), roles, precision.chosen
    return function.run(key, cache.scalars, (model, input, roles))


# `run_forward` and `run_backward` run once per sample in a hand-written loop, so they first try the
# binding of the previous call, without calling a helper function.


def run_forward(model: Module, input: Any) -> Any:
    cache = get_cache(model)
    with cache.lock:
        binding = cache.latest_forward
        if (
            binding is None
            or binding.version != cache.version
            or type(input) is not np.ndarray
            or input.shape != binding.shape
            or input.dtype is not binding.dtype
            or HAS_MODE.get()
        ):
            return run_locked(cache, _look_up_forward, cache, model, input)
        cache.latest_forward = None  # until the pass has succeeded
        binding.inputs[...] = input
        binding.restore_states(model)
        binding.run_directly()
        cache.latest_forward = binding
        cache.counts.replay_count += 1
        return binding.copy_result()


def _look_up_forward(cache: ModelCache, model: Module, input: Any) -> Any:
    cache.latest_forward = None
    version = cache.version
    function = cache.functions.get(_trace_forward) or cache.get_function(_trace_forward)
    binding = cache.latest_forward = run_forward_graph(cache, function, model, input)
    if binding is None:
        return _run_forward_eagerly(model, input, cache.metadata, get_input_roles(input))
    binding.allow_direct_runs(version, input)
    output = binding.copy_result()
    if HAS_MODE.get():  # for the enclosing pass, if a user's module is the caller
        set_axis_roles(output, binding.output_roles)
    return output


def _run_forward_eagerly(
    model: Module, input: ArrayTree, metadata: ModelMetadata, roles: AxisSnapshot
) -> Any:
    if (tracer := TRACER.get()) is not None and id(model) in tracer.settings.opaque_ids:
        raise UntraceableError("forward was called directly on a module that runs in Python")
    input = convert_input(model, input, metadata)
    if metadata.others and model._builtin:  # children keep it, but the caller may overwrite it
        input = copy_tree(input)
    call, output_roles = call_model(model, input, roles)
    output = _detach_result(model, call.output, input)
    set_axis_roles(output, output_roles)
    return output


def _trace_forward(tracer: Tracer, argument: ForwardArgument) -> Trace[ForwardBinding] | None:
    model, input, roles = argument
    trace = ModelTrace(tracer, model, get_cache(model).metadata)
    inputs = trace.add_inputs(input)

    def record_pass() -> tuple[StateTemplate, AxisSnapshot]:
        call, output_roles = call_model(model, inputs, roles)
        states = trace.get_call_states("output", "_saved")
        return StateTemplate([inputs, call.output, states]), output_roles

    template, output_roles = trace.run_isolated(record_pass)
    is_large = sum(leaf.size for leaf in iter_leaves(inputs)) > MAX_SINGLE_LAYER_SIZE
    if is_large and not trace.metadata.others and len(tracer.operations) < MIN_OPERATION_COUNT:
        return None

    def bind_graph(compiled: CompiledGraph) -> ForwardBinding:
        return ForwardBinding(trace, template.bind(compiled), output_roles)

    return Trace(template.views, bind_graph, trace.collect_constants())


def run_backward(model: Module, input: Any, gradOutput: Any, scale: float) -> Any:
    cache = get_cache(model)
    with cache.lock:
        forward = cache.latest_forward
        if (
            forward is None
            or (binding := forward.latest_backward) is None
            or binding.version != cache.version
            or not (type(input) is type(gradOutput) is np.ndarray)
            or input.shape != forward.shape
            or gradOutput.shape != binding.shape
            or gradOutput.dtype is not binding.dtype
            or scale != binding.scale
            or model.output is not forward.output
            or HAS_MODE.get()
        ):
            return run_locked(cache, _look_up_backward, cache, model, input, gradOutput, scale)
        binding.gradOutput[...] = gradOutput
        binding.restore_states(model)
        binding.run_directly()
        cache.counts.replay_count += 1
        return binding.copy_result()


def _look_up_backward(
    cache: ModelCache, model: Module, input: Any, gradOutput: Any, scale: float
) -> Any:
    forward = cache.latest_forward
    if forward and model.output is forward.output and (not HAS_MODE.get() or may_replay()):
        if forward.backward_function is None:
            forward.backward_function = cache.create_function(_trace_backward)
        signatures = get_signature(input), get_signature(gradOutput)
        key = cache.metadata, signatures, scale, precision.chosen
        argument = model, input, gradOutput, scale, forward
        forward.latest_backward = None
        version = cache.version
        if (binding := forward.backward_function.run(key, cache.scalars, argument)) is not None:
            if forward.dtype is not None and not forward.is_single_layer:
                forward.latest_backward = binding
                binding.allow_direct_runs(version, gradOutput)
            return binding.copy_result()
    return _run_backward_eagerly(model, input, gradOutput, scale, cache.metadata)


def _run_backward_eagerly(
    model: Module, input: ArrayTree, gradOutput: ArrayTree, scale: float, metadata: ModelMetadata
) -> Any:
    if model.output is EMPTY_ARRAY:
        if model._overrides_passes and not model._overrides_backward():
            raise NotImplementedError(f"{type(model).__name__}: {THREE_METHODS_ADVICE}")
        raise RuntimeError(f"{type(model).__name__}: backward needs a forward before it")
    input = convert_input(model, input, metadata)
    gradOutput = convert_input(model, gradOutput, metadata, keep_indices=False)
    call = Call.from_latest_forward(model, input)
    gradInput = call.backward(gradOutput, scale, model._needs_input_gradient())
    vars(model)["gradInput"] = gradInput
    return _detach_result(model, gradInput, [input, gradOutput])


def _trace_backward(tracer: Tracer, argument: _BackwardArgument) -> Trace[_BackwardBinding]:
    """The forward pass's arrays are real by now, so they are external buffers of this graph."""
    model, input, gradOutput, scale, forward = argument
    if get_shapes(map_arrays(_as_shaped, input)) != get_shapes(forward.inputs):
        raise ValueError(
            f"{type(model).__name__}: backward got an input of shape {get_shapes(input)}, "
            f"but it belongs to the latest forward, which got {get_shapes(forward.inputs)}"
        )
    if tracer.settings.opaque_ids:  # a module's forward pass was traced, but its backward cannot be
        raise UntraceableError("the backward pass runs in Python")
    trace = ModelTrace(tracer, model, get_cache(model).metadata)
    gradOutputs = trace.add_inputs(gradOutput, keep_indices=False)

    def record_pass() -> StateTemplate:
        for component in trace.traced_components:
            if component.gradInput is not None:
                vars(component).pop("gradInput", None)
        call = Call.from_latest_forward(model, forward.inputs)
        gradInput = call.backward(gradOutputs, scale, model._needs_input_gradient())
        vars(model)["gradInput"] = gradInput
        return StateTemplate([gradOutputs, gradInput, trace.get_call_states("gradInput")])

    template = trace.run_isolated(record_pass)
    return Trace(
        template.views, lambda compiled: _BackwardBinding(trace, template.bind(compiled), scale)
    )


def _as_shaped(leaf: object) -> object:
    return leaf if is_array(leaf) else np.asarray(leaf)


def _detach_table(table: ArrayTree, buffers: ArrayTree) -> ArrayTree:
    allocation_id = get_allocation_id(next(iter_leaves(buffers), EMPTY_ARRAY))
    is_aliased = any(
        is_array(a) and get_allocation_id(a) == allocation_id for a in iter_leaves(table)
    )
    return copy_tree(table) if is_aliased else table


def _detach_result(model: Module, result: ArrayTree | None, arguments: ArrayTree) -> Any:
    """`result` for the caller to own: a copy, unless nothing else can reach its memory."""
    reachable = list(iter_leaves([arguments, model._get_saved_values()]))
    is_opaque = any(not (is_array(item) or isinstance(item, int | float)) for item in reachable)
    if not model._builtin or is_opaque or TRACER.get() is not None:
        return copy_tree(result)
    arrays = filter(is_array, (*reachable, *model._iter_attribute_values()))
    allocation_ids = set(map(get_allocation_id, arrays))

    def detach_array(array: Array) -> Array:
        if not array.flags.c_contiguous or get_allocation_id(array) in allocation_ids:
            return copy_tree(array)
        allocation_ids.add(get_allocation_id(array))
        return array

    return map_arrays(detach_array, result)
