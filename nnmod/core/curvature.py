"""Exact products with a closure's Hessian, its Gauss-Newton matrix and its output's Jacobian.

Each is a directional derivative of the step's graph. The primal graph runs once for a point, and
every product at that point runs only the tangent graph.
"""

import dataclasses
import enum
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.curvature import NoCurvatureError
from optim.runtime import Array, UntraceableError, is_array
from optim.runtime.context import TRACER, USE_REFERENCE, run_with

from .. import kernels
from ..execution import passes
from ..execution.arena import Arena
from ..execution.autodiff.forward_mode import bind_tangent_graph, find_primal_views, linearize_graph
from ..execution.comparison import have_equal_values
from ..execution.compiled import CompiledGraph
from ..execution.function import Binding, Trace
from ..execution.graph import Graph, View
from ..execution.journal import Snapshot, restore_snapshot, take_snapshot
from ..execution.passes.activation_gradients import compute_gradients_from_outputs
from ..execution.passes.dead_code import eliminate_dead_code
from ..execution.passes.pooling_order import pool_before_activation
from ..execution.passes.scratch_buffers import localize_scratch_buffers
from ..execution.tracer import Tracer
from ..kernels import precision
from ..kernels.primitive import Primitive
from ..trees import ArrayTree, get_shapes, iter_leaves, map_arrays
from .arrays import copy_tree
from .axes import run_batched
from .cache import ModelCache, get_cache, get_signature
from .component import Component
from .step import StepBinding, StepTrace, call_criterion, get_criterion_key, run_step
from .tracing import ModelTrace, convert_input

if TYPE_CHECKING:
    from .closure import closure

_BACKWARD_START = Primitive("backward_start", has_side_effects=True)  # a marker that never runs
_serial_numbers = itertools.count()


class Product(enum.Enum):
    HESSIAN = enum.auto()
    GAUSS_NEWTON = enum.auto()
    OUTPUT_JACOBIAN = enum.auto()
    OUTPUT_GRADIENT = enum.auto()


class Point:
    """A copy of everything that the primal graphs read, to tell when they must run again."""

    def __init__(self, step: closure, cache: ModelCache) -> None:
        self.serial_number = next(_serial_numbers)
        self._versions = _get_versions(step, cache)
        self._values = [copy_tree(array) for array in _iter_point_arrays(step, cache)]
        self._referenced_objects = step.criterion, step.initial_state  # their ids are compared

    def is_current(self, step: closure, cache: ModelCache) -> bool:
        arrays = list(_iter_point_arrays(step, cache))
        return (
            self._versions == _get_versions(step, cache)
            and len(arrays) == len(self._values)
            and all(map(have_equal_values, arrays, self._values))
        )


def _get_versions(step: closure, cache: ModelCache) -> tuple[int, ...]:
    criterion_version = get_cache(step.criterion).version
    return cache.version, id(step.criterion), criterion_version, id(step.initial_state)


def _iter_point_arrays(step: closure, cache: ModelCache) -> Any:
    yield step.model.getParameters()[0]
    for leaf in iter_leaves([step.inputs, step.targets]):
        yield leaf if is_array(leaf) else np.asarray(leaf)
    yield from filter(is_array, step.criterion._iter_attribute_values())
    for component in (step.model, *cache.metadata.others):
        names = getattr(component, "bufferNames", ())
        yield from filter(is_array, (getattr(component, name, None) for name in names))


@dataclasses.dataclass
class _Request:
    step: closure
    product: Product
    vector: ArrayTree
    point: Point
    is_specialized: bool = False
    """Whether the batch is a constant of the graph, so that layers may read its values."""


def compute_product(step: closure, cache: ModelCache, product: Product, vector: ArrayTree) -> Any:
    """The product at the model's current parameters. The caller holds the model's lock."""
    if not step.model.getParameters()[0].size:
        raise ValueError(f"a curvature product needs parameters, but {step.model} has none")
    if cache.curvature_point is None or not cache.curvature_point.is_current(step, cache):
        cache.curvature_point = Point(step, cache)
    multipliers = step.model._get_multipliers().learning_rates
    if product is not Product.OUTPUT_GRADIENT and multipliers is not None:
        vector = vector * (multipliers != 0)
    request = _Request(step, product, vector, cache.curvature_point)
    function = cache.get_function(_trace_product, product)
    criterion_cache = get_cache(step.criterion)
    key = (
        cache.metadata,
        get_criterion_key(step.criterion),
        step.criterion._has_free_target_shape and get_signature(step.targets),
        get_signature(step.inputs),
        precision.chosen,
    )
    scalars = cache.scalars + criterion_cache.scalars
    # The reference backend has no graphs, so the products always use the compiled one.
    binding = run_with(USE_REFERENCE, False, function.run, key, scalars, request)
    if binding is None:
        request.is_specialized = True
        key_at_point = key, request.point.serial_number
        binding = run_with(USE_REFERENCE, False, function.run, key_at_point, scalars, request)
    assert binding is not None
    return copy_tree(binding.result)


