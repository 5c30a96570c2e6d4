"""Buffer planning: buffers whose lifetimes do not overlap share memory."""

import bisect
import dataclasses
from collections import defaultdict
from typing import NamedTuple

from ..graph import Buffer, Graph, Operation, View
from ..primitives import Elementwise

ALIGNMENT = 256  # bytes: a multiple of a cache line, and what cuBLAS and cuDNN prefer


class Location(NamedTuple):
    is_result: bool
    """Whether the buffer lies in the arena's result block rather than its work block."""
    offset: int


class BufferPlan(NamedTuple):
    locations: dict[Buffer, Location]
    work_nbytes: int
    result_nbytes: int


def plan_buffers(graph: Graph) -> BufferPlan:
    """Assign an offset to each buffer that the graph allocates.

    The graph's inputs and outputs keep their memory. Any other buffer is live from its first
    operation to its last.
    """
    work, results = _Allocator(), _Allocator()
    locations: dict[Buffer, Location] = {}
    for is_result, allocator, views in (
        (False, work, graph.inputs),
        (True, results, graph.outputs),
    ):
        for buffer in (view.buffer for view in views):
            if not buffer.is_external and buffer not in locations:
                locations[buffer] = Location(is_result, allocator.allocate(buffer.nbytes))

    last_uses: dict[Buffer, int] = {}
    for index, operation in enumerate(graph.operations):
        for view in (*operation.iter_reads(), *operation.outputs):
            if not view.buffer.is_external and view.buffer not in locations:
                last_uses[view.buffer] = index
    expiring: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer, index in last_uses.items():
        expiring[index].append(buffer)

    for index, operation in enumerate(graph.operations):
        dead_buffers = expiring.pop(index, [])
        for view in operation.iter_reads():  # an uninitialized buffer may be read first
            if view.buffer in last_uses and view.buffer not in locations:
                locations[view.buffer] = Location(False, work.allocate(view.buffer.nbytes))
        for position, view in enumerate(operation.outputs):
            if view.buffer in last_uses and view.buffer not in locations:
                if donor := _find_in_place_input(operation, position, dead_buffers):
                    dead_buffers.remove(donor)
                    locations[view.buffer] = locations[donor]
                else:
                    locations[view.buffer] = Location(False, work.allocate(view.buffer.nbytes))
        for buffer in dead_buffers:
            work.release(locations[buffer].offset, buffer.nbytes)
    return BufferPlan(locations, work.nbytes, results.nbytes)


def _find_in_place_input(
    operation: Operation, position: int, dead_buffers: list[Buffer]
) -> Buffer | None:
    """A buffer that the operation reads for the last time, and that an output can overwrite."""
    output = operation.outputs[position]
    if reusable := getattr(operation.primitive, "reusable_inputs", None):
        return next((buffer for buffer in reusable[position] if buffer in dead_buffers), None)
    if not output.covers_buffer():
        return None
    candidates = (buffer for buffer in dead_buffers if buffer.nbytes == output.nbytes)
    return next((buffer for buffer in candidates if maps_in_place(operation, buffer, output)), None)


def maps_in_place(operation: Operation, buffer: Buffer, output: View) -> bool:
    """Whether `operation` is a formula that reads `buffer` only at the offsets that it writes."""
    if not isinstance(operation.primitive, Elementwise) or operation.primitive.reduction:
        return False
    views = [view for view in operation.iter_reads() if view.buffer is buffer]
    is_written = any(view.buffer is buffer for view in operation.outputs)
    expected = dataclasses.replace(output, buffer=buffer)
    return bool(views) and not is_written and all(map(expected.is_same, views))


class _Allocator:
    """Best-fit allocation of offsets in a block that grows as needed."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._free_ranges: list[tuple[int, int]] = []  # (size, start), sorted
        self._stop_by_start: dict[int, int] = {}
        self._start_by_stop: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        if not (nbytes := _round_up(nbytes)):
            return 0
        index = bisect.bisect_left(self._free_ranges, (nbytes, 0))
        if index < len(self._free_ranges):
            start = self._free_ranges[index][1]
            stop = self._remove_range(start)
            self._add_range(start + nbytes, stop)
            return start
        start = self._start_by_stop.get(self.nbytes, self.nbytes)
        if start < self.nbytes:
            self._remove_range(start)
        self.nbytes = start + nbytes
        return start

    def release(self, start: int, nbytes: int) -> None:
        if not nbytes:
            return
        stop = start + _round_up(nbytes)
        if stop in self._stop_by_start:
            stop = self._remove_range(stop)
        if start in self._start_by_stop:
            start = self._start_by_stop[start]
            self._remove_range(start)
        self._add_range(start, stop)

    def _add_range(self, start: int, stop: int) -> None:
        if stop > start:
            bisect.insort(self._free_ranges, (stop - start, start))
            self._stop_by_start[start] = stop
            self._start_by_stop[stop] = start

    def _remove_range(self, start: int) -> int:
        stop = self._stop_by_start.pop(start)
        del self._start_by_stop[stop]
        del self._free_ranges[bisect.bisect_left(self._free_ranges, (stop - start, start))]
        return stop


def _round_up(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
