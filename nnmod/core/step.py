"""A training step: forward, loss and backward for one batch, eager or as one graph."""

import reprlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.runtime import Array, UntraceableError, is_array, namespace
from optim.runtime.context import TRACER, run_with
from optim.validation import prefix_error

from .. import kernels
from ..execution.compiled import CompiledGraph, copy_input
from ..execution.function import Binding, Trace
from ..execution.graph import View
from ..execution.journal import take_snapshot
from ..execution.primitives import Callback
from ..execution.tracer import Tracer
from ..kernels.random import UNIFORM, get_kernel_state
from ..trees import ArrayTree, Table, get_shapes, is_table, iter_leaves, map_arrays
from .arrays import convert_arrays
from .axes import get_input_roles, run_batched, run_with_axis_roles
from .cache import get_cache, get_signature
from .component import CALL_STATE_NAMES
from .criterion import Criterion, KernelCriterion, scale_tree
from .gpu_batches import GpuBatchLoader, RepeatedLoader
from .metadata import Fingerprint, find_eager_ids
from .module import Module
from .target_loading import create_target_loader
from .targets import mask_if_invalid
from .tracing import (
    ModelTrace,
    StateTemplate,
    call_model,
    convert_input,
    run_with_attributes_restored,
)
from .verification import verify_criterion

if TYPE_CHECKING:
    from .closure import closure

type _LossFunction = Callable[[ArrayTree, int], tuple[Any, ArrayTree]]
"""(output, batch size) -> (the mean loss, the gradient of the sum of the losses)."""


def get_batch_size(inputs: ArrayTree) -> int:
    """The length of the first axis, which all arrays of a batch must agree on."""
    sizes = {leaf.shape[0] if leaf.ndim else 0 for leaf in iter_leaves(inputs)}
    if len(sizes) != 1 or 0 in sizes:
        actual = reprlib.repr(get_shapes(inputs))
        raise ValueError(
            f"expected a batch of one or more samples along the first axis, got {actual}"
            + ("; to make a batch of a list of samples, use np.stack" if is_table(inputs) else "")
        )
    return sizes.pop()


def run_step(
    model: Module,
    inputs: ArrayTree,
    gradient: Array,
    compute_loss: _LossFunction,
    is_builtin: bool,
    criterion: Criterion | None = None,
) -> tuple[Any, ArrayTree]:
    """The loss and the output, for real or traced inputs. It fills the flat vector `gradient`.

    It backpropagates the sum of the losses and divides last, so that a layer which adds a gradient
    of its own, such as a penalty, has the same weight as in the per-sample loop.
    """
    batch_size = get_batch_size(inputs)
    call, roles = call_model(model, inputs, get_input_roles(inputs), inner=False)
    if any(leaf.shape[:1] != (batch_size,) for leaf in iter_leaves(call.output)):
        raise ValueError(
            f"for a batch of {batch_size} the model's output has shape {get_shapes(call.output)}; "
            "its first axis must be the batch's"
        )
    if criterion is not None and roles and is_array(call.output):
        criterion._validate_roles(call.output.shape, roles[0])
    loss, gradOutput = compute_loss(call.output, batch_size)
    if gradient.size:
        kernels.fill(gradient, 0.0)
    # A user's accGradParameters may ignore its scale.
    call.backward(gradOutput, 1 / batch_size if is_builtin else 1.0, False)
    if gradient.size and not is_builtin:
        kernels.divide(gradient, batch_size, out=gradient)
    return loss, call.output


def call_criterion(step: closure, output: ArrayTree, batch_size: int) -> tuple[Any, ArrayTree]:
    # In a pass of its own, so that modules which the criterion calls assume no batch axis.
    loss, gradOutput = run_with_axis_roles(
        None, (), step.criterion.sumOverSamples, output, step.targets
    )
    if get_shapes(gradOutput) != get_shapes(output):
        raise ValueError(
            f"{type(step.criterion).__name__}: updateGradInput returned shape "
            f"{get_shapes(gradOutput)} for an input of {get_shapes(output)}"
        )
    return loss / batch_size, gradOutput


def run_step_eagerly(step: closure) -> tuple[Any, ArrayTree]:
    model = step.model
    gradient = model.getParameters()[1]
    metadata = get_cache(model).metadata
    inputs = convert_input(model, step.inputs, metadata)
    step.initial_state = take_snapshot(_collect_state_arrays(model, may_draw_noise=True))

    def compute_loss(output: ArrayTree, batch_size: int) -> tuple[Any, ArrayTree]:
        loss, gradOutput = call_criterion(step, output, batch_size)
        return loss, convert_arrays(gradOutput, metadata.dtype, metadata.device)

    # A later `backward` still belongs to the latest `forward`.
    components = [model, *metadata.others]
    eager_ids = find_eager_ids(components, metadata.untraceable_ids)
    entries = [
        (vars(c), name) for c in components if id(c) not in eager_ids for name in CALL_STATE_NAMES
    ]
    return run_with_attributes_restored(
        entries,
        lambda: run_step(model, inputs, gradient, compute_loss, metadata.builtin, step.criterion),
    )


