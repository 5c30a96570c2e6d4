"""Giving each separate array in a read-only external buffer a buffer of its own.

A backward graph finds all the forward pass's results in one external block. Tiling needs to tell
them apart, as it divides each one in its own way.
"""

import bisect
import dataclasses
from collections import defaultdict

from ...kernels.arrays import as_strided
from ..graph import Buffer, Graph, View


def separate_external_buffers(graph: Graph) -> Graph:
    """Views whose byte ranges overlap stay in one buffer, which gets a `memory`."""
    views: defaultdict[Buffer, list[View]] = defaultdict(list)
    for operation in graph.operations:
        for view in operation.iter_views():
            if view.buffer.is_external:
                views[view.buffer].append(view)
    written = {view.buffer for operation in graph.operations for view in operation.outputs}
    parts = {
        buffer: _find_parts(buffer_views)
        for buffer, buffer_views in views.items()
        if buffer not in written and all(map(_is_separable, buffer_views))
    }

    def move_value(value: object) -> object:
        if type(value) is not View or value.buffer not in parts:
            return value
        starts, buffers = parts[value.buffer]
        buffer = buffers[bisect.bisect_right(starts, value.offset) - 1]
        return View(buffer, value.offset, value.shape, value.strides, value.dtype, value.array)

    operations = [
        dataclasses.replace(operation, inputs=tuple(map(move_value, operation.inputs)))
        for operation in graph.operations
    ]
    return dataclasses.replace(graph, operations=operations)


def _is_separable(view: View) -> bool:
    return view.array is not None and view.size > 0 and min(view.strides, default=0) >= 0


def _find_parts(views: list[View]) -> tuple[list[int], list[Buffer]]:
    """The start address and the new buffer of each group of overlapping views."""
    firsts: list[View] = []
    stops: list[int] = []
    for view in sorted(views, key=lambda view: view.offset):
        if not stops or view.offset >= stops[-1]:
            firsts.append(view)
            stops.append(0)
        stops[-1] = max(stops[-1], view.get_byte_range()[1])
    buffers = []
    for first, stop in zip(firsts, stops, strict=True):
        assert first.array is not None
        itemsize = first.dtype.itemsize
        memory = as_strided(first.array, ((stop - first.offset) // itemsize,), (itemsize,))
        buffers.append(Buffer(memory.nbytes, is_external=True, memory=memory))
    return [first.offset for first in firsts], buffers
