"""Fusion of the formulas and reductions over the rows of one matrix into one kernel.

The operations of a group see their arrays as the same matrix of rows and columns, whatever their
shapes. Each maps the whole matrix, maps one value per row, or reduces the rows. So a softmax, its
loss's gradient and its own gradient are one launch, and so is a layer normalization. A matrix of
one column groups formulas of a small size, such as those on a batch normalization's statistics.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optim.runtime import Array, Shape
from optim.runtime.arrays import FLOATS
from optim.runtime.cuda.fused_rows import MAX_COLUMN_COUNT, RowIndexing, RowKernel, choose_lanes
from optim.runtime.cuda.plans import merge_element_axes, trace_formula
from optim.runtime.formula import get_kind
from optim.runtime.trace import ARRAY, NUMBER, Expression, Node

from ....kernels.primitive import Primitive
from ...graph import BufferUses, Graph, Operation, View
from ...primitives import Elementwise
from ...traced_scalar import TracedScalar

MAX_SMALL_SIZE = 1 << 14  # up to this many elements, a launch costs more than any access pattern
MAX_SKIPPED_COUNT = 12  # operations that a member may move past
MAX_MEMBER_COUNT = 12
MAX_LOADED_VALUES = 64  # per thread; each takes a register
LOOKAHEAD = 4  # operations in which to find the reduction that determines the matrix


class FusedRows(Primitive):
    """A `RowKernel`. Its inputs are the operand arrays, and then the numbers."""

    def __init__(self, name: str, kernel: RowKernel) -> None:
        super().__init__(name)
        self._kernel = kernel

    def run(self, outputs: Sequence[Array], inputs: Sequence[Any]) -> None:
        array_count = len(self._kernel.indexings) - len(outputs)
        self._kernel.launch([*inputs[:array_count], *outputs], inputs[array_count:])


class _Loop(NamedTuple):
    """The elements that a formula visits, and the axes that it reduces."""

    dtype: np.dtype
    shape: Shape
    reduced_axes: Shape | None


class _Matrix(NamedTuple):
    """The elements of `loop`, whose reduced axes are the columns."""

    loop: _Loop
    row_count: int
    column_count: int

    def find_column_axes(self, loop: _Loop) -> Shape | None:
        """The axes of `loop` that are this matrix's columns, or None if it does not fit."""
        size = math.prod(loop.shape)
        if loop.dtype != self.loop.dtype:
            return None
        if loop.reduced_axes is None and size == self.row_count:
            return ()
        if size != self.row_count * self.column_count:
            return None
        if loop.reduced_axes is not None:
            candidates = [loop.reduced_axes]
        elif loop.shape == self.loop.shape:
            return self.loop.reduced_axes
        else:
            rank = len(loop.shape)
            candidates = [tuple(range(start, rank)) for start in range(rank)]
        matches = (a for a in candidates if _count_elements(loop.shape, a) == self.column_count)
        return next(matches, None)


class _Access(NamedTuple):
    view: View
    indexing: RowIndexing

    def get_key(self) -> object:
        """Equal for the accesses in which the same thread handles the same address."""
        return self.view.buffer, self.view.offset, self.indexing


def _count_elements(shape: Shape, axes: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)


def _get_loop(operation: Operation) -> _Loop | None:
    """None if the operation cannot be a member of a group."""
    primitive = operation.primitive
    if not isinstance(primitive, Elementwise) or operation.is_observed or not operation.outputs:
        return None
    views = *operation.iter_reads(), *operation.outputs
    dtype = views[0].dtype
    is_supported = dtype in FLOATS and all(view.dtype == dtype and view.size for view in views)
    if not is_supported or any(type(value) is TracedScalar for value in operation.inputs):
        return None
    if primitive.reduction is None:
        return _Loop(dtype, operation.outputs[0].shape, None)
    shape = np.broadcast_shapes(*(view.shape for view in operation.iter_reads()))
    axes = range(len(shape)) if primitive.reduction[1] is None else primitive.reduction[1]
    return _Loop(dtype, shape, tuple(sorted(normalize_axis_tuple(axes, len(shape)))))


