"""Emitting the vector instructions that llvmlite's builder has no method for."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils
from numba.core.typing import Signature

from .target import VECTOR_CONSTRAINT

BIT = ir.IntType(1)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT = ir.FloatType()
DOUBLE = ir.DoubleType()
BYTE_POINTER = ir.IntType(8).as_pointer()
ALLOW_FMA = ("contract",)  # the only fast-math flag in use: a multiply and an add may be fused

# What a Numba intrinsic returns: its signature and the function that emits its instructions.
type Intrinsic = tuple[Signature, Callable[..., ir.Value]]


def define_intrinsic(signature: Signature, emit: Callable[..., ir.Value]) -> Intrinsic:
    """Adapt `emit(builder, *arguments)` to Numba's calling convention for intrinsics."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


def mangle_type(value_type: ir.Type) -> str:
    """The suffix for `value_type` in the name of an overloaded LLVM intrinsic."""
    if isinstance(value_type, ir.VectorType):
        return f"v{value_type.count}{mangle_type(value_type.element)}"
    if isinstance(value_type, ir.PointerType):
        return "p0"
    return {"float": "f32", "double": "f64"}.get(str(value_type), str(value_type))


def call_external(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Call the LLVM intrinsic or C function `name`, declaring it if necessary."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def call_overloaded(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
    """Call the LLVM intrinsic `name`, whose result has the type of its operands."""
    value_type = operands[0].type
    return call_external(builder, f"llvm.{name}.{mangle_type(value_type)}", value_type, operands)


def create_task_function(name: str) -> tuple[ir.Function, ir.IRBuilder]:
    """An empty function `(arguments, start, stop)` in a new module, and a builder for its body."""
    function_type = ir.FunctionType(ir.VoidType(), [INT64.as_pointer(), INT64, INT64])
    function = ir.Function(ir.Module(), function_type, name)
    return function, ir.IRBuilder(function.append_basic_block())


def emit_compiler_barrier(builder: ir.IRBuilder) -> None:
    """No instruction, but LLVM moves no load across it, nor unrolls a loop of unknown length."""
    barrier = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(barrier, [], attrs=("convergent",))


def pin_in_register(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A vector that LLVM must compute here and hold in one register. No instruction is added."""
    if VECTOR_CONSTRAINT is None:
        return value
    function_type = ir.FunctionType(value.type, [value.type])
    return builder.asm(function_type, "", f"={VECTOR_CONSTRAINT},0", [value], side_effect=True)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Start loading a line into the L2 cache. Any address is allowed."""
    options = INT32(0), INT32(2), INT32(1)  # for reading, with medium locality, as data
    address = builder.bitcast(pointer, BYTE_POINTER)
    call_external(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *options])


def clamp(builder: ir.IRBuilder, value: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    """`value` limited to the range from `low` to `high`. NaN stays NaN."""
    value = builder.select(builder.fcmp_ordered(">", low, value), low, value)
    return builder.select(builder.fcmp_ordered("<", high, value), high, value)


def constant_vector(element_type: ir.Type, values: Sequence[float]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element_type, len(values)), list(values))


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """A vector with the scalar `value` in every lane."""
    undefined = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first_lane = builder.insert_element(undefined, value, INT32(0))
    return builder.shuffle_vector(first_lane, undefined, constant_vector(INT32, [0] * lanes))


def mask_first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    """A mask of the first `count` lanes; `count` may be negative or exceed `lanes`."""
    limit = splat(builder, builder.trunc(count, INT32), lanes)
    return builder.icmp_signed("<", constant_vector(INT32, range(lanes)), limit)


def load(
    builder: ir.IRBuilder, pointer: ir.Value, value_type: ir.Type, mask: ir.Value | None = None
) -> ir.Value:
    """Load consecutive elements. Lanes outside `mask` are zero and access no memory."""
    pointer = builder.bitcast(pointer, value_type.as_pointer())
    if mask is None:
        return builder.load(pointer, align=1, typ=value_type)
    name = f"llvm.masked.load.{mangle_type(value_type)}.p0"
    return call_external(builder, name, value_type, [pointer, INT32(1), mask, value_type(None)])


def store(
    builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, mask: ir.Value | None = None
) -> None:
    """Store consecutive elements. Lanes outside `mask` access no memory."""
    pointer = builder.bitcast(pointer, value.type.as_pointer())
    if mask is None:
        builder.store(value, pointer, align=1)
    else:
        name = f"llvm.masked.store.{mangle_type(value.type)}.p0"
        call_external(builder, name, ir.VoidType(), [value, pointer, INT32(1), mask])


def _compute_lane_pointers(
    builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value, vector_type: ir.VectorType
) -> ir.Value:
    lanes = vector_type.count
    offsets = builder.mul(splat(builder, stride, lanes), constant_vector(INT64, range(lanes)))
    addresses = builder.add(splat(builder, builder.ptrtoint(pointer, INT64), lanes), offsets)
    return builder.inttoptr(addresses, ir.VectorType(vector_type.element.as_pointer(), lanes))


def gather(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    stride: ir.Value,
    vector_type: ir.VectorType,
    mask: ir.Value | None = None,
) -> ir.Value:
    """Load elements that are `stride` bytes apart."""
    pointers = _compute_lane_pointers(builder, pointer, stride, vector_type)
    mask = constant_vector(BIT, [1] * vector_type.count) if mask is None else mask
    name = f"llvm.masked.gather.{mangle_type(vector_type)}.{mangle_type(pointers.type)}"
    return call_external(builder, name, vector_type, [pointers, INT32(1), mask, vector_type(None)])


def scatter(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    stride: ir.Value,
    value: ir.Value,
    mask: ir.Value | None = None,
) -> None:
    """Store elements `stride` bytes apart."""
    pointers = _compute_lane_pointers(builder, pointer, stride, value.type)
    mask = constant_vector(BIT, [1] * value.type.count) if mask is None else mask
    name = f"llvm.masked.scatter.{mangle_type(value.type)}.{mangle_type(pointers.type)}"
    call_external(builder, name, ir.VoidType(), [value, pointers, INT32(1), mask])


def transpose(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose a square matrix of `vectors`, in log2(lanes) rounds of interleaving."""
    lanes = len(vectors)
    interleaved = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    masks = constant_vector(INT32, interleaved[:lanes]), constant_vector(INT32, interleaved[lanes:])
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[: lanes // 2], vectors[lanes // 2 :], strict=True)
        vectors = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
    return vectors


def reduce_lanes(
    builder: ir.IRBuilder, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    """Reduce the lanes of `vector` to a scalar, pairwise."""
    while (lanes := vector.type.count) > 1:
        low, high = (
            builder.shuffle_vector(vector, vector, constant_vector(INT32, half))
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        vector = combine(low, high)
    return builder.extract_element(vector, INT32(0))
