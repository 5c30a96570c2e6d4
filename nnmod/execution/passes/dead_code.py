"""Dead-code elimination. It also removes the backward pass of frozen layers."""

import dataclasses
from collections import deque

from ..graph import Graph, Operation, View

MAX_TRACKED_OVERWRITES = 8  # bounds the work for each operation


def eliminate_dead_code(graph: Graph, first_effect_index: int = 0) -> Graph:
    """Remove the operations whose results are never read.

    A write to an external buffer is a result, unless a later operation overwrites it unread.
    Before `first_effect_index`, an operation is kept only if something reads what it writes.
    """
    live_buffers = {view.buffer for view in graph.outputs}
    overwritten: deque[View] = deque(maxlen=MAX_TRACKED_OVERWRITES)
    live_operations = []
    for index in reversed(range(len(graph.operations))):
        operation = graph.operations[index]
        if index >= first_effect_index:
            is_live = operation.primitive.has_side_effects or any(
                not _is_contained(view, overwritten)
                if view.buffer.is_external
                else view.buffer in live_buffers
                for view in operation.outputs
            )
        else:
            is_live = any(view.buffer in live_buffers for view in operation.outputs)
        if is_live:
            live_operations.append(operation)
            live_buffers.update(view.buffer for view in operation.iter_reads())
            _update_overwritten(overwritten, operation)
    return dataclasses.replace(graph, operations=live_operations[::-1])


def _is_contained(view: View, containers: deque[View]) -> bool:
    for container in containers:
        if container.buffer is view.buffer:
            start, stop = view.get_byte_range()
            if container.offset <= start and stop <= container.offset + container.nbytes:
                return True
    return False


def _update_overwritten(overwritten: deque[View], operation: Operation) -> None:
    """Turn the regions that are dead after `operation` into those that are dead before it."""
    if operation.primitive.is_barrier:
        overwritten.clear()
        return
    overwritten.extend(v for v in operation.outputs if v.buffer.is_external and v.is_dense())
    for view in operation.iter_reads():
        if view.buffer.is_external:
            for region in [region for region in overwritten if region.overlaps(view)]:
                overwritten.remove(region)
