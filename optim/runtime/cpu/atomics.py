"""Pointer arithmetic, atomic operations and indirect calls for Numba code."""

from typing import Any, Protocol

from llvmlite import ir
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic

from .instructions import INT32, INT64, Intrinsic, call_external, define_intrinsic
from .target import IS_ARM64, IS_X86

WORDS = types.CPointer(types.int64)
_FULL_SYSTEM_BARRIER = 15  # the option `sy` of Arm's barrier instructions


class Pointer(Protocol):
    """An array argument as a kernel sees it: an address, indexed without bounds checks."""

    def __getitem__(self, index: int, /) -> Any: ...

    def __setitem__(self, index: int, value: object, /) -> None: ...


@intrinsic
def offset(typing: Context, pointer: types.Type, count: types.Type) -> Intrinsic:
    """`pointer + count`, in elements."""
    return define_intrinsic(
        pointer(pointer, types.int64), lambda builder, base, index: builder.gep(base, [index])
    )


@intrinsic
def address_of(typing: Context, pointer: types.Type) -> Intrinsic:
    """`pointer` as an integer."""
    return define_intrinsic(
        types.int64(pointer), lambda builder, base: builder.ptrtoint(base, INT64)
    )


@intrinsic
def load_word(typing: Context, address: types.Type) -> Intrinsic:
    """The 64-bit integer at the integer `address`."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.load(builder.inttoptr(address, INT64.as_pointer()))

    return define_intrinsic(types.int64(types.int64), emit)


@intrinsic
def atomic_load(typing: Context, words: types.Type, index: types.Type) -> Intrinsic:
    """`words[index]`, with acquire ordering."""

    def emit(builder: ir.IRBuilder, words: ir.Value, index: ir.Value) -> ir.Value:
        return builder.load_atomic(builder.gep(words, [index]), "acquire", 8, typ=INT64)

    return define_intrinsic(types.int64(WORDS, types.int64), emit)


@intrinsic
def atomic_store(
    typing: Context, words: types.Type, index: types.Type, value: types.Type
) -> Intrinsic:
    """`words[index] = value`, with release ordering."""

    def emit(builder: ir.IRBuilder, words: ir.Value, index: ir.Value, value: ir.Value) -> None:
        builder.store_atomic(value, builder.gep(words, [index]), "release", 8)

    return define_intrinsic(types.void(WORDS, types.int64, types.int64), emit)


@intrinsic
def atomic_add(
    typing: Context, words: types.Type, index: types.Type, amount: types.Type
) -> Intrinsic:
    """`words[index] += amount`, with acquire and release ordering."""

    def emit(builder: ir.IRBuilder, words: ir.Value, index: ir.Value, amount: ir.Value) -> None:
        builder.atomic_rmw("add", builder.gep(words, [index]), amount, "acq_rel")

    return define_intrinsic(types.void(WORDS, types.int64, types.int64), emit)


@intrinsic
def compare_exchange(
    typing: Context, words: types.Type, index: types.Type, expected: types.Type, value: types.Type
) -> Intrinsic:
    """Store `value` in `words[index]` if that equals `expected`, and return whether it did."""

    def emit(
        builder: ir.IRBuilder, words: ir.Value, index: ir.Value, expected: ir.Value, value: ir.Value
    ) -> ir.Value:
        result = builder.cmpxchg(builder.gep(words, [index]), expected, value, "acq_rel", "acquire")
        return builder.extract_value(result, 1)

    return define_intrinsic(types.boolean(WORDS, types.int64, types.int64, types.int64), emit)


@intrinsic
def spin_loop_hint(typing: Context) -> Intrinsic:
    """Tell the processor that this thread is busy-waiting."""

    def emit(builder: ir.IRBuilder) -> None:
        if IS_X86:
            call_external(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
        elif IS_ARM64:  # `yield` is a no-op on cores without SMT, whereas `isb sy` stalls briefly
            call_external(builder, "llvm.aarch64.isb", ir.VoidType(), [INT32(_FULL_SYSTEM_BARRIER)])

    return define_intrinsic(types.void(), emit)


@intrinsic
def invoke(typing: Context, handle: types.Type, arguments: types.Type) -> Intrinsic:
    """Call the C function `handle` (see compiler.py) with a tuple of 64-bit integers."""
    argument_count = len(arguments)

    def emit(builder: ir.IRBuilder, handle: ir.Value, arguments: ir.Value) -> None:
        words = [builder.extract_value(arguments, index) for index in range(argument_count)]
        function_type = ir.FunctionType(ir.VoidType(), [INT64] * argument_count)
        address = builder.load(builder.inttoptr(handle, INT64.as_pointer()))
        builder.call(builder.inttoptr(address, function_type.as_pointer()), words)

    return define_intrinsic(types.void(types.int64, arguments), emit)
