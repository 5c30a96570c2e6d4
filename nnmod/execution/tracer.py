"""Building a graph by running Python code on symbolic arrays."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from optim.runtime import Array, Formula, Shape, UntraceableError, is_array
from optim.runtime.arrays import get_device
from optim.runtime.context import TRACER, run_with
from optim.runtime.formula import Reduction

from ..kernels.memory import get_address, get_allocation_id
from ..kernels.primitive import Primitive
from ..trees import ArrayTree, iter_leaves, map_arrays
from .arena import Arena
from .compiled import CompiledGraph, copy_input
from .graph import Buffer, Graph, Operation, View
from .journal import Journal
from .passes.dead_code import eliminate_dead_code
from .primitives import Callback, CallbackFunction, Elementwise, KernelLaunch
from .traced_array import TracedArray
from .traced_scalar import Guard, Scalars, TracedScalar


@dataclasses.dataclass
class TraceSettings:
    """What the attempts to trace one call have in common."""

    device: int | None
    argument: object
    """The traced function's argument, which callbacks receive."""
    scalars: Scalars = ()
    dynamic_indices: frozenset[int] = frozenset()
    """The positions in `scalars` that are run-time inputs. The others are constants."""
    opaque_ids: set[int] = dataclasses.field(default_factory=set)
    """The ids of the objects that an earlier attempt could not trace."""
    journal: Journal = dataclasses.field(default_factory=Journal)