class _ProductBinding(Binding):
    """Runs the primal graph when the point has changed, before the tangent graph runs."""

    def __init__(self, primal: CompiledGraph, step_binding: StepBinding | None) -> None:
        self.primal = primal
        self.step_binding = step_binding
        self.seeds: Any = None
        self.load_vector: Callable[[ArrayTree], None]
        self.result: Any = None

    def load_inputs(self, request: _Request) -> None:
        if get_shapes(request.vector) != get_shapes(self.seeds):
            raise ValueError(
                f"expected a vector of shape {get_shapes(self.seeds)}, "
                f"got {get_shapes(request.vector)}"
            )
        self.load_vector(request.vector)
        arena, owner = self.primal.arena, (id(self), request.point.serial_number)
        if arena.owner != owner:
            arena.owner = None
            _run_primal(self.primal, request.step, self.step_binding)
            arena.owner = owner


def _run_primal(primal: CompiledGraph, step: closure, binding: StepBinding | None = None) -> None:
    """Run with the latest gradient's noise and recurrent state, and without side effects."""
    written = (v for op in primal.graph.operations for v in op.outputs if v.buffer.is_external)
    backup: Snapshot = take_snapshot(map(primal.get_array, written))
    backup += take_snapshot(array for array, _ in step.initial_state)
    try:
        restore_snapshot(step.initial_state)
        if binding is not None:
            binding.load_inputs(step, records_state=False)
        primal.set_scalars(get_cache(step.model).scalars + get_cache(step.criterion).scalars)
        primal.run(step)
    finally:
        restore_snapshot(backup)


def _trace_product(tracer: Tracer, request: _Request) -> Trace[_ProductBinding]:
    try:
        return _ProductTrace(tracer, request).build_trace()
    except UntraceableError as error:
        if not request.is_specialized:
            raise UntraceableError("the step has a part that reads array values") from error
        raise NoCurvatureError(
            f"{error}; curvature products need modules and criterions that compute with "
            "nnmod.kernels, such as the built-in ones, nn.AutoModule and nn.AutoCriterion"
        ) from error


