"""Generating the loop nest of a formula's kernel as LLVM IR.

The iteration space is a batch of matrices. One task is a block of rows and columns of one matrix.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..trace import Expression
from . import instructions
from .compiler import compile_generated_ir, hash_sources
from .evaluate import ExpressionEmitter
from .instructions import ALLOW_FMA, BYTE_POINTER, DOUBLE, INT64
from .target import VECTOR_BYTES

_EMITTER_DIGEST = hash_sources(["evaluate", "instructions", "loops"])

type Mask = ir.Value | None  # None selects all lanes


class Loops(NamedTuple):
    """The compile-time parameters of a formula's kernel.

    The kernel's run-time arguments are: the row and column counts, the rows and columns per block,
    a table of each array's offset for each matrix of the batch, each array's row stride, each
    array's column stride, each array's address, and the scalar operands. The arrays are the
    operands followed by the results. Offsets and strides are in bytes.
    """

    expression: Expression
    dtype: np.dtype
    access: tuple[str, ...]  # per array, along a row: "dense", "fixed", "strided" or "transposed"
    reduction: str | None  # "sum" or "max"; each block then writes its own partial result
    reduced_axis: str | None  # "rows" or "columns"
    register_count: int = 1  # in one vector
    row_groups: tuple[int | None, ...] | None = None
    """If set, the inner loop runs along the rows, which suits short ones.

    For each array, the first array with the same row stride, or None if that stride is 0.
    """


class _Block(NamedTuple):
    """The range of one block along one axis."""

    position: ir.Value  # the number of preceding blocks
    start: ir.Value
    stop: ir.Value


class _LoopEmitter:
    # The state of the task that is being emitted.
    row_block: _Block
    column_block: _Block
    matrix_pointers: list[ir.Value]

    def __init__(self, loops: Loops, builder: ir.IRBuilder, arguments: ir.Value) -> None:
        self.loops = loops
        self.builder = builder
        self.lanes = loops.register_count * VECTOR_BYTES // loops.dtype.itemsize
        expression = loops.expression
        array_count = len(loops.access)
        self.operand_count = array_count - sum(index is not None for index in expression.results)
        positions = itertools.count()

        def load_arguments(value_type: ir.Type, count: int) -> list[ir.Value]:
            words = (builder.gep(arguments, [INT64(next(positions))]) for _ in range(count))
            return [builder.load(builder.bitcast(word, value_type.as_pointer())) for word in words]

        self.row_count, self.column_count = load_arguments(INT64, 2)
        self.rows_per_block, self.columns_per_block = load_arguments(INT64, 2)
        (self.batch_offsets,) = load_arguments(INT64.as_pointer(), 1)
        self.row_strides = load_arguments(INT64, array_count)
        if loops.row_groups is not None:
            strides = self.row_strides
            self.row_strides = [INT64(0) if i is None else strides[i] for i in loops.row_groups]
        self.column_strides = load_arguments(INT64, array_count)
        self.preloaded: dict[int, ir.Value] = {}  # by array, its vector for the current position
        self.addresses = load_arguments(BYTE_POINTER, array_count)
        numbers = load_arguments(DOUBLE, sum(node.op == "number" for node in expression.nodes))
        self.body = ExpressionEmitter(builder, expression, loops.dtype, self.lanes, numbers)
        self.vector_type = self.body.vector_type

    def emit_tasks(self, start: ir.Value, stop: ir.Value) -> None:
        with self._emit_loop(start, stop) as task:
            self._decode_task(task)
            rows = self.row_block
            if self.loops.reduced_axis == "rows":
                self._emit_column_loop(self._reduce_rows)
            elif self.loops.row_groups is not None:
                self._emit_column_loop(self._map_rows)
            elif "transposed" in self.loops.access:
                with self._emit_loop(rows.start, rows.stop, self.lanes) as row:
                    self._emit_column_loop(functools.partial(self._map_square, row))
            else:
                with self._emit_loop(rows.start, rows.stop) as row:
                    if self.loops.reduced_axis == "columns":
                        self._reduce_columns(row)
                    else:
                        self._emit_column_loop(functools.partial(self._map_vector, row))

    def _decode_task(self, task: ir.Value) -> None:
        builder = self.builder
        task, self.column_block = self._split_task(task, self.column_count, self.columns_per_block)
        matrix, self.row_block = self._split_task(task, self.row_count, self.rows_per_block)
        offsets = builder.gep(self.batch_offsets, [builder.mul(matrix, INT64(len(self.addresses)))])
        self.matrix_pointers = [
            builder.gep(address, [builder.load(builder.gep(offsets, [INT64(array)]))])
            for array, address in enumerate(self.addresses)
        ]

    def _split_task(
        self, task: ir.Value, extent: ir.Value, block_size: ir.Value
    ) -> tuple[ir.Value, _Block]:
        """Divide `task` by the block count of one axis: the quotient, and the remainder's block."""
        builder = self.builder
        rounded_extent = builder.add(extent, builder.sub(block_size, INT64(1)))
        block_count = builder.udiv(rounded_extent, block_size)
        position = builder.urem(task, block_count)
        start = builder.mul(position, block_size)
        stop = self._emit_minimum(builder.add(start, block_size), extent)
        return builder.udiv(task, block_count), _Block(position, start, stop)

    def _map_vector(self, row: ir.Value, column: ir.Value, mask: Mask) -> None:
        self._store_results(self._compute_results(row, column, mask), row, column, mask)

    def _map_rows(self, column: ir.Value, mask: Mask) -> None:
        """Map one vector of each row. Operands that are equal for all rows stay in registers."""
        assert self.loops.row_groups is not None
        self.preloaded = {}
        self.preloaded = {
            array: self._load_operand(array, INT64(0), column, mask)
            for array, group in enumerate(self.loops.row_groups[: self.operand_count])
            if group is None
        }
        with self._emit_loop(self.row_block.start, self.row_block.stop) as row:
            self._map_vector(row, column, mask)

    def _map_square(self, first_row: ir.Value, column: ir.Value, mask: Mask) -> None:
        """Map `lanes` rows. Column-major operands are first transposed in registers."""
        builder = self.builder
        last_column = builder.sub(self.column_block.stop, INT64(1))
        remaining_rows = builder.sub(self.row_block.stop, first_row)
        row_mask = instructions.mask_first_lanes(builder, remaining_rows, self.lanes)
        squares = {}
        for array, access in enumerate(self.loops.access):
            if access != "transposed":
                continue
            columns = [builder.add(column, INT64(lane)) for lane in range(self.lanes)]
            if mask is not None:
                columns = [self._emit_minimum(index, last_column) for index in columns]
            pointers = (self._get_pointer(array, first_row, index) for index in columns)
            vectors = [instructions.load(builder, p, self.vector_type, row_mask) for p in pointers]
            squares[array] = cgutils.alloca_once(builder, self.vector_type, self.lanes)
            for lane, vector in enumerate(instructions.transpose(builder, vectors)):
                builder.store(vector, builder.gep(squares[array], [INT64(lane)]))
        stop = self._emit_minimum(builder.add(first_row, INT64(self.lanes)), self.row_block.stop)
        with self._emit_loop(first_row, stop) as row:
            self.preloaded = {
                array: builder.load(builder.gep(square, [builder.sub(row, first_row)]))
                for array, square in squares.items()
            }
            self._map_vector(row, column, mask)

    def _reduce_rows(self, column: ir.Value, mask: Mask) -> None:
        accumulators = self._allocate_accumulators()
        with self._emit_loop(self.row_block.start, self.row_block.stop) as row:
            self._accumulate_results(accumulators, row, column, mask)
        values = [self.builder.load(accumulator) for accumulator in accumulators]
        self._store_results(values, self.row_block.position, column, mask)

    def _reduce_columns(self, row: ir.Value) -> None:
        builder = self.builder
        accumulators = self._allocate_accumulators()
        self._emit_column_loop(functools.partial(self._accumulate_results, accumulators, row))
        for array, accumulator in enumerate(accumulators, self.operand_count):
            value = instructions.reduce_lanes(builder, builder.load(accumulator), self._reduce_pair)
            pointer = self._get_pointer(array, row, self.column_block.position)
            instructions.store(builder, pointer, value)

    def _allocate_accumulators(self) -> list[ir.Value]:
        identity = 0.0 if self.loops.reduction == "sum" else -math.inf
        initial_value = self.vector_type([identity] * self.lanes)
        result_count = len(self.addresses) - self.operand_count
        return [cgutils.alloca_once_value(self.builder, initial_value) for _ in range(result_count)]

    def _accumulate_results(
        self, accumulators: list[ir.Value], row: ir.Value, column: ir.Value, mask: Mask
    ) -> None:
        builder = self.builder
        values = self._compute_results(row, column, mask)
        for accumulator, value in zip(accumulators, values, strict=True):
            old = builder.load(accumulator)
            new = self._reduce_pair(old, value)
            builder.store(new if mask is None else builder.select(mask, new, old), accumulator)

    def _reduce_pair(self, a: ir.Value, b: ir.Value) -> ir.Value:
        builder = self.builder
        if self.loops.reduction == "sum":
            return builder.fadd(a, b, flags=ALLOW_FMA)
        is_greater = builder.fcmp_ordered(">", b, a)
        is_nan = builder.fcmp_unordered("!=", b, b)
        return builder.select(builder.or_(is_greater, is_nan), b, a)

    def _compute_results(self, row: ir.Value, column: ir.Value, mask: Mask) -> list[ir.Value]:
        operands = range(self.operand_count)
        return self.body.emit_results([self._load_operand(i, row, column, mask) for i in operands])

    def _load_operand(self, array: int, row: ir.Value, column: ir.Value, mask: Mask) -> ir.Value:
        builder = self.builder
        access = self.loops.access[array]
        if array in self.preloaded:
            return self.preloaded[array]
        pointer = self._get_pointer(array, row, column)
        if access == "dense":
            return instructions.load(builder, pointer, self.vector_type, mask)
        if access == "fixed":
            scalar = instructions.load(builder, pointer, self.vector_type.element)
            return instructions.splat(builder, scalar, self.lanes)
        stride = self.column_strides[array]
        return instructions.gather(builder, pointer, stride, self.vector_type, mask)

    def _store_results(
        self, values: list[ir.Value], row: ir.Value, column: ir.Value, mask: Mask
    ) -> None:
        for array, value in enumerate(values, self.operand_count):
            pointer = self._get_pointer(array, row, column)
            if self.loops.access[array] == "dense":
                instructions.store(self.builder, pointer, value, mask)
            else:
                instructions.scatter(self.builder, pointer, self.column_strides[array], value, mask)

    def _get_pointer(self, array: int, row: ir.Value, column: ir.Value) -> ir.Value:
        builder = self.builder
        constant_strides = {"dense": INT64(self.loops.dtype.itemsize), "fixed": INT64(0)}
        column_stride = constant_strides.get(self.loops.access[array], self.column_strides[array])
        row_offset = builder.mul(row, self.row_strides[array])
        offset = builder.add(row_offset, builder.mul(column, column_stride))
        return builder.gep(self.matrix_pointers[array], [offset])

    def _emit_column_loop(self, emit_body: Callable[[ir.Value, Mask], None]) -> None:
        """Call `emit_body(column, mask)` for the full vectors of a row, and for the remainder."""
        builder = self.builder
        _, start, stop = self.column_block
        remainder = builder.and_(builder.sub(stop, start), INT64(self.lanes - 1))
        remainder_start = builder.sub(stop, remainder)
        with self._emit_loop(start, remainder_start, self.lanes) as column:
            emit_body(column, None)
        with builder.if_then(builder.icmp_signed(">", remainder, INT64(0))):
            mask = instructions.mask_first_lanes(builder, remainder, self.lanes)
            emit_body(remainder_start, mask)

    def _emit_minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    @contextmanager
    def _emit_loop(self, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, start, stop, INT64(step)) as (index, _):
            yield index


def _generate_kernel(loops: Loops) -> ir.Function:
    function, builder = instructions.create_task_function("formula")
    arguments, start, stop = function.args
    _LoopEmitter(loops, builder, arguments).emit_tasks(start, stop)
    builder.ret_void()
    return function


def compile_loops(loops: Loops) -> int:
    """Return the handle of the kernel for `loops`, a C function `(arguments, start, stop)`."""
    # Unlike `==`, `repr` distinguishes the constants 0.0 and -0.0.
    return compile_generated_ir(_EMITTER_DIGEST + repr(loops), lambda: _generate_kernel(loops))
