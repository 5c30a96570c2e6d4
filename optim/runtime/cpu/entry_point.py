"""Wrapping a Numba kernel in the C function `(arguments, start, stop)` that the pool calls."""

from collections.abc import Callable, Mapping, Sequence

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from .atomics import WORDS, Pointer
from .compiler import bind_globals, compile_function, inline
from .instructions import Intrinsic

_ENTRY_SIGNATURE = types.void(WORDS, types.int64, types.int64)
_SCALAR_TYPES = {int: types.int64, bool: types.int64, float: types.float64, bytes: WORDS}


def _create_unpacker(
    argument_types: list[types.Type], payload_index: int | None
) -> Callable[[Pointer], tuple[object, ...]]:
    """An intrinsic that loads a tuple of `argument_types` from consecutive 64-bit words."""

    @intrinsic
    def unpack_arguments(typing: Context, words: types.Type) -> Intrinsic:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            arguments: Sequence[ir.Value],
        ) -> ir.Value:
            values = []
            for index, argument_type in enumerate(argument_types):
                word = builder.gep(arguments[0], [ir.Constant(ir.IntType(64), index)])
                pointer_type = context.get_value_type(argument_type).as_pointer()
                is_payload = index == payload_index
                values.append(
                    word if is_payload else builder.load(builder.bitcast(word, pointer_type))
                )
            return context.make_tuple(builder, signature.return_type, values)

        return types.Tuple(argument_types)(words), emit

    return unpack_arguments


def compile_kernel(
    function: Callable[..., None], kinds: Sequence[np.dtype | type], constants: Mapping[str, object]
) -> int:
    """Compile `function(start, stop, *arguments)` and return the handle of its entry point.

    `kinds` has the dtype of each array argument and the type of each scalar one. `constants`
    override the globals of `function`.
    """
    argument_types = [
        types.CPointer(numba.from_dtype(kind))
        if isinstance(kind, np.dtype)
        else _SCALAR_TYPES[kind]
        for kind in kinds
    ]
    body = inline(bind_globals(function, **constants))
    unpack_arguments = _create_unpacker(
        argument_types, len(kinds) - 1 if kinds and kinds[-1] is bytes else None
    )

    def run_tasks(words: Pointer, start: int, stop: int) -> None:
        body(start, stop, *unpack_arguments(words))

    return compile_function(run_tasks, _ENTRY_SIGNATURE)
