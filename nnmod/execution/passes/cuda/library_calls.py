"""Turning the steps around a cuBLAS or cuDNN call into operations of their own.

The backend would copy an operand into the library's layout at each use, and add a bias in a launch
of its own. In the graph, one copy serves the forward and the backward pass, and the bias can fuse
with the next formula.
"""

import dataclasses
import math
from collections import defaultdict
from typing import Any

from optim.runtime.arrays import get_dense_strides

from ....kernels.arrays import add, identity
from ....kernels.convolution import ACCUMULATE_WEIGHT_GRADIENT, CONVOLVE, CONVOLVE_TRANSPOSED
from ....kernels.cuda.convolution import choose_convolution_storage
from ....kernels.cuda.layout import ArrayLayout, Storage
from ....kernels.cuda.matrices import choose_operand_storages
from ....kernels.cuda.small_products import is_small_product
from ....kernels.matrices import MATMUL
from ...graph import Buffer, Graph, Operation, View
from ...primitives import Elementwise

_CONVOLUTIONS = CONVOLVE, CONVOLVE_TRANSPOSED, ACCUMULATE_WEIGHT_GRADIENT
_COPY = Elementwise(identity, None)
_ADD = Elementwise(add, None)


def expose_library_steps(graph: Graph) -> Graph:
    operations: list[Operation] = []
    copies = _OperandCopies(operations)
    for operation in graph.operations:
        is_library_call = operation.primitive is MATMUL or operation.primitive in _CONVOLUTIONS
        if is_library_call and all(view.size for view in operation.iter_reads()):
            operations += _split_bias(copies.replace_operands(operation))
        else:
            operations.append(operation)
        copies.discard_stale(operation)
    return dataclasses.replace(graph, operations=operations)


def _get_layout(view: Any) -> ArrayLayout:
    """A buffer of the graph starts at an aligned address, so the offset stands for the address."""
    return ArrayLayout(view.shape, view.strides, view.dtype.itemsize, view.offset)


class _OperandCopies:
    """The valid copies of operands. New ones are appended to `operations`."""

    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations
        self._copies: defaultdict[Buffer, dict[object, tuple[View, Buffer]]] = defaultdict(dict)

    def replace_operands(self, operation: Operation) -> Operation:
        operands: Any = operation.inputs[:2]
        layouts = list(map(_get_layout, operands))
        if operation.primitive is MATMUL:
            storages = choose_operand_storages(*layouts)
        else:
            storages = list(map(choose_convolution_storage, layouts))
        operands = [
            view if storage is None else self._get_copy(view, storage, operation)
            for view, storage in zip(operands, storages, strict=True)
        ]
        return dataclasses.replace(operation, inputs=(*operands, *operation.inputs[2:]))

    def _get_copy(self, source: View, storage: Storage, reader: Operation) -> View:
        itemsize = source.dtype.itemsize
        strides = get_dense_strides(storage.shape, storage.order, itemsize)
        # In any order of the axes, so that a matrix shares the copy of its transpose.
        key = source.offset, *sorted(zip(strides, source.strides, source.shape, strict=True))
        copies = self._copies[source.buffer]
        is_new = key not in copies
        if is_new:
            copies[key] = source, Buffer(math.prod(storage.shape) * itemsize)
        copy = View(copies[key][1], 0, source.shape, strides, source.dtype)
        if is_new:
            self._operations.append(_create_formula_operation(_COPY, copy, (source,), reader))
        return copy

    def discard_stale(self, operation: Operation) -> None:
        if operation.primitive.is_barrier:
            self._copies.clear()
        for output in operation.outputs:
            copies = self._copies.get(output.buffer, {})
            for key in [key for key, (source, _) in copies.items() if source.overlaps(output)]:
                del copies[key]


def _create_formula_operation(
    primitive: Elementwise, output: View, inputs: tuple[View, ...], origin: Operation
) -> Operation:
    return Operation(primitive, (output,), inputs, False, origin.label, origin.is_observed)


def _split_bias(operation: Operation) -> list[Operation]:
    first, second, bias, *options = operation.inputs
    (output,) = operation.outputs
    if not isinstance(bias, View) or operation.accumulates or not output.covers_buffer():
        return [operation]
    if operation.primitive is MATMUL and is_small_product(_get_layout(first), _get_layout(second)):
        return [operation]  # its kernel adds the bias
    spatial_rank = len(output.shape) - 2 if operation.primitive is CONVOLVE else 0
    bias = dataclasses.replace(
        bias,
        shape=bias.shape + (1,) * spatial_rank,
        strides=bias.strides + (0,) * spatial_rank,
        array=None if bias.array is None else bias.array[(..., *(None,) * spatial_rank)],
    )
    product = View.allocate(output.shape, output.dtype, output.strides)
    return [
        dataclasses.replace(operation, outputs=(product,), inputs=(first, second, None, *options)),
        _create_formula_operation(_ADD, output, (product, bias), operation),
    ]
