"""A graph that is bound to memory and lowered for one device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optim.array_like import convert_array_like
from optim.runtime import Array, UntraceableError, is_array
from optim.runtime.context import LAUNCH_RECORDER, run_with
from optim.validation import prefix_error

from ..kernels.dispatch import load_backend
from ..trees import ArrayTree, Table, get_shapes, is_table, iter_leaves, map_arrays
from .arena import Arena
from .executors.base import Executor
from .graph import Graph, Operation, View
from .journal import Journal, restore_snapshot
from .passes.buffer_planning import BufferPlan, plan_buffers
from .primitives import Callback
from .traced_scalar import Scalars, TracedScalar

IN_PLACE_THRESHOLD = 1 << 15  # bytes, from which an input is read in place and not copied


class OutputShapeChanged(Exception):
    """A callback returned other shapes than when the graph was traced."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal


class _CallbackStep(NamedTuple):
    callback: Callback
    label: str
    inputs: ArrayTree
    outputs: ArrayTree


class CompiledGraph:
    """A list of steps: segments of device launches, and the Python code that separates them."""

    def __init__(self, graph: Graph, arena: Arena, plan: BufferPlan | None = None) -> None:
        self.graph = graph
        self.arena = arena
        self._plan = plan or plan_buffers(graph)
        arena.reserve(self._plan.work_nbytes, self._plan.result_nbytes)
        self._blocks = arena.work_block, arena.result_block
        self._arrays: dict[View, Array] = {}
        self._steps: list[Callable[[], None] | _CallbackStep] = []
        self._executor = _create_executor(arena)
        self._scalar_cell: list[Scalars] = [()]
        self._host_buffers = {view.buffer for view in graph.outputs}
        run_with(LAUNCH_RECORDER, self._executor, self._lower_operations)
        self._state_views = _find_state_views(graph)
        self._has_callbacks = any(isinstance(step, _CallbackStep) for step in self._steps)
        self.run_directly: Any = None
        """If the graph is one step without a callback, that step, to save the call of `run`."""
        if len(self._steps) == 1 and not self._has_callbacks:
            self.run_directly = self._steps[0]

    # Memory

    def get_array(self, view: View) -> Array:
        """The real array of a view. Equal views give the same object."""
        if view.array is not None:
            return view.array
        if (array := self._arrays.get(view)) is None:
            is_result, offset = self._plan.locations.get(view.buffer, (False, 0))
            offset = offset + view.offset if view.size else 0
            block = self._blocks[is_result]
            array = self._arrays[view] = block.get_array(
                offset, view.shape, view.strides, view.dtype
            )
        return array

    def count_table_bytes(self) -> int:
        """The size of the index tables and constants that only this graph may keep alive."""
        arrays = self._executor.retained_arrays.values()
        return sum(array.nbytes for array in arrays if array.dtype.kind != "f")

    def create_loader(self, views: View | Table) -> Callable[[Any], None]:
        """A function that supplies the input `views`, without a copy where that pays.

        The caller's array must then stay unchanged until the graph has run.
        """
        buffer = map_arrays(self.get_array, views)
        redirect = None
        is_redirectable = isinstance(views, View) and views.buffer not in self._host_buffers
        if is_redirectable and buffer.nbytes >= IN_PLACE_THRESHOLD:
            redirect = self._executor.create_redirection(buffer)
        if redirect is None:
            return functools.partial(copy_input, buffer)
        arena_memory = [block.memory for block in self._blocks]

        def load_input(array: Any) -> None:
            is_readable = (
                type(array) is np.ndarray
                and array.dtype == buffer.dtype
                and array.flags.c_contiguous
                and array.flags.aligned
                and not any(np.may_share_memory(array, memory) for memory in arena_memory)
            )
            if not is_readable:
                copy_input(buffer, array)
            redirect(array if is_readable else buffer)

        return load_input

    # Lowering

    def _lower_operations(self) -> None:
        for operation in self.graph.operations:
            if isinstance(callback := operation.primitive, Callback):
                trees = map_arrays(self._resolve_value, [callback.input_tree, callback.output_tree])
                self._add_host_step(operation, _CallbackStep(callback, operation.label, *trees))
                continue
            outputs = list(map(self.get_array, operation.outputs))
            inputs = list(map(self._resolve_value, operation.inputs))
            if not self._try_lowering(operation, outputs, inputs):
                step = functools.partial(
                    _run_eagerly, operation, outputs, inputs, self._scalar_cell
                )
                self._add_host_step(operation, step)
        self._finish_segment()

    def _resolve_value(self, value: object) -> object:
        return self.get_array(value) if type(value) is View else value

    def _try_lowering(
        self, operation: Operation, outputs: list[Array], inputs: list[object]
    ) -> bool:
        """Append the operation's launches, unless it needs Python at each replay."""
        if any(type(value) is TracedScalar for value in inputs):
            return False
        executor = self._executor
        launch_count = len(executor.launches)
        executor.begin_operation(operation.label)
        try:
            operation.primitive.run(outputs, inputs)
        except UntraceableError:
            del executor.launches[launch_count:]
            return False
        except (TypeError, ValueError) as error:
            prefix_error(error, operation.label)
            raise
        if operation.primitive.is_barrier:  # its error message is computed from its inputs
            self._host_buffers.update(view.buffer for view in operation.iter_reads())
        return True

    def _add_host_step(
        self, operation: Operation, step: Callable[[], None] | _CallbackStep
    ) -> None:
        self._finish_segment()
        self._steps.append(step)
        self._host_buffers.update(view.buffer for view in operation.iter_reads())

    def _finish_segment(self) -> None:
        if self._executor.launches:
            self._steps.append(self._executor.finish_segment())

    # Running

    def set_scalars(self, scalars: Scalars) -> None:
        self._scalar_cell[0] = scalars

    def run(self, argument: object) -> None:
        """Run all steps. Callbacks receive `argument`."""
        if self._has_callbacks:
            self.run_journaled(argument, Journal())
            return
        for step in self._steps:
            step()  # type: ignore[operator]

    def run_journaled(self, argument: object, journal: Journal, is_probe: bool = False) -> None:
        """Run all steps from the state at which `journal` began, reusing its callback results."""
        journal.roll_back()
        for view in _find_external_writes(self.graph.operations) if is_probe else self._state_views:
            journal.track_array((view.offset, view.shape, view.strides), self.get_array(view))
        for step in self._steps:
            if type(step) is _CallbackStep:
                _run_callback(step, argument, journal)
            else:
                step()  # type: ignore[operator]


