"""Inference with a snapshot of the weights, which can be folded and packed in advance."""

from typing import Any

import numpy as np

from optim.runtime import Array, is_array
from optim.runtime.context import HAS_MODE, run_with

from ..execution import passes
from ..execution.function import Trace, TracedFunction
from ..execution.tracer import Tracer, TraceSettings
from ..kernels.constants import CONSTANTS, ConstantPool
from ..kernels.memory import get_allocation_id
from ..trees import ArrayTree
from .attributes import collect_arrays
from .cache import get_cache
from .component import Component
from .forward import ForwardArgument, run_forward_graph, run_locked
from .inference import InferenceBinding, reset_remembered_states, trace_inference
from .module import Module

MAX_SNAPSHOT_SIZE = 1 << 25  # parameters, for a session that the user did not ask for


class InferenceSession:
    """A snapshot of `model` in evaluation mode, compiled for inference.

    Later changes to `model` do not affect it. Constant expressions are evaluated once, batch
    normalization is folded into the preceding weights, and weights are packed in advance, so
    results may differ from `model.forward` by rounding. Each input shape is compiled at first use.
    """

    def __init__(self, model: Module) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"InferenceSession: model must be a Module, got {type(model).__name__}")
        with get_cache(model).lock:
            self._model = model.clone()
        self._model.evaluate()
        self._cache = cache = get_cache(self._model)
        components = self._model, *cache.metadata.others
        pool = ConstantPool(_collect_weights(components))
        self._function = _SessionFunction(pool, cache.get_arena(InferenceSession), cache.counts)
        self._latest_binding: InferenceBinding | None = None

    def forward(self, input: ArrayTree) -> Any:
        """The model's output for `input`, which the caller owns. Threads take turns."""
        cache = get_cache(self._model)
        with cache.lock:
            binding = self._latest_binding
            if (
                binding is None
                or binding.version != cache.version
                or type(input) is not np.ndarray
                or input.shape != binding.shape
                or input.dtype is not binding.dtype
                or HAS_MODE.get()
            ):
                return run_locked(cache, self._compute_output, input)
            binding.load_input(input)
            binding.run_directly()
            cache.counts.replay_count += 1
            return binding.copy_result()

    __call__ = forward

    def resetStates(self) -> None:
        """Clear what layers with `rememberStates` have carried from one call to the next."""
        with self._cache.lock:
            reset_remembered_states(self._model)

    def _compute_output(self, input: ArrayTree) -> Any:
        self._latest_binding = None
        version = self._cache.version
        binding = run_forward_graph(self._cache, self._function, self._model, input)
        if binding is None:
            return self._model.forward(input)
        self._latest_binding = binding
        binding.allow_direct_runs(version, input)
        return binding.copy_result()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)

    def __repr__(self) -> str:
        return f"nn.InferenceSession({self._model})"


def can_snapshot_cheaply(model: Module) -> bool:
    """Whether a session of `model` copies only a moderate amount of plain data."""
    metadata = get_cache(model).metadata
    if not (metadata.replayable and metadata.builtin):
        return False
    return sum(weight.size for weight in model.parameters()[0]) <= MAX_SNAPSHOT_SIZE


def _collect_weights(components: tuple[Component, ...]) -> list[Array]:
    """The parameters and running statistics, except for those that a user's code might edit."""
    user_components = [c for c in components if not (c._builtin or c._is_traceable())]
    exposed = [part for c in user_components for part in c._collect_descendants()]
    exposed_ids = set(map(get_allocation_id, collect_arrays(exposed)))
    arrays = (
        getattr(component, name, None)
        for component in components
        for kind in ("parameterNames", "bufferNames")
        for name in getattr(component, kind, ())
    )
    return [a for a in arrays if is_array(a) and get_allocation_id(a) not in exposed_ids]


class _SessionFunction(TracedFunction[InferenceBinding]):
    def __init__(self, pool: ConstantPool, *arguments: Any) -> None:
        super().__init__(_trace_session, *arguments)
        self._pool = pool

    def _compile_entry(self, settings: TraceSettings) -> Any:
        return run_with(CONSTANTS, self._pool, super()._compile_entry, settings)


def _trace_session(tracer: Tracer, argument: ForwardArgument) -> Trace[InferenceBinding]:
    trace, pool = trace_inference(tracer, argument), CONSTANTS.get()
    assert pool is not None
    graph = tracer.build_graph(trace.outputs)
    for view in (view for operation in graph.operations for view in operation.outputs):
        if view.array is not None:  # a module updates this array even in evaluation mode
            pool.discard_array(view.array)
    return trace._replace(graph=passes.fold_weights(graph, pool))