def _collect_state_arrays(model: Module, may_draw_noise: bool) -> list[Array]:
    """What a step both reads and advances: the noise generator and remembered recurrent state."""
    metadata = get_cache(model).metadata
    arrays = [get_kernel_state(metadata.device)] if may_draw_noise else []
    for component in (model, *metadata.others):
        if hasattr(component, "resetStates"):
            settings = component._get_settings().items()
            arrays += [
                v for name, v in settings if is_array(v) and not component._is_parameter(name)
            ]
    return arrays


def _is_criterion_traceable(criterion: Criterion) -> bool:
    return (
        isinstance(criterion, KernelCriterion)
        and criterion._builtin
        and criterion.batchReduction is not None
        and get_cache(criterion).metadata.replayable
    )


def get_criterion_key(criterion: Criterion) -> Hashable:
    """A key that is equal for equal criterions. Their arrays and floats are inputs of the graph."""
    cache = get_cache(criterion)
    if cache.value_key:
        return cache.value_key
    others = cache.metadata.others
    if not _is_criterion_traceable(criterion):  # a callback calls whichever criterion the step has
        cache.value_key = "callback", *(id(other) for other in others if isinstance(other, Module))
    elif others:
        cache.value_key = cache.metadata
    else:
        fingerprint = Fingerprint([])
        describe_value = fingerprint.describe_value
        entries: list[Hashable] = [type(criterion)]
        entries.append(fingerprint.describe_external_state(criterion))
        for name, value in criterion._get_settings().items():
            if is_array(value):
                entries.append((name, get_signature(value)))
            else:
                entries.append((name, float if type(value) is float else describe_value(value)))
        cache.value_key = tuple(entries)
    return cache.value_key


class StepTrace:
    """Records the criterion's part of a step, and remembers the graph inputs that it adds."""

    def __init__(self, tracer: Tracer, step: closure) -> None:
        self.tracer = tracer
        self.step = step
        self.is_callback = id(step.criterion) in tracer.settings.opaque_ids or not (
            _is_criterion_traceable(step.criterion)
        )
        self.targets: Any = None
        self.criterion_arrays: dict[str, Any] = {}

    def compute_loss(self, output: ArrayTree, batch_size: int) -> tuple[Any, ArrayTree]:
        if self.is_callback:
            return self._record_callback(output, batch_size)
        try:
            return self._record_kernels(output, batch_size)
        except UntraceableError as error:
            error.owner_id = id(self.step.criterion)
            raise

    def _record_callback(self, output: ArrayTree, batch_size: int) -> tuple[Any, ArrayTree]:
        metadata = get_cache(self.step.model).metadata
        first = next(iter_leaves(output))
        loss = kernels.empty(
            (), first, dtype=np.float64 if metadata.device is None else metadata.dtype
        )
        gradOutput = map_arrays(lambda y: kernels.empty(y.shape, y, dtype=metadata.dtype), output)

        def run_callback(step: closure, output: ArrayTree) -> tuple[object, None]:
            return run_batched(call_criterion, step, output, batch_size), None

        name = type(self.step.criterion).__name__
        self.tracer.record_callback(name, run_callback, output, [loss, gradOutput])
        return loss, gradOutput

    def _record_kernels(self, output: ArrayTree, batch_size: int) -> tuple[Any, ArrayTree]:
        criterion: Any = self.step.criterion
        tracer = self.tracer
        tracer.label = f"{type(criterion).__name__}: "
        try:
            output = criterion._convert_input(output)
            placeholder = map_arrays(_create_placeholder, output)
            targets = run_with(
                TRACER, None, criterion._convert_target, placeholder, self.step.targets
            )
            if criterion._needs_verification:
                verify_criterion(criterion, output, self.step.targets)
            self.targets = tracer.add_inputs(targets)
            traced = self._create_traced_criterion(criterion)
            factor = criterion._batch_factor(batch_size)
            loss = scale_tree(traced.loss(output, self.targets), factor / batch_size)
            gradOutput = scale_tree(traced.gradient(output, self.targets), factor)
        except (TypeError, ValueError) as error:
            prefix_error(error, tracer.label)
            raise
        results = mask_if_invalid(loss, np.nan), mask_if_invalid(gradOutput, 0.0)
        tracer.label = ""
        return results

    def _create_traced_criterion(self, criterion: KernelCriterion) -> KernelCriterion:
        """A shallow copy whose arrays, and whose floats that vary, are inputs of the graph."""
        traced = object.__new__(type(criterion))
        vars(traced).update(settings := criterion._get_settings())
        self.criterion_arrays = {
            name: self.tracer.add_inputs(value)
            for name, value in settings.items()
            if is_array(value)
        }
        vars(traced).update(self.criterion_arrays)
        scalar_names = get_cache(criterion).metadata.scalar_names
        offset = len(self.tracer.settings.scalars) - len(scalar_names)
        for index, (component_index, name) in enumerate(scalar_names, offset):
            if index in self.tracer.settings.dynamic_indices:
                scalar = self.tracer.get_scalar(index)
                if component_index == 0:
                    vars(traced)[name] = scalar
                else:
                    float(scalar)  # adds a guard, since a nested component uses the real value
        return traced


