"""Fusion of a formula into the next formula or reduction that reads its result.

The fused kernel makes one pass over memory. Batch normalization, a residual sum and ReLU become
one operation, and their intermediate arrays are never stored unless something else reads them.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from optim.runtime import Formula
from optim.runtime.formula import as_tuple

from ..graph import BufferUses, Graph, Operation, View
from ..primitives import Elementwise

MAX_DISTANCE = 16  # operations between the two; moving one further would keep its inputs alive
MAX_OPERAND_COUNT = 16  # more would not fit in registers
MAX_STAGE_COUNT = 8


@dataclasses.dataclass(frozen=True)
class _Composition:
    """`consumer` applied to operands and to results of `producer`. Equal ones share a kernel."""

    producer: Callable[..., object]
    consumer: Callable[..., object]
    producer_sources: tuple[int, ...]
    """For each argument, an index into the operands."""
    consumer_sources: tuple[int, ...]
    """Likewise, but -1 - i stands for the producer's result i."""
    stored_results: tuple[int, ...]
    """The producer's results that are returned as well, after the consumer's."""

    def __call__(self, *operands: object) -> tuple[object, ...]:
        results = as_tuple(self.producer(*(operands[index] for index in self.producer_sources)))
        # The factor turns a truth value into the number that an array would have stored.
        results = tuple(1.0 * result for result in results if result is not None)
        arguments = (operands[i] if i >= 0 else results[-1 - i] for i in self.consumer_sources)
        outputs = (value for value in as_tuple(self.consumer(*arguments)) if value is not None)
        return (*outputs, *(results[index] for index in self.stored_results))


@functools.lru_cache(1024)
def _create_formula(composition: _Composition, name: str) -> Formula:
    return Formula(composition, name)


def fuse_elementwise(graph: Graph, min_size: int = 1) -> Graph:
    """Fuse formulas over at least `min_size` elements."""
    return dataclasses.replace(graph, operations=_Fuser(graph, min_size).fuse_all())


class _Fuser:
    def __init__(self, graph: Graph, min_size: int) -> None:
        self.operations: list[Operation | None] = list(graph.operations)
        self.uses = BufferUses(graph)
        self.min_size = min_size

    def fuse_all(self) -> list[Operation]:
        for index in range(len(self.operations)):
            while self._fuse_into(index):
                pass
        return [operation for operation in self.operations if operation is not None]

    def _fuse_into(self, index: int) -> bool:
        """Merge one producer into the operation at `index`. Returns whether there was one."""
        consumer = self.operations[index]
        if consumer is None or not isinstance(consumer.primitive, Elementwise):
            return False
        for view in consumer.iter_reads():
            if view.size < self.min_size or not self.uses.is_assigned_once(view.buffer):
                continue
            for producer_index in self.uses.writers[view.buffer]:
                if fused := self._create_fused(producer_index, index):
                    self._replace_operations(producer_index, index, fused)
                    return True
        return False

    def _create_fused(self, producer_index: int, consumer_index: int) -> Operation | None:
        producer, consumer = self.operations[producer_index], self.operations[consumer_index]
        if (
            producer is None
            or consumer is None
            or not 0 < consumer_index - producer_index <= MAX_DISTANCE
        ):
            return None
        first, second = producer.primitive, consumer.primitive
        if not (isinstance(first, Elementwise) and isinstance(second, Elementwise)):
            return None
        between = filter(None, self.operations[producer_index + 1 : consumer_index])
        if (
            first.reduction
            or not self._can_merge(producer, consumer)
            or any(_must_precede(producer, operation) for operation in between)
        ):
            return None
        stored_results = tuple(
            index
            for index, view in enumerate(producer.outputs)
            if view.buffer in self.uses.graph_outputs
            or set(self.uses.readers[view.buffer]) - {consumer_index}
        )
        operands: list[object] = []
        composition = _Composition(
            first.formula.function,
            second.formula.function,
            tuple(_add_operand(operands, value, ()) for value in producer.inputs),
            tuple(_add_operand(operands, value, producer.outputs) for value in consumer.inputs),
            stored_results,
        )
        name = f"{first.formula.name}+{second.formula.name}"
        is_too_large = len(operands) > MAX_OPERAND_COUNT or name.count("+") >= MAX_STAGE_COUNT
        if is_too_large or (second.reduction and stored_results):
            return None
        outputs = (*consumer.outputs, *(producer.outputs[index] for index in stored_results))
        formula = _create_formula(composition, name)
        primitive = Elementwise(formula, (True,) * len(outputs), second.reduction)
        return dataclasses.replace(
            consumer, primitive=primitive, outputs=outputs, inputs=tuple(operands)
        )

    def _can_merge(self, producer: Operation, consumer: Operation) -> bool:
        """Whether one loop over the producer's elements can compute both."""
        result = producer.outputs[0]
        producer_reads, consumer_reads = list(producer.iter_reads()), list(consumer.iter_reads())
        if producer.is_observed or not all(
            view.covers_buffer() and self.uses.is_assigned_once(view.buffer)
            for view in producer.outputs
        ):
            return False
        for views in (producer_reads, consumer_reads + list(consumer.outputs)):
            if np.broadcast_shapes(*(view.shape for view in views)) != result.shape:
                return False
        for view in (*producer_reads, *consumer_reads, *consumer.outputs):
            is_transposed = view.shape == result.shape and _get_order(view) != _get_order(result)
            if is_transposed or view.dtype != result.dtype:
                return False
        # An element must meet only itself: as a forwarded result, or when updated in place.
        pairs = [(a, b) for a in producer.outputs for b in consumer_reads]
        pairs += [(a, b) for a in producer_reads for b in consumer.outputs]
        return all(a.is_same(b) for a, b in pairs if a.overlaps(b))

    def _replace_operations(self, producer_index: int, index: int, fused: Operation) -> None:
        for position in (producer_index, index):
            operation = self.operations[position]
            assert operation is not None
            for buffer in {view.buffer for view in operation.iter_reads()}:
                if not buffer.is_external:
                    self.uses.readers[buffer].remove(position)
            for buffer in {view.buffer for view in operation.outputs}:
                if not buffer.is_external:
                    self.uses.writers[buffer].remove(position)
        for buffer in {view.buffer for view in fused.iter_reads()}:
            self.uses.readers[buffer].append(index)
        for buffer in {view.buffer for view in fused.outputs}:
            self.uses.writers[buffer].append(index)
        self.operations[producer_index] = None
        self.operations[index] = fused


def _get_order(view: View) -> list[int]:
    """The axes that are longer than 1, from the slowest in memory to the fastest."""
    layout = view.get_layout()
    return sorted(range(len(layout)), key=lambda axis: -abs(layout[axis]))


def _must_precede(producer: Operation, operation: Operation) -> bool:
    """Whether `producer` cannot be moved past `operation`."""
    pairs = [(a, b) for a in producer.outputs for b in operation.iter_reads()]
    pairs += [(a, b) for a in producer.iter_reads() for b in operation.outputs]
    return operation.primitive.is_barrier or any(a.overlaps(b) for a, b in pairs)


def _add_operand(operands: list[object], value: object, results: tuple[View, ...]) -> int:
    """The source index of `value`, which is appended to `operands` unless it is there already."""
    if isinstance(value, View):
        for index, result in enumerate(results):
            if value.is_same(result):
                return -1 - index
        for index, operand in enumerate(operands):
            if value.is_same(operand):
                return index
    operands.append(value)
    return len(operands) - 1
