"""Merging a residual sum, and ReLU or another clamp, into the CPU's convolution or product."""

import dataclasses

from ...kernels import arrays
from ...kernels.convolution import CONVOLVE
from ...kernels.matrices import MATMUL
from ...kernels.monotonic import ClampFormula
from ..graph import BufferUses, Graph, Operation, View
from ..primitives import Elementwise, WithEpilogue


def fuse_epilogues(graph: Graph) -> Graph:
    uses = BufferUses(graph)
    operations: list[Operation | None] = list(graph.operations)
    for index, producer in enumerate(graph.operations):
        if producer.primitive not in (CONVOLVE, MATMUL):
            continue
        if not all(view.size for view in producer.iter_views()):
            continue  # the reference backend handles empty arrays
        fused, addend, bounds = producer, None, None
        while bounds is None and (reader_index := uses.find_sole_reader(fused)) is not None:
            reader, result = operations[reader_index], fused.outputs[0]
            if reader is None or not _shares_layout(reader, result, uses):
                break
            if addend is None and (other := _match_addend(reader, result, index, uses)):
                addend = dataclasses.replace(result, buffer=other.buffer, offset=other.offset)
            elif (bounds := _match_bounds(reader)) is None:
                break
            output = dataclasses.replace(result, buffer=reader.outputs[0].buffer)
            fused = operations[index] = dataclasses.replace(
                producer,
                primitive=WithEpilogue(producer.primitive, addend is not None, bounds),
                outputs=(output,),
                inputs=(*producer.inputs, addend),
            )
            operations[reader_index] = None
    return dataclasses.replace(graph, operations=list(filter(None, operations)))


def _shares_layout(reader: Operation, result: View, uses: BufferUses) -> bool:
    """Whether `reader` is a formula whose arrays all have the memory layout of `result`."""
    if not isinstance(reader.primitive, Elementwise) or reader.is_observed:
        return False
    views = list(reader.iter_reads())
    x = next(view for view in views if view.buffer is result.buffer)
    layouts = {(view.shape, view.get_layout(), view.dtype) for view in views}
    return len(layouts) == 1 and x.covers_buffer() and uses.can_write_early(x, reader)


def _match_addend(reader: Operation, result: View, index: int, uses: BufferUses) -> View | None:
    """The other term of a sum, if it is complete before the operation at `index`."""
    if getattr(reader.primitive, "formula", None) is not arrays.add or len(reader.inputs) != 2:
        return None
    others = [view for view in reader.iter_reads() if view.buffer is not result.buffer]
    if len(others) != 1 or others[0].buffer.is_external:
        return None
    return others[0] if all(writer < index for writer in uses.writers[others[0].buffer]) else None


def _match_bounds(reader: Operation) -> tuple[float, float] | None:
    formula, options = getattr(reader.primitive, "formula", None), reader.inputs[1:]
    if not isinstance(formula, ClampFormula) or any(type(o) not in (float, int) for o in options):
        return None
    low, high = formula.get_bounds(*options)
    return float(low), float(high)