class _ProductTrace:
    def __init__(self, tracer: Tracer, request: _Request) -> None:
        self.tracer = tracer
        self.request = request
        self.step = request.step
        self.cache = get_cache(self.step.model)
        self.step_trace = StepTrace(tracer, self.step)
        self.gradOutput: Any = None

    def build_trace(self) -> Trace[_ProductBinding]:
        tracer, step, metadata = self.tracer, self.step, self.cache.metadata
        parameters, gradient = step.model.getParameters()
        _reject_numpy_components(step.model)
        _reject_numpy_components(step.criterion)
        if self.request.is_specialized:
            tracer.evaluate_view = self._evaluate_view
        elif self.step_trace.is_callback or not metadata.replayable:
            raise UntraceableError("a component is not replayable")
        trace = ModelTrace(tracer, step.model, metadata)
        if tracer.is_specialized:
            inputs = run_with(
                TRACER, None, lambda: copy_tree(convert_input(step.model, step.inputs, metadata))
            )
        else:
            inputs = trace.add_inputs(step.inputs)
        arguments = step.model, inputs, gradient, self._compute_loss, metadata.builtin
        _, output = trace.run_isolated(lambda: run_batched(run_step, *arguments))
        output_views = map_arrays(tracer.to_view, output)
        seeds, results, primal, tangent = self._linearize_step(parameters, gradient, output_views)
        arena = self.cache.get_arena((_ProductTrace, self.request.product))
        arena.owner = None
        compiled_primal = run_with(TRACER, None, CompiledGraph, primal, arena)
        step_binding = None
        if not tracer.is_specialized:
            placeholders = map_arrays(compiled_primal.get_array, output_views)
            input_views = map_arrays(tracer.to_view, inputs)
            step_binding = StepBinding(
                compiled_primal, self.step_trace, input_views, (None, placeholders)
            )
        binding = _ProductBinding(compiled_primal, step_binding)

        def bind_graph(compiled: CompiledGraph) -> _ProductBinding:
            binding.seeds = map_arrays(compiled.get_array, seeds)
            binding.load_vector = compiled.create_loader(seeds)
            binding.result = map_arrays(compiled.get_array, results)
            return binding

        graph = bind_tangent_graph(tangent, compiled_primal.get_array)
        return Trace(tangent.outputs, bind_graph, trace.collect_constants(), graph)

    def _evaluate_view(self, view: View) -> Array:
        operations = [op for op in self.tracer.operations if op.primitive is not _BACKWARD_START]
        graph = eliminate_dead_code(Graph(operations, [], [view]))
        compiled = CompiledGraph(graph, Arena(self.tracer.settings.device))
        _run_primal(compiled, self.step)
        return compiled.get_array(view).copy()

    def _compute_loss(self, output: ArrayTree, batch_size: int) -> tuple[Any, ArrayTree]:
        if self.request.product is Product.OUTPUT_JACOBIAN:  # dense copies, which become results
            self.output_copy = copy_tree(output)
        if self.tracer.is_specialized:
            loss, gradOutput = call_criterion(self.step, output, batch_size)
        else:
            loss, gradOutput = self.step_trace.compute_loss(output, batch_size)
        # Backward gets buffers of its own, so that the graph can be cut here.
        self.gradOutput = copy_tree(gradOutput)
        self.tracer.record(_BACKWARD_START, [], [])
        if self.request.product is Product.OUTPUT_GRADIENT:  # backward divides by the batch size
            return loss, map_arrays(lambda g: kernels.multiply(g, batch_size), self.gradOutput)
        return loss, self.gradOutput

    def _linearize_step(
        self, parameters: Array, gradient: Array, output_views: ArrayTree
    ) -> tuple[Any, Any, Graph, Graph]:
        """The views of the vector and of the result, and the primal and tangent graphs."""
        to_view, product = self.tracer.to_view, self.request.product
        gradOutput = map_arrays(to_view, self.gradOutput)
        seeds = gradOutput if product is Product.OUTPUT_GRADIENT else to_view(parameters)
        results = to_view(gradient)
        if product is Product.OUTPUT_JACOBIAN:
            results = map_arrays(to_view, self.output_copy)
        graph = self.tracer.build_graph(list(iter_leaves([gradOutput, results])))
        graph = localize_scratch_buffers(graph, to_view(gradient).buffer)
        for apply_pass in (
            eliminate_dead_code,
            compute_gradients_from_outputs,
            pool_before_activation,
        ):
            graph = apply_pass(graph)
        operations = list(graph.operations)
        boundary = next(i for i, op in enumerate(operations) if op.primitive is _BACKWARD_START)
        del operations[boundary]
        linear_outputs = list(iter_leaves(gradOutput))
        linear_start = (
            boundary if product in (Product.GAUSS_NEWTON, Product.OUTPUT_GRADIENT) else None
        )
        if product is Product.GAUSS_NEWTON and self.step.criterion._takes_log_probabilities:
            linear_start = _skip_normalization(operations, boundary, to_view(gradient))
            linear_outputs += [
                view for op in operations[boundary:linear_start] for view in op.outputs
            ]
        start = boundary if product is Product.OUTPUT_GRADIENT else 0
        seed_views, result_views = list(iter_leaves(seeds)), list(iter_leaves(results))
        primal, tangent = linearize_graph(
            Graph(operations, graph.inputs, linear_outputs),
            seed_views,
            result_views,
            start,
            linear_start,
        )
        tangent = eliminate_dead_code(tangent)
        # The caller's gradient stays as it is, and the inputs stay where the tangent reads them.
        gradient_buffer = to_view(gradient).buffer
        operations = [
            op
            for op in primal.operations
            if all(v.buffer is not gradient_buffer for v in op.outputs)
        ]
        outputs = [*find_primal_views(tangent), *primal.inputs, *iter_leaves(output_views)]
        primal = passes.optimize_graph(
            Graph(operations, primal.inputs, outputs), self.tracer.settings.device
        )
        return (
            _rebuild_tree(seeds, tangent.inputs),
            _rebuild_tree(results, tangent.outputs),
            primal,
            tangent,
        )


def _rebuild_tree(structure: object, leaves: list[View]) -> Any:
    remaining = iter(leaves)
    return map_arrays(lambda _: next(remaining), structure)


def _skip_normalization(operations: list[Any], start: int, gradient: View) -> int:
    """The index after the backward pass of the final LogSoftMax, which counts as part of the loss.

    The likelihood is linear in log-probabilities, so without it the Gauss-Newton matrix is zero.
    It is the first layer of the backward pass that reads a value from the forward pass.
    """
    forward_buffers = {view.buffer for op in operations[: start - 1] for view in op.outputs}
    stop = start
    for label, group in itertools.groupby(operations[start:], lambda op: op.label):
        layer_operations = list(group)
        if label and any(
            v.buffer is gradient.buffer for op in layer_operations for v in op.outputs
        ):
            break
        stop += len(layer_operations)
        if any(
            view.buffer in forward_buffers for op in layer_operations for view in op.iter_reads()
        ):
            return stop
    return start


def _reject_numpy_components(root: Component) -> None:
    for component in (root, *get_cache(root).metadata.others):
        is_users_code = component._has_user_computation or not component._builtin
        if is_users_code and not component._is_traceable():
            raise NoCurvatureError(
                f"{type(component).__name__} computes in plain NumPy, so it has no "
                "exact curvature; write it as an nn.AutoModule or nn.AutoCriterion"
            )
