"""Splitting a graph into a primal graph, run once at a point, and a linear tangent graph.

Every buffer that depends on a seed has a shadow buffer of the same layout for its tangent. The
tangent graph reads the primal values that it needs from the primal graph's outputs.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optim.runtime import Array
from optim.runtime.arrays import FLOATS

from ...kernels import arrays
from ...kernels.memory import get_address
from ..graph import Buffer, Graph, Operation, RangeSet, View
from .tangent_rules import Primal, create_formula_operation, find_rule


class NotDifferentiableError(TypeError):
    """An operation that depends on a seed has no forward-mode rule."""


class Linearization(NamedTuple):
    primal: Graph
    tangent: Graph
    """Its inputs are the seeds' tangents. `bind_tangent_graph` resolves its `Primal` arguments."""


def linearize_graph(
    graph: Graph,
    seeds: Sequence[View],
    results: Sequence[View],
    start: int = 0,
    linear_start: int | None = None,
) -> Linearization:
    """The derivative of the dense views `results` with respect to the dense views `seeds`.

    Operations before the index `start` are not differentiated. From `linear_start` on, only the
    buffers that the operations there write, and `graph.outputs`, vary: the rest are constants.
    """
    return _Linearizer(graph, seeds, results, start, linear_start).build_graphs()


def bind_tangent_graph(tangent: Graph, get_array: Callable[[View], Array]) -> Graph:
    """Replace each `Primal` by an external view of the compiled primal graph's array."""
    buffers: defaultdict[Buffer, Buffer] = defaultdict(lambda: Buffer(0, is_external=True))

    def bind_value(value: object) -> object:
        if not isinstance(value, Primal):
            return value
        view, array = value.view, get_array(value.view)
        return dataclasses.replace(
            view, buffer=buffers[view.buffer], offset=get_address(array), array=array
        )

    operations = [
        dataclasses.replace(operation, inputs=tuple(map(bind_value, operation.inputs)))
        for operation in tangent.operations
    ]
    return dataclasses.replace(tangent, operations=operations)


