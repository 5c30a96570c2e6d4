"""Explicit SIMD vectors for Numba code.

    x = load(pointer, index, LANES, count)      # the first `count` lanes; the rest are 0
    store(pointer, index, x * 2 + x, count)

LANES is a compile-time constant. A vector that is wider than a register occupies several.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..memory import CACHE_LINE
from . import instructions
from .instructions import ALLOW_FMA, INT64, Intrinsic, define_intrinsic
from .target import HAS_FAST_MASKED_LOADS, HAS_FAST_MASKED_STORES, VECTOR_BYTES

type Instruction = Callable[..., ir.Value]  # (builder, *registers) -> register


class Vector(types.Type):
    """The Numba type of `register_count` registers of `width` lanes each."""

    def __init__(self, dtype: types.Type, register_count: int, width: int) -> None:
        self.dtype = dtype
        self.register_count = register_count
        self.width = width
        super().__init__(f"Vector({dtype}, {register_count}, {width})")

    @classmethod
    def for_pointer(cls, pointer: types.CPointer, lanes: types.Literal) -> Vector:
        width = min(lanes.literal_value, 8 * VECTOR_BYTES // pointer.dtype.bitwidth)
        return cls(pointer.dtype, lanes.literal_value // width, width)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        register_type = ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width)
        super().__init__(manager, vector, ir.ArrayType(register_type, vector.register_count))


@dataclass
class Register:
    """One register inside an intrinsic that is being compiled. Its operators emit instructions."""

    builder: ir.IRBuilder
    value: ir.Value

    @classmethod
    def load(cls, builder: ir.IRBuilder, vectors: ir.Value, index: int) -> Register:
        return cls(builder, builder.load(cgutils.gep_inbounds(builder, vectors, index, 0)))

    def store(self, vectors: ir.Value, index: int) -> None:
        self.builder.store(self.value, cgutils.gep_inbounds(self.builder, vectors, index, 0))

    def __add__(self, other: Register) -> Register:
        return Register(self.builder, self.builder.fadd(self.value, other.value, flags=ALLOW_FMA))

    def __sub__(self, other: Register) -> Register:
        return Register(self.builder, self.builder.fsub(self.value, other.value, flags=ALLOW_FMA))

    def __mul__(self, number: float) -> Register:
        factor = self.value.type([float(number)] * self.value.type.count)
        return Register(self.builder, self.builder.fmul(self.value, factor, flags=ALLOW_FMA))


_literal_intrinsic = intrinsic(prefer_literal=True)


def _get_registers(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    value_type: types.Type,
    vector: Vector,
) -> list[ir.Value]:
    """The registers of `value`. A scalar is broadcast to the type `vector`."""
    if isinstance(value_type, Vector):
        return cgutils.unpack_tuple(builder, value, vector.register_count)
    scalar = context.cast(builder, value, value_type, vector.dtype)
    return [instructions.splat(builder, scalar, vector.width)] * vector.register_count


def _map_registers(instruction: Instruction, vector: Vector) -> Callable[..., ir.Value]:
    """The implementation of an intrinsic that applies `instruction` to each register."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        operands = (
            _get_registers(context, builder, value, value_type, vector)
            for value, value_type in zip(arguments, signature.args, strict=True)
        )
        results = [instruction(builder, *group) for group in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, results)

    return emit


def _emit_accesses(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    count: ir.Value,
    vector: Vector,
    emit_access: Callable[[int, ir.Value, ir.Value | None], None],
    has_fast_masks: bool,
) -> None:
    """Call `emit_access(register, address, mask)` for each register of the first `count` lanes."""

    def emit_registers(is_masked: bool) -> None:
        for register in range(vector.register_count):
            first_lane = INT64(register * vector.width)
            remaining = builder.sub(count, first_lane)
            mask = instructions.mask_first_lanes(builder, remaining, vector.width)
            emit_access(register, builder.gep(pointer, [first_lane]), mask if is_masked else None)

    if has_fast_masks:
        emit_registers(True)
        return
    is_full = builder.icmp_signed(">=", count, INT64(vector.register_count * vector.width))
    with builder.if_else(is_full, likely=True) as branches:
        for branch, is_masked in zip(branches, (False, True), strict=True):
            with branch:
                emit_registers(is_masked)


@_literal_intrinsic
def full(typing: Context, like: types.Type, value: types.Type, lanes: types.Type) -> Intrinsic:
    """`value` in every lane, in the element type of the pointer `like`."""
    vector = Vector.for_pointer(like, lanes)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        values = _get_registers(context, builder, arguments[1], value, vector)
        return cgutils.pack_array(builder, values)

    return vector(like, value, lanes), emit


