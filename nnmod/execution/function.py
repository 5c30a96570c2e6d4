"""The cache in front of every compiled call: look up a graph, or trace one, and run it."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim.runtime import Array, Shape, UntraceableError
from optim.runtime.context import HAS_MODE, TRACER, run_with

from . import passes
from .arena import Arena
from .comparison import have_equal_values
from .compiled import CompiledGraph, OutputShapeChanged
from .graph import Graph, View
from .journal import Journal
from .passes.buffer_planning import plan_buffers
from .traced_scalar import Guard, Scalars
from .tracer import Tracer, TraceSettings

MAX_GRAPH_COUNT = 256
MAX_TABLE_BYTES = 128 << 20  # in all graphs but the two newest
MAX_SHAPE_CHANGES = 8  # of a callback's outputs, after which the call runs eagerly
MAX_COMPARED_SIZE = 1 << 20  # elements; a larger constant is made read-only instead
SETTLED_CALL_COUNT = 64  # calls without a change, after which scalars are constants again


class Binding:
    """The caller's side of one compiled graph.

    In a small model, looking up the graph takes as long as running it. So a caller may keep the
    binding of its latest call, and call `run_directly` if the next one has an input of the same
    `shape` and `dtype`, and the model still has the same `version`.
    """

    compiled: CompiledGraph
    """It owns the memory that `run_directly` uses, even after the cache has dropped it."""
    is_unconditional = False
    """Whether the graph has no callback and no condition to check."""
    run_directly: Any = None
    """Runs the graph, if that is unconditional and on the CPU."""
    version = -1
    shape: Shape = ()
    dtype: np.dtype | None = None

    def load_inputs(self, argument: Any) -> None:
        """Fill the graph's inputs for a call with `argument`."""
        raise NotImplementedError

    def allow_direct_runs(self, version: int, input: object) -> None:
        """Note that the graph has just run for `input`."""
        if self.run_directly is not None and type(input) is np.ndarray and not HAS_MODE.get():
            self.version = version
            self.shape = input.shape
            self.dtype = input.dtype


class Trace[BindingT](NamedTuple):
    """What a trace function returns."""

    outputs: list[View]
    bind: Callable[[CompiledGraph], BindingT]
    constants: Sequence[Array] = ()
    """Arrays whose values the traced code may have read. Editing one causes a new trace."""
    graph: Graph | None = None
    """The graph to compile, if the function has derived one from the traced operations."""


@dataclasses.dataclass(slots=True)
class CallCounts:
    trace_count: int = 0
    replay_count: int = 0
    """Calls that found a valid graph in the cache."""


class _Entry[BindingT: Binding]:
    """A compiled graph, and the conditions under which it is valid."""

    def __init__(
        self, compiled: CompiledGraph, binding: BindingT, tracer: Tracer, constants: Sequence[Array]
    ) -> None:
        self.compiled = compiled
        self.binding = binding
        self.scalars = tracer.settings.scalars
        self.dynamic_indices = tracer.settings.dynamic_indices
        self.shape_change_count = 0
        self.table_nbytes = compiled.count_table_bytes()
        self._guards: list[Guard] = tracer.scalar_guards
        self._preconditions = list(tracer.preconditions.values())
        self._unchanged_count = 0
        self._snapshots: list[tuple[Array, Array]] = []
        for array in itertools.filterfalse(tracer.refers_to, constants):
            if array.size > MAX_COMPARED_SIZE and isinstance(array, np.ndarray):
                array.flags.writeable = False
            else:
                self._snapshots.append((array, array.copy()))
        is_conditional = self.dynamic_indices or self._snapshots or self._preconditions
        self.constant_scalars = None if is_conditional else self.scalars
        """The scalars for which the graph is valid without any further check."""
        self.run_directly = compiled.run_directly
        binding.compiled = compiled
        binding.is_unconditional = not is_conditional and compiled.run_directly is not None
        if binding.is_unconditional and compiled.arena.device is None:
            binding.run_directly = compiled.run_directly
        compiled.set_scalars(self.scalars)

    def find_changed_indices(self, scalars: Scalars) -> frozenset[int]:
        pairs = enumerate(zip(self.scalars, scalars, strict=True))
        return frozenset(index for index, (old, new) in pairs if old is not new and old != new)

    def try_updating(self, scalars: Scalars) -> bool:
        """Give the graph the current scalars. Returns False if it has to be traced again."""
        if not all(have_equal_values(*pair) for pair in self._snapshots):
            return False
        if not all(precondition() for precondition in self._preconditions):
            return False
        if scalars == self.scalars:
            self._unchanged_count += 1
            if self.dynamic_indices and self._unchanged_count > SETTLED_CALL_COUNT:
                self.dynamic_indices = frozenset()
                return False
            return True
        if not self.find_changed_indices(scalars) <= self.dynamic_indices:
            return False
        if not all(guard(scalars) for guard in self._guards):
            return False
        self._unchanged_count = 0
        self.scalars = scalars
        self.compiled.set_scalars(scalars)
        return True


