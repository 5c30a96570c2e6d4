"""Fill elimination: a product that would be added to zeros overwrites them instead."""

import dataclasses
from collections.abc import Iterator

from ...kernels.arrays import identity
from ...kernels.matrices import MATMUL
from ..graph import BufferUses, Graph, Operation, RangeSet, View
from ..primitives import Elementwise

MIN_ELIMINATED_SIZE = 4096  # elements; splitting the fill around fewer costs more than it saves


def eliminate_fills(graph: Graph, min_size: int = MIN_ELIMINATED_SIZE) -> Graph:
    """Shrink each fill of a vector with zeros by the parts that a matrix product first touches."""
    uses = BufferUses(graph)
    replacements: dict[int, list[Operation]] = {}
    for index, operation in enumerate(graph.operations):
        if not _is_zero_fill(operation):
            continue
        overwritten = []
        for product_index in _find_first_products(graph.operations, index, uses):
            product = graph.operations[product_index]
            if product.outputs[0].size < min_size:
                continue
            overwritten.append(product.outputs[0].get_byte_range())
            inputs = (*product.inputs[:-1], False)
            replacements[product_index] = [
                dataclasses.replace(product, inputs=inputs, accumulates=False)
            ]
        if overwritten:
            gaps = _iter_gaps(operation.outputs[0], sorted(overwritten))
            replacements[index] = [dataclasses.replace(operation, outputs=(gap,)) for gap in gaps]
    operations = [
        replacement
        for index, operation in enumerate(graph.operations)
        for replacement in replacements.get(index, [operation])
    ]
    return dataclasses.replace(graph, operations=operations)


def _is_zero_fill(operation: Operation) -> bool:
    primitive = operation.primitive
    if not (isinstance(primitive, Elementwise) and primitive.formula is identity):
        return False
    value, vector = operation.inputs[0], operation.outputs[0]
    is_vector = len(vector.shape) == 1 and vector.is_dense()
    return type(value) is float and value == 0 and is_vector and vector.size >= MIN_ELIMINATED_SIZE


def _find_first_products(
    operations: list[Operation], fill_index: int, uses: BufferUses
) -> Iterator[int]:
    """The accumulating products that are the first to touch their part of the filled vector."""
    vector = operations[fill_index].outputs[0]
    fill_start, fill_stop = vector.get_byte_range()
    last_index = max(uses.readers[vector.buffer], default=fill_index)
    touched = RangeSet()
    for index in range(fill_index + 1, last_index + 1):
        operation = operations[index]
        if operation.primitive.is_barrier:
            return
        for view in operation.inputs:
            if isinstance(view, View) and view.buffer is vector.buffer:
                touched.add_range(*view.get_byte_range())
        for view in operation.outputs:
            if view.buffer is not vector.buffer:
                continue
            start, stop = view.get_byte_range()
            is_untouched = not touched.intersects(start, stop)
            touched.add_range(start, stop)
            is_product = operation.primitive is MATMUL and operation.accumulates
            is_inside = fill_start <= start and stop <= fill_stop and view.is_dense()
            if is_product and is_untouched and is_inside and view.size >= MIN_ELIMINATED_SIZE:
                yield index


def _iter_gaps(vector: View, ranges: list[tuple[int, int]]) -> Iterator[View]:
    """The slices of `vector` between sorted byte ranges."""
    start, end = vector.get_byte_range()
    for stop, next_start in [*ranges, (end, end)]:
        if stop > start:
            first, last = (
                (edge - vector.offset) // vector.dtype.itemsize for edge in (start, stop)
            )
            array = None if vector.array is None else vector.array[first:last]
            yield dataclasses.replace(vector, offset=start, shape=(last - first,), array=array)
        start = next_start