def copy_input(buffer: Any, value: Any) -> None:
    """Copy the tree `value` into `buffer`, a tree of a graph's input arrays."""
    if type(buffer) is np.ndarray:
        try:
            buffer[...] = value
        except TypeError:  # a DataFrame with missing values
            buffer[...] = convert_array_like(value)
    elif is_table(buffer):
        for pair in zip(buffer, value, strict=True):
            copy_input(*pair)
    elif buffer is not None:
        load_backend("cuda").copy_input(buffer, value)


def _create_executor(arena: Arena) -> Executor[Any]:
    # The imports are deferred because the CPU's executor loads Numba.
    if arena.device is None:
        from .executors.cpu import CpuExecutor

        return CpuExecutor(arena.scratch)
    from .executors.cuda import CudaExecutor

    return CudaExecutor(arena.scratch, arena.device)


def _find_external_writes(operations: list[Operation]) -> list[View]:
    return [view for op in operations for view in op.outputs if view.buffer.is_external]


def _find_state_views(graph: Graph) -> list[View]:
    """What the graph updates before the last callback that may return other shapes."""
    for index, operation in reversed(list(enumerate(graph.operations))):
        if isinstance(operation.primitive, Callback) and operation.primitive.key is not None:
            return _find_external_writes(graph.operations[:index])
    return []


def _run_eagerly(
    operation: Operation, outputs: list[Array], inputs: list[object], scalar_cell: list[Scalars]
) -> None:
    scalars = scalar_cell[0]
    values = [value.evaluate(scalars) if type(value) is TracedScalar else value for value in inputs]
    try:
        operation.primitive.run(outputs, values)
    except (TypeError, ValueError) as error:
        prefix_error(error, operation.label)
        raise


def _run_callback(step: _CallbackStep, argument: object, journal: Journal) -> None:
    callback = step.callback
    if (earlier := journal.results.get(callback.key)) is not None:
        restore_snapshot(earlier.snapshot)
        outputs, callback.state = earlier.outputs, earlier.state
    else:
        try:
            outputs, callback.state = callback.function(argument, step.inputs)
        except Exception as error:
            if step.label:
                prefix_error(error, step.label)
            raise
        if callback.key is not None:
            has_changed = not _have_same_types(outputs, step.outputs)
            journal.add_result(callback.key, outputs, callback.state, complete=has_changed)
            if has_changed:
                raise OutputShapeChanged(journal)
    _copy_outputs(step.outputs, outputs)


def _have_same_types(actual: Any, expected: Any) -> bool:
    if not is_table(expected) and expected is not None:
        return is_array(actual) and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if get_shapes(actual) != get_shapes(expected):
        return False
    return all(map(_have_same_types, iter_leaves(actual), iter_leaves(expected)))


def _copy_outputs(destination: Any, source: Any) -> None:
    if type(destination) is list:
        for index, entry in enumerate(destination):
            _copy_outputs(entry, None if source is None else source[index])
    elif destination is not None:
        destination[...] = 0 if source is None else source
