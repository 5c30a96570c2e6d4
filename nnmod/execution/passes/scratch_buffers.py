"""Replacing a layer's own scratch array, such as WeightNorm's weight, by a buffer of the graph.

Forward-mode differentiation gives tangents only to the graph's buffers.
"""

import dataclasses
from typing import Any

from ..graph import Buffer, Graph, View


def localize_scratch_buffers(graph: Graph, excluded: Buffer) -> Graph:
    """Replace each external buffer whose first access overwrites all that the graph accesses."""
    first_writes: dict[Buffer, tuple[int, int] | None] = {excluded: None}
    for operation in graph.operations:
        accesses = [(view, False) for view in operation.iter_reads()]
        accesses += [(view, view.is_dense()) for view in operation.outputs]
        for view, is_dense_write in accesses:
            if view.buffer.is_external:
                start, stop = view.get_byte_range()
                first = first_writes.setdefault(
                    view.buffer, (start, stop) if is_dense_write else None
                )
                if first and not first[0] <= start <= stop <= first[1]:
                    first_writes[view.buffer] = None
    replacements = {
        buffer: (Buffer(byte_range[1] - byte_range[0]), byte_range[0])
        for buffer, byte_range in first_writes.items()
        if byte_range
    }

    def localize_value(value: Any) -> Any:
        if not isinstance(value, View) or value.buffer not in replacements:
            return value
        buffer, start = replacements[value.buffer]
        return dataclasses.replace(value, buffer=buffer, offset=value.offset - start, array=None)

    operations = [
        dataclasses.replace(
            operation,
            outputs=tuple(map(localize_value, operation.outputs)),
            inputs=tuple(map(localize_value, operation.inputs)),
        )
        for operation in graph.operations
    ]
    return Graph(operations, graph.inputs, list(map(localize_value, graph.outputs)))