@_literal_intrinsic
def load(
    typing: Context, pointer: types.Type, index: types.Type, lanes: types.Type, count: types.Type
) -> Intrinsic:
    """A vector of `lanes` lanes: `count` elements from `pointer[index]` on, then zeros."""
    vector = Vector.for_pointer(pointer, lanes)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        pointer, index, _, count = arguments
        vector_type = context.get_value_type(vector)
        result = cgutils.alloca_once(builder, vector_type)

        def load_register(register: int, address: ir.Value, mask: ir.Value | None) -> None:
            value = instructions.load(builder, address, vector_type.element, mask)
            builder.store(value, cgutils.gep_inbounds(builder, result, 0, register))

        first = builder.gep(pointer, [index])
        _emit_accesses(builder, first, count, vector, load_register, HAS_FAST_MASKED_LOADS)
        return builder.load(result)

    return vector(pointer, types.int64, lanes, types.int64), emit


@intrinsic
def store(
    typing: Context, pointer: types.Type, index: types.Type, vector: Vector, count: types.Type
) -> Intrinsic:
    """Store the first `count` lanes of `vector` from `pointer[index]` on."""

    def emit(
        builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value, count: ir.Value
    ) -> None:
        def store_register(register: int, address: ir.Value, mask: ir.Value | None) -> None:
            instructions.store(builder, address, builder.extract_value(value, register), mask)

        first = builder.gep(pointer, [index])
        _emit_accesses(builder, first, count, vector, store_register, HAS_FAST_MASKED_STORES)

    stored = Vector(pointer.dtype, vector.register_count, vector.width)
    return define_intrinsic(types.void(pointer, types.int64, stored, types.int64), emit)


@_literal_intrinsic
def registers(typing: Context, value: types.Type, count: types.Type) -> Intrinsic:
    """A stack array of `count` copies of `value`. LLVM keeps it in registers in unrolled loops."""

    def emit(builder: ir.IRBuilder, value: ir.Value, _: ir.Value) -> ir.Value:
        array = cgutils.alloca_once(builder, ir.ArrayType(value.type, count.literal_value))
        for index in range(count.literal_value):
            builder.store(value, cgutils.gep_inbounds(builder, array, 0, index))
        return cgutils.gep_inbounds(builder, array, 0, 0)

    element_type = types.unliteral(value)
    return define_intrinsic(types.CPointer(element_type)(element_type, count), emit)


@_literal_intrinsic
def allocate_local(typing: Context, like: types.Type, count: types.Type) -> Intrinsic:
    """An uninitialized stack array of `count` elements like those of `like`, aligned to a line."""

    def emit(builder: ir.IRBuilder, like: ir.Value, _: ir.Value) -> ir.Value:
        with builder.goto_entry_block():  # unlike this, Numba's `alloca_once` fills with zeros
            array = builder.alloca(ir.ArrayType(like.type.pointee, count.literal_value))
        array.align = CACHE_LINE
        return cgutils.gep_inbounds(builder, array, 0, 0)

    return define_intrinsic(like(like, count), emit)


@intrinsic
def transpose_square(
    typing: Context,
    target: types.Type,
    target_stride: types.Type,
    source: types.Type,
    source_stride: types.Type,
    row_count: types.Type,
    column_count: types.Type,
) -> Intrinsic:
    """Transpose up to one register's worth of rows and columns of `source` into a full square."""
    lanes = 8 * VECTOR_BYTES // source.dtype.bitwidth

    def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        target, target_stride, source, source_stride, row_count, column_count = arguments
        register_type = ir.VectorType(source.type.pointee, lanes)
        mask = instructions.mask_first_lanes(builder, column_count, lanes)
        rows = []
        for row in map(INT64, range(lanes)):  # rows after the last one repeat the first
            index = builder.select(builder.icmp_signed("<", row, row_count), row, INT64(0))
            address = builder.gep(source, [builder.mul(index, source_stride)])
            rows.append(instructions.load(builder, address, register_type, mask))
        for row, vector in enumerate(instructions.transpose(builder, rows)):
            address = builder.gep(target, [builder.mul(INT64(row), target_stride)])
            instructions.store(builder, address, vector)

    signature = types.void(target, types.int64, source, types.int64, types.int64, types.int64)
    return define_intrinsic(signature, emit)


@intrinsic
def keep_rolled(typing: Context) -> Intrinsic:
    """Stop LLVM from unrolling the enclosing loop, which would spill its accumulators."""
    return define_intrinsic(types.void(), instructions.emit_compiler_barrier)