def _iter_matrices(loops: Sequence[_Loop | None], index: int) -> Iterator[_Matrix]:
    """The matrices of the groups that could start at `index`."""
    for position, loop in enumerate(loops[index : index + LOOKAHEAD]):
        if loop is None:
            continue
        size = math.prod(loop.shape)
        if loop.reduced_axes is not None:
            column_count = _count_elements(loop.shape, loop.reduced_axes)
            if column_count <= MAX_COLUMN_COUNT:
                yield _Matrix(loop, size // column_count, column_count)
        elif position == 0 and size <= MAX_SMALL_SIZE:
            yield _Matrix(loop, size, 1)


class _Group:
    """The members so far, as one expression. A value that a member wrote is never loaded."""

    def __init__(self, matrix: _Matrix) -> None:
        self.matrix = matrix
        self.members: dict[int, Operation] = {}
        self._nodes: list[Node] = []
        self._numbers: list[object] = []
        self._loads: list[_Access] = []
        self._stores: dict[object, _Access] = {}
        self._node_indices: dict[object, int] = {}  # of the current value at each access key

    def try_adding(self, index: int, operation: Operation, loop: _Loop) -> bool:
        if (column_axes := self.matrix.find_column_axes(loop)) is None:
            return False
        views = *operation.iter_reads(), *operation.outputs
        accesses: list[Any] = [self._locate_view(view, loop.shape, column_axes) for view in views]
        if None in accesses:
            return False
        read_count = len(views) - len(operation.outputs)
        reads, writes = accesses[:read_count], accesses[read_count:]
        pairs = [(new, old) for new in accesses for old in self._stores.values()]
        pairs += [(new, old) for new in writes for old in self._loads]
        if any(a.view.overlaps(b.view) and a.get_key() != b.get_key() for a, b in pairs):
            return False
        loads = {access.get_key(): access for access in self._loads + reads}.values()
        values_per_thread = choose_lanes(self.matrix.column_count)[1]
        value_count = sum(values_per_thread if x.indexing.column_stride else 1 for x in loads)
        if value_count > MAX_LOADED_VALUES:
            return False
        self.members[index] = operation
        self._append_formula(operation, reads, writes)
        return True

    def _locate_view(self, view: View, shape: Shape, column_axes: Shape) -> _Access | None:
        """None if the columns are not evenly spaced, or if the threads' accesses would be slow."""
        own_axes = zip(view.shape, view.strides, strict=True)
        strides = (0,) * (len(shape) - len(view.shape)) + tuple(s * (n > 1) for n, s in own_axes)
        row_axes = tuple(axis for axis in range(len(shape)) if axis not in column_axes)
        rows, columns = (
            merge_element_axes(shape, [strides], axes, view.dtype.itemsize)
            for axes in (row_axes, column_axes)
        )
        (column_stride,) = columns[0].strides
        if len(columns) > 1 or (abs(column_stride) > 1 and math.prod(shape) > MAX_SMALL_SIZE):
            return None
        row_extents = tuple(axis.extent for axis in rows)
        row_strides = tuple(axis.strides[0] for axis in rows)
        return _Access(view, RowIndexing(row_extents, row_strides, column_stride))

    def _append_node(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _read_value(self, access: _Access) -> int:
        key = access.get_key()
        if key not in self._node_indices:
            self._node_indices[key] = self._append_node(Node("array", value=len(self._loads)))
            self._loads.append(access)
        return self._node_indices[key]

    def _append_formula(
        self, operation: Operation, reads: list[_Access], writes: list[_Access]
    ) -> None:
        primitive = operation.primitive
        assert isinstance(primitive, Elementwise)
        kinds = tuple(ARRAY if type(x) is View else get_kind(x) for x in operation.inputs)
        expression = trace_formula(primitive.formula.function, kinds)
        first_number = len(self._numbers)
        self._numbers += [x for x, k in zip(operation.inputs, kinds, strict=True) if k is NUMBER]
        indices: list[int] = []
        for node in expression.nodes:
            if node.op == "array":
                indices.append(self._read_value(reads[node.value]))
                continue
            value = first_number + node.value if node.op == "number" else node.value
            inputs = tuple(indices[index] for index in node.inputs)
            indices.append(self._append_node(node._replace(inputs=inputs, value=value)))
        results = (indices[result] for result in expression.results if result is not None)
        for access, result in zip(writes, results, strict=True):
            result = self._append_node(Node("store", (result,)))
            if primitive.reduction is not None:
                result = self._append_node(Node(primitive.reduction[0], (result,)))
            self._node_indices[access.get_key()] = result
            self._stores[access.get_key()] = access

    def create_operation(self, uses: BufferUses) -> Operation:
        first_index = min(self.members)

        def is_read_later(view: View) -> bool:
            if view.buffer.is_external or view.buffer in uses.graph_outputs:
                return True
            return any(i > first_index and i not in self.members for i in uses.readers[view.buffer])

        stores = [access for access in self._stores.values() if is_read_later(access.view)]
        stores = stores or list(self._stores.values())
        results = tuple(self._node_indices[access.get_key()] for access in stores)
        expression = Expression(tuple(self._nodes), results, returns_tuple=True)
        indexings = [access.indexing for access in self._loads + stores]
        kernel = RowKernel(expression, indexings, self.matrix.row_count, self.matrix.column_count)
        name = f"rows<{', '.join(member.primitive.name for member in self.members.values())}>"
        return Operation(
            FusedRows(name, kernel),
            tuple(access.view for access in stores),
            (*(access.view for access in self._loads), *self._numbers),
            label=self.members[first_index].label,
        )


def _have_dependency(first: Operation, second: Operation) -> bool:
    pairs = itertools.chain(
        itertools.product(first.outputs, (*second.iter_reads(), *second.outputs)),
        itertools.product(first.iter_reads(), second.outputs),
    )
    return any(a.buffer is b.buffer and a.overlaps(b) for a, b in pairs)


def _grow_group(
    matrix: _Matrix, operations: list[Operation | None], loops: list[_Loop | None], start: int
) -> _Group:
    """The operation at `start`, and the later ones that can move up to it and share its kernel."""
    group = _Group(matrix)
    skipped: list[Operation] = []
    for index in range(start, len(operations)):
        if (operation := operations[index]) is None:
            continue
        loop = loops[index]
        is_added = (
            loop is not None
            and matrix.find_column_axes(loop) is not None
            and not any(_have_dependency(other, operation) for other in reversed(skipped))
            and group.try_adding(index, operation, loop)
        )
        if not is_added:
            skipped.append(operation)
        is_full = len(skipped) > MAX_SKIPPED_COUNT or len(group.members) == MAX_MEMBER_COUNT
        if is_full or operation.primitive.is_barrier or not group.members:
            break
    return group


def fuse_rows(graph: Graph) -> Graph:
    uses = BufferUses(graph)
    operations: list[Operation | None] = list(graph.operations)
    loops = list(map(_get_loop, graph.operations))
    for index in range(len(operations)):
        matrices = () if loops[index] is None else dict.fromkeys(_iter_matrices(loops, index))
        groups = (_grow_group(matrix, operations, loops, index) for matrix in matrices)
        group = max(groups, key=lambda group: len(group.members), default=None)
        if group is not None and len(group.members) > 1:
            for member_index in group.members:
                operations[member_index] = loops[member_index] = None
            operations[index] = group.create_operation(uses)
    return dataclasses.replace(graph, operations=list(filter(None, operations)))