def _create_placeholder(like: Array) -> Array:
    """A real array of the same shape that takes no memory."""
    xp = namespace(like)
    return xp.broadcast_to(xp.zeros((), like.dtype), like.shape)


class StepBinding(Binding):
    repeat_key: object = None
    """On a GPU, what a call must share with the latest one to skip the lookup."""
    try_loading: RepeatedLoader | None = None
    """For such a call, a faster way to load the batch. If it succeeds, `load_state` remains."""

    def __init__(
        self,
        compiled: CompiledGraph,
        step_trace: StepTrace,
        input_views: View | Table,
        results: Any,
    ) -> None:
        to_view = step_trace.tracer.to_view

        def get_buffers(tree: object) -> Any:
            return map_arrays(lambda traced: compiled.get_array(to_view(traced)), tree)

        self.results = results
        primitives = [operation.primitive for operation in compiled.graph.operations]
        may_draw_noise = any(p is UNIFORM or isinstance(p, Callback) for p in primitives)
        self._state_arrays = _collect_state_arrays(step_trace.step.model, may_draw_noise)
        self._load_batch = compiled.create_loader(input_views)
        targets = get_buffers(step_trace.targets)
        self._criterion_arrays = [
            (n, get_buffers(a)) for n, a in step_trace.criterion_arrays.items()
        ]
        self.has_state = bool(self._state_arrays or self._criterion_arrays)
        self._load_targets = self._gpu_loader = None
        criterion: Any = step_trace.step.criterion
        if not step_trace.is_callback and step_trace.tracer.settings.device is None:
            self._load_targets = create_target_loader(criterion, results[1], targets)
        elif not step_trace.is_callback:
            buffers = map_arrays(compiled.get_array, input_views), targets
            self._gpu_loader = GpuBatchLoader(criterion, results[1], buffers)
        # The key holds ids of the criterion's attributes, which must therefore stay alive.
        self._criterion_metadata = get_cache(step_trace.step.criterion).metadata

    def allow_repeats(self, step: closure, key: object) -> None:
        self.repeat_key = key
        if self._gpu_loader is not None:
            self.try_loading = self._gpu_loader.create_repeated_loader(step.inputs, step.targets)

    def load_state(self, step: closure, records_state: bool = True) -> None:
        """The part of `load_inputs` that does not concern the batch."""
        if self._state_arrays and records_state:
            step.initial_state = take_snapshot(self._state_arrays)
        for name, buffer in self._criterion_arrays:
            copy_input(buffer, getattr(step.criterion, name))

    def load_inputs(self, step: closure, records_state: bool = True) -> None:
        if self.has_state:
            self.load_state(step, records_state)
        criterion: Any = step.criterion
        try:
            if self._load_targets is not None:
                self._load_targets(criterion, step.targets)
            elif self._gpu_loader is not None:
                self._gpu_loader.load_batch(criterion, step.inputs, step.targets)
        except (TypeError, ValueError) as error:
            prefix_error(error, f"{type(criterion).__name__}: ")
            raise
        if self._gpu_loader is None:
            self._load_batch(step.inputs)


def trace_step(tracer: Tracer, step: closure) -> Trace[StepBinding]:
    model = step.model
    gradient = model.getParameters()[1]
    metadata = get_cache(model).metadata
    step_trace = StepTrace(tracer, step)
    if step_trace.is_callback:  # it may read the `output` of a module that it holds
        tracer.settings.opaque_ids.update(map(id, get_cache(step.criterion).metadata.others))
    tracer.defers_index_errors = True
    trace = ModelTrace(tracer, model, metadata)
    inputs = trace.add_inputs(step.inputs)
    arguments = model, inputs, gradient, step_trace.compute_loss, metadata.builtin, step.criterion
    results = trace.run_isolated(lambda: StateTemplate(run_batched(run_step, *arguments)))

    def bind_graph(compiled: CompiledGraph) -> StepBinding:
        input_views = map_arrays(tracer.to_view, inputs)
        return StepBinding(compiled, step_trace, input_views, results.bind(compiled))

    return Trace(results.views, bind_graph, trace.collect_constants())