@intrinsic
def where(typing: Context, mask: Vector, a: types.Type, b: types.Type) -> Intrinsic:
    """`a` in the lanes where `mask` is set, and `b` in the others."""
    vector = a if isinstance(a, Vector) else b
    return vector(mask, a, b), _map_registers(ir.IRBuilder.select, vector)


def _call_overloaded(name: str) -> Instruction:
    return lambda builder, *operands: instructions.call_overloaded(builder, name, *operands)


@intrinsic
def multiply_add(typing: Context, a: types.Type, b: types.Type, c: Vector) -> Intrinsic:
    """`a * b + c`, rounded consistently. With operators, LLVM may or may not fuse it."""
    return c(a, b, c), _map_registers(_call_overloaded("fmuladd"), c)


@intrinsic
def absolute(typing: Context, a: Vector) -> Intrinsic:
    return a(a), _map_registers(_call_overloaded("fabs"), a)


@intrinsic
def to_float(typing: Context, integers: Vector, like: types.Type) -> Intrinsic:
    """Signed `integers` in the element type of the pointer `like`."""
    result = Vector(like.dtype, integers.register_count, integers.width)

    def emit(builder: ir.IRBuilder, value: ir.Value, like: ir.Value) -> ir.Value:
        register_type = ir.VectorType(like.type.pointee, result.width)
        values = cgutils.unpack_tuple(builder, value, result.register_count)
        return cgutils.pack_array(builder, [builder.sitofp(v, register_type) for v in values])

    return define_intrinsic(result(integers, like), emit)


def _select_if(comparison: str) -> Instruction:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


@intrinsic
def maximum(typing: Context, a: Vector, b: types.Type) -> Intrinsic:
    """The larger of `a` and `b` in each lane; `b` if either is NaN."""
    return a(a, b), _map_registers(_select_if(">"), a)


@intrinsic
def minimum(typing: Context, a: Vector, b: types.Type) -> Intrinsic:
    """The smaller of `a` and `b` in each lane; `b` if either is NaN."""
    return a(a, b), _map_registers(_select_if("<"), a)


def _define_reduction(vector: Vector, combine: Instruction) -> Intrinsic:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        result, *others = cgutils.unpack_tuple(builder, value, vector.register_count)
        for register in others:
            result = combine(builder, result, register)
        return instructions.reduce_lanes(builder, result, lambda a, b: combine(builder, a, b))

    return define_intrinsic(vector.dtype(vector), emit)


@intrinsic
def reduce_max(typing: Context, vector: Vector) -> Intrinsic:
    """The largest lane of `vector`. The result is unspecified if a lane is NaN."""
    return _define_reduction(vector, _select_if(">"))


@intrinsic
def reduce_sum(typing: Context, vector: Vector) -> Intrinsic:
    return _define_reduction(vector, ir.IRBuilder.fadd)


def _overload_operator(
    function: Callable[..., object], instruction: Instruction, returns_mask: bool = False
) -> None:
    """Define the binary operator `function` for two vectors, or a vector and a scalar."""

    def infer_result(a: types.Type, b: types.Type) -> Vector | None:
        vector = a if isinstance(a, Vector) else b
        if not isinstance(vector, Vector):
            return None
        if returns_mask:
            return Vector(types.boolean, vector.register_count, vector.width)
        return vector

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        vector = next(operand for operand in signature.args if isinstance(operand, Vector))
        return _map_registers(instruction, vector)(context, builder, signature, arguments)

    type_callable(function)(lambda context: infer_result)
    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operands)(emit)


def _emit_equal(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    is_integer = isinstance(a.type.element, ir.IntType)
    return builder.icmp_signed("==", a, b) if is_integer else builder.fcmp_ordered("==", a, b)


def _emit_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Unlike Python's `>`, this is true if either operand is NaN."""
    return builder.fcmp_unordered(">", a, b)


def _emit_arithmetic(name: str) -> Instruction:
    def instruction(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        if isinstance(a.type.element, ir.IntType):
            return getattr(builder, name)(a, b)
        return getattr(builder, f"f{name}")(a, b, flags=ALLOW_FMA)

    return instruction


_overload_operator(operator.add, _emit_arithmetic("add"))
_overload_operator(operator.sub, _emit_arithmetic("sub"))
_overload_operator(operator.mul, _emit_arithmetic("mul"))
_overload_operator(operator.xor, ir.IRBuilder.xor)
_overload_operator(operator.rshift, ir.IRBuilder.lshr)  # integers are unsigned
_overload_operator(operator.and_, ir.IRBuilder.and_)
_overload_operator(operator.eq, _emit_equal, returns_mask=True)
_overload_operator(operator.gt, _emit_greater, returns_mask=True)
