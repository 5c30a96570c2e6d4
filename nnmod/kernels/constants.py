"""Weights that never change, as an InferenceSession's do, and the arrays derived from them."""

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any

from optim.runtime import Array, is_array
from optim.runtime.arrays import SymbolicArray
from optim.runtime.context import LAUNCH_RECORDER, TRACER, run_with

from .memory import get_address, get_allocation, get_allocation_id


class ConstantPool:
    """A set of immutable arrays, with a cache of pure functions of them that all graphs share."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._allocations: dict[int, object] = {}  # references, so that no address is reused
        self._results: dict[Hashable, Any] = {}
        self._add_arrays(arrays)

    def _add_arrays(self, values: Iterable[object]) -> None:
        for array in filter(is_array, values):
            self._allocations[get_allocation_id(array)] = get_allocation(array)

    def discard_array(self, array: Array) -> None:
        """Stop treating the memory of `array` as constant."""
        self._allocations.pop(get_allocation_id(array), None)

    def __contains__(self, array: Array) -> bool:
        is_real = not isinstance(array, SymbolicArray)
        return is_real and get_allocation_id(array) in self._allocations

    def compute_once[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, an array or a tuple of arrays, which become constants too."""
        key = function, *map(_describe_argument, arguments)
        if key not in self._results:
            result = self._call_function(function, *arguments)
            self._add_arrays(result if isinstance(result, tuple) else [result])
            self._results[key] = result
        return self._results[key]

    def _call_function[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return run_with(TRACER, None, run_with, LAUNCH_RECORDER, None, function, *arguments)


def _describe_argument(value: Any) -> tuple[object, ...]:
    if is_array(value):
        return get_address(value), value.shape, value.strides, value.dtype
    return type(value), value


CONSTANTS: ContextVar[ConstantPool | None] = ContextVar("constants", default=None)
"""The pool of the graph that is being traced or lowered."""


def is_constant(array: Array) -> bool:
    return (pool := CONSTANTS.get()) is not None and array in pool


def prepare_weight[Result](function: Callable[..., Result], weight: Array, *options: Any) -> Result:
    """`function(weight, *options)`: once if `weight` is constant, and otherwise at every replay."""
    pool = CONSTANTS.get()
    if pool is None or weight not in pool:
        return function(weight, *options)
    return pool.compute_once(function, weight, *options)
