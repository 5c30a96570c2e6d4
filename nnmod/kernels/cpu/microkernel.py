"""The GEMM microkernel behind matrix products, convolution and its gradients.

    out[out_rows[i] + j] = sum over d of a[a_rows[i] + a_depths[d]] * b[d * b_stride + j]

`a` is addressed through two offset tables, so it may be a matrix with any strides, or an image
with a window at each position (implicit im2col). The rows of `b` and `out` are contiguous.

The sums of `height` rows fill almost all vector registers. Each variant is therefore generated as
a function of its own, `(operands, row_start, row_stop)`, in which nothing else competes for them.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from optim.runtime.cpu import instructions
from optim.runtime.cpu.compiler import compile_generated_ir, hash_files
from optim.runtime.cpu.instructions import DOUBLE, FLOAT, INT64
from optim.runtime.cpu.target import VECTOR_BYTES, VECTOR_REGISTERS
from optim.runtime.memory import CACHE_LINE

# The 64-bit words of `operands`. An address of 0 disables its part of the epilogue.
A, B, OUT, A_ROWS, A_DEPTHS, OUT_ROWS, B_STRIDE, DEPTH, COLUMN_COUNT = range(9)
SCALE, COLUMN_BIAS, ROW_BIAS, ADDEND, BOUNDS = range(9, 14)  # addresses; `addend` is like `out`
# Each of the first PREFETCH_COUNT groups of rows prefetches one line per step along the depth.
PREFETCH, PREFETCH_DEPTH_STRIDE, PREFETCH_GROUP_STRIDE, PREFETCH_COUNT = range(14, 18)  # in bytes
OPERAND_COUNT = 18

# By the number of registers in a row, the rows whose sums fit beside one row of `b`.
MAX_HEIGHTS = {1: 8, 2: 8, 3: 8, 4: 6} if VECTOR_REGISTERS >= 32 else {1: 8, 2: 6}
MAX_PANEL_REGISTERS = max(MAX_HEIGHTS)

_EMITTER_DIGEST = hash_files([__file__, instructions.__file__])


class Microkernel(NamedTuple):
    """The compile-time parameters of a variant."""

    dtype: np.dtype
    height: int
    register_count: int
    is_masked: bool  # whether the last register of a row may be partial
    prefetches: bool


class _Emitter:
    def __init__(self, variant: Microkernel, builder: ir.IRBuilder, operands: ir.Value) -> None:
        self.variant = variant
        self.builder = builder
        self.operands = operands
        self.lanes = VECTOR_BYTES // variant.dtype.itemsize
        self.element_type = FLOAT if variant.dtype == np.float32 else DOUBLE
        self.vector_type = ir.VectorType(self.element_type, self.lanes)
        self.sums = {
            (i, j): cgutils.alloca_once(builder, self.vector_type)
            for i in range(variant.height)
            for j in range(variant.register_count)
        }

    def emit_rows(self, start: ir.Value, stop: ir.Value) -> None:
        step = INT64(self.variant.height)
        with cgutils.for_range_slice(self.builder, start, stop, step) as (row, _):
            for total in self.sums.values():
                self.builder.store(self.vector_type(None), total)
            if self.variant.prefetches:
                self._prefetch_output(row)
            self._emit_products(row)
            self._emit_epilogue(row)

    def _emit_products(self, row: ir.Value) -> None:
        builder = self.builder
        a_rows = self._get_row_pointers(self._read_pointer(A), A_ROWS, row)
        a_depths = self._read_pointer(A_DEPTHS, INT64)
        b = self._read_pointer(B)
        b_stride = self._read_word(B_STRIDE)
        mask = self._create_mask()
        prefetch_next_panel = self._begin_prefetching()
        with cgutils.for_range(builder, self._read_word(DEPTH)) as loop:
            instructions.emit_compiler_barrier(builder)
            prefetch_next_panel(loop.index)
            a_offset = builder.load(self._advance(a_depths, loop.index))
            b_row = self._load_row(self._advance(b, builder.mul(loop.index, b_stride)), mask)
            for i, a_row in enumerate(a_rows):
                factor = self._broadcast_element(a_row, a_offset)
                for j, vector in enumerate(b_row):
                    operands = factor, vector, builder.load(self.sums[i, j])
                    total = instructions.call_overloaded(builder, "fmuladd", *operands)
                    # Otherwise LLVM may schedule all loads first, and spill sums.
                    builder.store(instructions.pin_in_register(builder, total), self.sums[i, j])

    def _emit_epilogue(self, row: ir.Value) -> None:
        """out = clip(scale * sums + bias + addend, *bounds)."""
        builder = self.builder
        mask = self._create_mask()
        with self._emit_if_given(SCALE) as pointer:
            scale = self._broadcast_element(pointer, 0)
            self._update_sums(lambda total, i, j: builder.fmul(total, scale))
        with self._emit_if_given(COLUMN_BIAS) as pointer:
            bias = self._load_row(pointer, mask)
            self._update_sums(lambda total, i, j: builder.fadd(total, bias[j]))
        with self._emit_if_given(ROW_BIAS) as pointer:
            first = self._advance(pointer, row)
            self._update_sums(
                lambda total, i, j: builder.fadd(total, self._broadcast_element(first, i))
            )
        has_bounds = self._is_given(BOUNDS)
        only_adds = builder.and_(self._is_given(ADDEND), builder.not_(has_bounds))
        with builder.if_else(only_adds) as (accumulating, overwriting):
            with accumulating:
                self._store_rows(row, mask, has_addend=True)
            with overwriting:
                with builder.if_then(has_bounds):
                    self._clamp_sums(row, mask)
                self._store_rows(row, mask, has_addend=False)

    def _clamp_sums(self, row: ir.Value, mask: ir.Value | None) -> None:
        builder = self.builder
        with self._emit_if_given(ADDEND) as pointer:
            rows = self._get_row_pointers(pointer, OUT_ROWS, row)
            self._update_sums(
                lambda total, i, j: builder.fadd(total, self._load_register(rows[i], j, mask))
            )
        low, high = (self._broadcast_element(self._read_pointer(BOUNDS), i) for i in range(2))
        self._update_sums(lambda total, i, j: instructions.clamp(builder, total, low, high))

    def _store_rows(self, row: ir.Value, mask: ir.Value | None, has_addend: bool) -> None:
        """Each row is stored before the next one's addend is loaded, as the two may overlap."""
        builder = self.builder
        targets = self._get_row_pointers(self._read_pointer(OUT), OUT_ROWS, row)
        addends = self._get_row_pointers(self._read_pointer(ADDEND), OUT_ROWS, row)
        for (i, j), total in self.sums.items():
            value = builder.load(total)
            if has_addend:
                value = builder.fadd(value, self._load_register(addends[i], j, mask))
            address, register_mask = self._locate_register(targets[i], j, mask)
            instructions.store(builder, address, value, register_mask)

    def _update_sums(self, compute: Callable[[ir.Value, int, int], ir.Value]) -> None:
        for (i, j), total in self.sums.items():
            self.builder.store(compute(self.builder.load(total), i, j), total)

    # Prefetching

    def _prefetch_output(self, row: ir.Value) -> None:
        line_length = CACHE_LINE // self.variant.dtype.itemsize
        for pointer in self._get_row_pointers(self._read_pointer(OUT), OUT_ROWS, row):
            for column in range(0, self.variant.register_count * self.lanes, line_length):
                instructions.prefetch(self.builder, self._advance(pointer, column))

    def _begin_prefetching(self) -> Callable[[ir.Value], None]:
        """Advance the operands by one group, and return a function that prefetches for a depth."""
        if not self.variant.prefetches:
            return lambda depth: None
        builder = self.builder
        first = self._read_pointer(PREFETCH, ir.IntType(8))
        count = self._read_word(PREFETCH_COUNT)
        is_active = builder.icmp_signed(">", count, INT64(0))
        stride, step = (
            builder.select(is_active, self._read_word(index), INT64(0))
            for index in (PREFETCH_DEPTH_STRIDE, PREFETCH_GROUP_STRIDE)
        )
        self._write_word(PREFETCH, builder.add(self._read_word(PREFETCH), step))
        self._write_word(PREFETCH_COUNT, builder.sub(count, INT64(1)))
        return lambda depth: instructions.prefetch(
            builder, self._advance(first, builder.mul(depth, stride))
        )

    # Memory access

    def _advance(self, pointer: ir.Value, count: ir.Value | int) -> ir.Value:
        return self.builder.gep(pointer, [INT64(count) if isinstance(count, int) else count])

    def _read_word(self, index: int) -> ir.Value:
        return self.builder.load(self._advance(self.operands, index))

    def _write_word(self, index: int, value: ir.Value) -> None:
        self.builder.store(value, self._advance(self.operands, index))

    def _read_pointer(self, index: int, element_type: ir.Type | None = None) -> ir.Value:
        pointer_type = (element_type or self.element_type).as_pointer()
        return self.builder.inttoptr(self._read_word(index), pointer_type)

    def _is_given(self, index: int) -> ir.Value:
        return self.builder.icmp_signed("!=", self._read_word(index), INT64(0))

    @contextmanager
    def _emit_if_given(self, index: int) -> Iterator[ir.Value]:
        with self.builder.if_then(self._is_given(index)):
            yield self._read_pointer(index)

    def _get_row_pointers(self, base: ir.Value, table_index: int, row: ir.Value) -> list[ir.Value]:
        table = self._advance(self._read_pointer(table_index, INT64), row)
        offsets = (self.builder.load(self._advance(table, i)) for i in range(self.variant.height))
        return [self._advance(base, offset) for offset in offsets]

    def _broadcast_element(self, pointer: ir.Value, index: ir.Value | int) -> ir.Value:
        element = self.builder.load(self._advance(pointer, index))
        return instructions.splat(self.builder, element, self.lanes)

    def _create_mask(self) -> ir.Value | None:
        """The lanes of the last register of a row."""
        if not self.variant.is_masked:
            return None
        preceding = INT64((self.variant.register_count - 1) * self.lanes)
        count = self.builder.sub(self._read_word(COLUMN_COUNT), preceding)
        return instructions.mask_first_lanes(self.builder, count, self.lanes)

    def _locate_register(
        self, row: ir.Value, j: int, mask: ir.Value | None
    ) -> tuple[ir.Value, ir.Value | None]:
        is_last = j == self.variant.register_count - 1
        return self._advance(row, j * self.lanes), mask if is_last else None

    def _load_register(self, row: ir.Value, j: int, mask: ir.Value | None) -> ir.Value:
        address, register_mask = self._locate_register(row, j, mask)
        return instructions.load(self.builder, address, self.vector_type, register_mask)

    def _load_row(self, row: ir.Value, mask: ir.Value | None) -> list[ir.Value]:
        return [self._load_register(row, j, mask) for j in range(self.variant.register_count)]


@functools.cache
def compile_microkernel(variant: Microkernel) -> int:
    """Return the handle of the variant. Its row range must be a multiple of its height."""

    def generate_function() -> ir.Function:
        function, builder = instructions.create_task_function("microkernel")
        operands, start, stop = function.args
        _Emitter(variant, builder, operands).emit_rows(start, stop)
        builder.ret_void()
        return function

    return compile_generated_ir(_EMITTER_DIGEST + repr(variant), generate_function)