def _run_steps(compiled: CompiledGraph, argument: object) -> Journal | None:
    """Run a graph. Returns the journal if a callback's output shapes changed, which stops it."""
    try:
        compiled.run(argument)
    except OutputShapeChanged as change:
        return change.journal
    return None


class TracedFunction[BindingT: Binding]:
    """One kind of call, such as a model's forward pass, with a compiled graph for each key.

    `trace(tracer, argument)` runs the call on symbolic arrays. It returns None, or raises
    `UntraceableError`, if the call should run eagerly instead.
    """

    def __init__(
        self,
        trace: Callable[[Tracer, Any], Trace[BindingT] | None],
        arena: Arena,
        counts: CallCounts,
    ) -> None:
        self.arena = arena
        self.counts = counts
        self._trace = trace
        self._entries: dict[Hashable, _Entry[BindingT] | None] = {}

    def get_compiled_graphs(self) -> list[CompiledGraph]:
        """The graphs in the cache, from the oldest to the newest."""
        return [entry.compiled for entry in self._entries.values() if entry]

    def run(self, key: Hashable, scalars: Scalars, argument: object) -> BindingT | None:
        """Run the graph for `key` and return its binding, or None if the caller must run eagerly.

        `key` determines everything about the call except array values and `scalars`.
        """
        entry = self._entries.get(key)
        if entry is None:
            return None if key in self._entries else self._run_new(key, scalars, argument)
        if scalars != entry.constant_scalars and not entry.try_updating(scalars):
            dynamic_indices = entry.dynamic_indices | entry.find_changed_indices(scalars)
            return self._run_new(key, scalars, argument, dynamic_indices)
        entry.binding.load_inputs(argument)
        if entry.run_directly:
            entry.run_directly()
        elif (journal := _run_steps(entry.compiled, argument)) is not None:
            return self._run_with_new_shapes(key, scalars, argument, entry, journal)
        self.counts.replay_count += 1
        return entry.binding

    def _run_with_new_shapes(
        self,
        key: Hashable,
        scalars: Scalars,
        argument: object,
        entry: _Entry[BindingT],
        journal: Journal,
    ) -> BindingT | None:
        binding = self._run_new(key, scalars, argument, entry.dynamic_indices, journal)
        if new_entry := self._entries[key]:
            new_entry.shape_change_count = entry.shape_change_count + 1
            if new_entry.shape_change_count >= MAX_SHAPE_CHANGES:
                self._entries[key] = None
        return binding

    def _run_new(
        self,
        key: Hashable,
        scalars: Scalars,
        argument: object,
        dynamic_indices: frozenset[int] = frozenset(),
        journal: Journal | None = None,
    ) -> BindingT | None:
        self._entries.pop(key, None)
        settings = TraceSettings(self.arena.device, argument, scalars, dynamic_indices)
        if journal is not None:
            settings = dataclasses.replace(settings, journal=journal)
        entry = self._compile_entry(settings)
        self._evict_entries()
        self._entries[key] = entry
        if entry is None:
            settings.journal.roll_back()
            return None
        entry.binding.load_inputs(argument)
        entry.compiled.run_journaled(argument, settings.journal)
        return entry.binding

    def _compile_entry(self, settings: TraceSettings) -> _Entry[BindingT] | None:
        while True:
            tracer = Tracer(settings)
            self.counts.trace_count += 1
            try:
                trace = run_with(TRACER, tracer, self._trace, tracer, settings.argument)
                break
            except UntraceableError as error:
                if error.owner_id is None or error.owner_id in settings.opaque_ids:
                    return None
                settings.opaque_ids.add(error.owner_id)
        if trace is None:
            return None
        graph = passes.optimize_graph(
            trace.graph or tracer.build_graph(trace.outputs), settings.device
        )
        plan = plan_buffers(graph)
        if not self.arena.can_hold(plan.work_nbytes, plan.result_nbytes):
            self._entries = {key: None for key, entry in self._entries.items() if entry is None}
        compiled = CompiledGraph(graph, self.arena, plan)
        return _Entry(compiled, trace.bind(compiled), tracer, trace.constants)

    def _evict_entries(self) -> None:
        entries = self._entries
        nbytes = sum(entry.table_nbytes for entry in entries.values() if entry)
        while len(entries) >= MAX_GRAPH_COUNT or (len(entries) > 1 and nbytes > MAX_TABLE_BYTES):
            oldest = entries.pop(next(iter(entries)))
            nbytes -= oldest.table_nbytes if oldest else 0