class Tracer:
    """Collects operations. While it is the active tracer, primitives record and do not run."""

    def __init__(self, settings: TraceSettings) -> None:
        self.settings = settings
        self.path = ""
        """The containers around the code being traced, as a prefix for error messages."""
        self.label = ""
        self.evaluate_view: Callable[[View], Array] | None = None
        """Set if the graph serves only the current values, so that code may read any array's."""
        self.skips_frozen_callbacks = False
        """Whether an unused backward callback without trainable parameters is dead code."""
        self.defers_index_errors = False
        """Whether a GPU may report an invalid index at a later call, rather than synchronize."""
        self.operations: list[Operation] = []
        self.inputs: list[View] = []
        self.scalar_guards: list[Guard] = []
        self.preconditions: dict[int, Callable[[], bool]] = {}
        """Checked before each replay; a false one causes a new trace. Keyed by the owner's id."""
        self._input_values: list[Array] = []
        self._external_buffers: dict[int, Buffer] = {}
        self._own_buffers: set[Buffer] = set()
        self._shadow_memory = np.zeros(0, np.uint8)
        self._callback_counts: dict[int, int] = {}
        self._last_probe_index = 0

    # Values

    @property
    def is_specialized(self) -> bool:
        return self.evaluate_view is not None

    def read_values(self, array: Array) -> Array:
        """A real array with the current values of `array`."""
        if self.evaluate_view is None:
            raise UntraceableError(f"a layer reads the values of an array of {array.shape}")
        if type(array) is not TracedArray:
            return array
        return run_with(TRACER, None, self.evaluate_view, self.to_view(array))

    def allocate(
        self, shape: Shape, dtype: np.dtype, strides: Shape | None, device: int | None
    ) -> Any:
        """A traced array in a new buffer."""
        if device != self.settings.device:
            raise UntraceableError(f"the graph is on device {self.settings.device}, not {device}")
        view = View.allocate(tuple(map(operator.index, shape)), dtype, strides)
        self._own_buffers.add(view.buffer)
        if view.nbytes >= self._shadow_memory.size:
            # All shadows overlap in pages that are never touched, and so never become resident.
            self._shadow_memory = np.zeros(view.nbytes + dtype.itemsize, np.uint8)
        shadow = np.ndarray(view.shape, dtype, self._shadow_memory, 0, view.strides)
        return TracedArray(view.buffer, shadow, get_address(self._shadow_memory), device)

    def add_inputs(self, tree: object) -> Any:
        """Declare a graph input for each array of `tree`, and return the traced arrays."""

        def add_input(array: Array) -> TracedArray:
            traced = self.allocate(array.shape, array.dtype, None, self.settings.device)
            self.inputs.append(traced.to_view())
            self._input_values.append(array)
            return traced

        return map_arrays(add_input, tree)

    def get_scalar(self, index: int) -> TracedScalar:
        """The run-time input for the entry `index` of the scalars."""
        return TracedScalar(operator.itemgetter(index), self.settings.scalars, self.scalar_guards)

    def to_view(self, value: Any) -> Any:
        """The view of a traced or a real array. Any other value is returned unchanged."""
        if type(value) is TracedArray:
            if (view := value.to_view()).buffer not in self._own_buffers:
                raise UntraceableError(f"an array of {value.shape} belongs to an earlier trace")
            return view
        if not is_array(value):
            return value
        if get_device(value) != self.settings.device:
            raise UntraceableError(f"an array of {value.shape} is not on the graph's device")
        buffer = self._external_buffers.setdefault(get_allocation_id(value), Buffer(0, True))
        return View(buffer, get_address(value), value.shape, value.strides, value.dtype, value)

    def refers_to(self, array: Array) -> bool:
        """Whether an operation accesses the memory of `array` in place."""
        return get_allocation_id(array) in self._external_buffers

    # Operations

    def record(
        self,
        primitive: Primitive,
        outputs: Iterable[Array],
        inputs: Iterable[object],
        accumulates: bool = False,
    ) -> None:
        output_views = tuple(map(self.to_view, outputs))
        input_views = tuple(map(self.to_view, inputs))
        operation = Operation(primitive, output_views, input_views, accumulates, self.label)
        self.operations.append(operation)

    def record_formula(
        self, formula: Formula, operands: tuple[object, ...], out: object, reduction: Reduction
    ) -> object:
        layout = formula.get_layout(operands, out, reduction)
        outputs = layout.allocate_outputs(operands) if out is None else layout.select_outputs(out)
        self.record(Elementwise(formula, layout.result_mask, reduction), outputs, operands)
        return layout.pack_results(outputs) if out is None else out

    def record_kernel(
        self, name: str, launch: Callable[..., None], arguments: Sequence[object]
    ) -> None:
        self.record(KernelLaunch(name, launch), filter(is_array, arguments), arguments)

    def record_callback(
        self,
        name: str,
        function: CallbackFunction,
        inputs: object,
        outputs: object,
        has_side_effects: bool = True,
    ) -> Callback:
        """Record a callback that fills `outputs`, a tree of traced arrays."""
        callback = Callback(name, function, has_side_effects)
        callback.input_tree = map_arrays(self.to_view, inputs)
        callback.output_tree = map_arrays(self.to_view, outputs)
        views = tuple(iter_leaves(callback.output_tree)), tuple(iter_leaves(callback.input_tree))
        self.operations.append(Operation(callback, *views, label=self.path))
        return callback

    def probe_callback(
        self, owner: object, function: CallbackFunction, inputs: object
    ) -> tuple[Callback, Any]:
        """Record a callback whose output shapes are unknown, and run it now to find them."""
        self._callback_counts[id(owner)] = count = self._callback_counts.get(id(owner), 0) + 1
        key = id(owner), count
        journal = self.settings.journal
        if key not in journal.results:
            values = run_with(TRACER, None, self._compute_values, map_arrays(self.to_view, inputs))
            arrays, state = run_with(TRACER, None, function, self.settings.argument, values)
            journal.add_result(key, arrays, state, complete=True)

        def allocate_like(array: Array) -> TracedArray:
            return self.allocate(array.shape, array.dtype, None, get_device(array))

        outputs = map_arrays(allocate_like, journal.results[key].outputs)
        callback = self.record_callback(type(owner).__name__, function, inputs, outputs)
        callback.key = key
        callback.state = journal.results[key].state
        self._last_probe_index = len(self.operations) - 1
        return callback, outputs

    def _compute_values(self, views: ArrayTree) -> ArrayTree:
        """Run the operations so far that `views` or the next callback depend on."""
        graph = Graph(self.operations, self.inputs, list(iter_leaves(views)))
        # The previous callback's snapshot already holds the effects of the operations before it.
        graph = eliminate_dead_code(graph, first_effect_index=self._last_probe_index)
        compiled = CompiledGraph(graph, Arena(self.settings.device))
        for view, array in zip(self.inputs, self._input_values, strict=True):
            copy_input(compiled.get_array(view), array)
        compiled.set_scalars(self.settings.scalars)
        compiled.run_journaled(self.settings.argument, self.settings.journal, is_probe=True)
        return map_arrays(compiled.get_array, views)

    def pop_sole_callback(
        self, output_tree: object, is_removable: Callable[[Callback], bool]
    ) -> Operation | None:
        """Remove the last operation if it is the only callback, and produces `output_tree`."""
        callbacks = [op.primitive for op in self.operations if isinstance(op.primitive, Callback)]
        if len(callbacks) != 1 or self.operations[-1].primitive is not callbacks[0]:
            return None
        if callbacks[0].output_tree != output_tree or not is_removable(callbacks[0]):
            return None
        self._last_probe_index = 0
        return self.operations.pop()

    def build_graph(self, outputs: list[View]) -> Graph:
        operations = [
            dataclasses.replace(operation, is_observed=True)
            for operation in self.operations[: self._last_probe_index]
        ]
        return Graph(operations + self.operations[len(operations) :], self.inputs, outputs)