class _Linearizer:
    def __init__(
        self,
        graph: Graph,
        seeds: Sequence[View],
        results: Sequence[View],
        start: int,
        linear_start: int | None,
    ) -> None:
        self.graph = graph
        self.seeds = seeds
        self.results = results
        self.start = start
        self.linear_start = len(graph.operations) if linear_start is None else linear_start
        linear_operations = graph.operations[self.linear_start :]
        self.linear_buffers = {view.buffer for op in linear_operations for view in op.outputs}
        self.linear_buffers.update(view.buffer for view in graph.outputs)
        # An external buffer has a shadow only within the range of a seed or a result.
        self.external_ranges = {
            view.buffer: view.get_byte_range()
            for view in (*seeds, *results)
            if view.buffer.is_external
        }
        self.shadows: dict[Buffer, Buffer] = {}
        for view in (*seeds, *results):
            self._add_shadow(view.buffer)

    def build_graphs(self) -> Linearization:
        indices = range(self.start, len(self.graph.operations))
        shadow_count = -1
        while shadow_count != len(self.shadows):  # a later write can make an earlier read vary
            shadow_count = len(self.shadows)
            for index in indices:
                if any(self._get_input_tangents(index)):
                    for view in self.graph.operations[index].outputs:
                        if view.dtype in FLOATS:
                            self._add_shadow(view.buffer)
        inputs, outputs = (
            list(filter(None, map(self._get_tangent, v))) for v in (self.seeds, self.results)
        )
        # A result that no operation writes, such as a constant output, has a zero tangent.
        written = {view.buffer for op in self.graph.operations[self.start :] for view in op.outputs}
        written.update(view.buffer for view in self.seeds)
        zeros = [
            _fill_zeros(t)
            for v in self.results
            if v.buffer not in written and (t := self._get_tangent(v))
        ]
        primal_operations, tangent_operations = self._preserve_primals(
            {index: self._differentiate_operation(index) for index in indices}
        )
        tangent = Graph(zeros + tangent_operations, inputs, outputs)
        return Linearization(Graph(primal_operations, self.graph.inputs, []), tangent)

    def _add_shadow(self, buffer: Buffer) -> None:
        if buffer not in self.shadows and not buffer.is_external:
            self.shadows[buffer] = Buffer(buffer.nbytes)
        elif buffer not in self.shadows and buffer in self.external_ranges:
            start, stop = self.external_ranges[buffer]
            self.shadows[buffer] = Buffer(stop - start)

    def _get_tangent(self, view: object) -> View | None:
        if (
            not isinstance(view, View)
            or view.buffer not in self.shadows
            or view.dtype not in FLOATS
        ):
            return None
        start, stop = self.external_ranges.get(view.buffer, (0, view.buffer.nbytes + 1))
        if view.buffer.is_external and not start <= view.offset < stop:
            return None
        shadow = self.shadows[view.buffer]
        return dataclasses.replace(view, buffer=shadow, offset=view.offset - start, array=None)

    def _get_input_tangents(self, index: int) -> list[View | None]:
        is_linear = index >= self.linear_start
        return [
            None
            if is_linear and isinstance(value, View) and value.buffer not in self.linear_buffers
            else self._get_tangent(value)
            for value in self.graph.operations[index].inputs
        ]

    def _differentiate_operation(self, index: int) -> list[Operation]:
        operation = self.graph.operations[index]
        outputs = list(map(self._get_tangent, operation.outputs))
        inputs = self._get_input_tangents(index)
        if not any(outputs):
            return []
        if not any(inputs):
            overwritten = outputs[:-1] if operation.accumulates else outputs
            operations = [_fill_zeros(view) for view in overwritten if view]
        elif (rule := find_rule(operation.primitive)) is not None:
            operations = rule(operation, outputs, inputs)
        else:
            raise NotDifferentiableError(
                f"{operation.label}the kernel {operation.primitive.name} has no known derivative"
            )
        return [dataclasses.replace(tangent, label=operation.label) for tangent in operations]

    def _preserve_primals(
        self, tangents: dict[int, list[Operation]]
    ) -> tuple[list[Operation], list[Operation]]:
        """Add a copy of each primal value that a tangent needs but a later operation overwrites."""
        written: defaultdict[Buffer, RangeSet] = defaultdict(RangeSet)
        primal_groups: list[list[Operation]] = []
        tangent_groups: list[list[Operation]] = []
        for index, operation in reversed(list(enumerate(self.graph.operations))):
            copies: dict[bool, list[Operation]] = {False: [], True: []}
            replacements: dict[Primal, Primal] = {}
            primals = {
                v for op in tangents.get(index, ()) for v in op.inputs if isinstance(v, Primal)
            }
            for is_output in (True, False):
                for primal in primals:
                    view = primal.view
                    if primal.is_output == is_output and written[view.buffer].intersects(
                        *view.get_byte_range()
                    ):
                        replacements[primal] = Primal(copy := _allocate_copy(view))
                        copies[is_output].append(_create_copy(copy, view))
                for view in operation.outputs if is_output else ():
                    written[view.buffer].add_range(*view.get_byte_range())
            primal_groups.append([*copies[False], operation, *copies[True]])
            tangent_groups.append(
                [_substitute_primals(op, replacements) for op in tangents.get(index, ())]
            )
        return (
            [operation for group in reversed(primal_groups) for operation in group],
            [operation for group in reversed(tangent_groups) for operation in group],
        )


def _fill_zeros(view: View) -> Operation:
    return create_formula_operation(arrays.identity, [view], [0.0])


def _allocate_copy(view: View) -> View:
    return View.allocate(view.shape, view.dtype, view.strides if view.is_dense() else None)


def _create_copy(destination: View, source: View) -> Operation:
    if source.dtype in FLOATS:
        return create_formula_operation(arrays.identity, [destination], [source])
    return Operation(arrays.COPY_INTEGERS, (destination,), (source,))


def _substitute_primals(operation: Operation, replacements: dict[Primal, Primal]) -> Operation:
    inputs = (replacements.get(v, v) if isinstance(v, Primal) else v for v in operation.inputs)
    return dataclasses.replace(operation, inputs=tuple(inputs))


def find_primal_views(tangent: Graph) -> list[View]:
    """The views of the primal graph that `tangent` reads."""
    return [v.view for op in tangent.operations for v in op.inputs if isinstance(v, Primal)]
