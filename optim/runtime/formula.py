"""Pointwise mathematics, written once in NumPy's notation and compiled into one pass."""

import functools
import sys
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .arrays import (
    FLOATS,
    Array,
    Shape,
    SymbolicArray,
    SymbolicScalar,
    get_dense_strides,
    is_array,
    on_gpu,
)
from .axes import broadcast_strides, leading_order
from .caches import clear_callbacks, record_plan_size
from .context import TRACER, USE_REFERENCE, invalidate_trace
from .memory import empty
from .trace import ARRAY, NUMBER, trace

type Axes = int | tuple[int, ...] | None
type Reduction = tuple[str, Axes] | None
type Operands = tuple[Any, ...]
type Plan = Callable[[Operands, list[Array]], None]
"""Computes a formula into one array for each of its results that is not None."""


class Formula:
    """A function of arrays and numbers that is applied element by element.

        @formula
        def blend(a, b, fraction):
            return a + fraction * (b - a)

        blend(a, b, 0.25)               # a new array
        blend(a, b, 0.25, out=a)        # in place
        blend.sum(a, b, 0.25, axis=0)   # reduced in the same pass; the axis keeps size 1

    Arrays broadcast. Numbers may change from call to call at no cost, so the function cannot
    branch on them. Booleans, None and strings are fixed at compile time, so it can. A function
    that returns a tuple fills several arrays in the same pass; a None in it fills nothing.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = name or function.__name__.strip("_<>").replace("lambda", "formula")
        self._calls: dict[tuple[object, ...], Callable[[Operands, Any], Any]] = {}
        self._layouts: dict[tuple[object, ...], ResultLayout] = {}

    def __call__(self, *operands: object, out: object = None) -> Any:
        return self.apply(operands, out, None)

    def sum(self, *operands: object, axis: Axes = None) -> Any:
        return self.apply(operands, None, ("sum", axis))

    def max(self, *operands: object, axis: Axes = None) -> Any:
        return self.apply(operands, None, ("max", axis))

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def apply(self, operands: Operands, out: Any, reduction: Reduction) -> Any:
        """Compute the results, or their reductions, into `out` or into new arrays."""
        if (tracer := TRACER.get()) is not None:
            operands, out = tuple(map(_normalize_operand, operands)), _normalize_operand(out)
            return tracer.record_formula(self, operands, out, reduction)
        # An optimizer's step on a small model is mostly this lookup, so its loops run in C.
        values = operands + out if type(out) is tuple else (*operands, out)
        types = tuple(map(type, values))
        if (masks := _classify_types(types)) is None:
            operands, out = tuple(map(_concretize_operand, operands)), _concretize_operand(out)
            return self.apply(operands, out, reduction)
        array_mask, constant_mask, get_layout = masks
        key = (
            types,
            len(operands),
            reduction,
            USE_REFERENCE.get(),
            *compress(values, constant_mask),
            *map(get_layout, compress(values, array_mask)),
        )
        call = self._calls.get(key)
        if call is None:
            record_plan_size(0)
            clear_callbacks[id(self._calls)] = self._calls.clear
            call = self._calls[key] = self._prepare_call(operands, out, reduction)
        return call(operands, out)

    def get_layout(self, operands: Operands, out: Any, reduction: Reduction) -> ResultLayout:
        """The layout of a call. Traces repeat the same calls, as in a loop over time steps."""
        key = len(operands), type(out), reduction, *map(_describe_value, operands + as_tuple(out))
        if (layout := self._layouts.get(key)) is None:
            record_plan_size(0)
            clear_callbacks[id(self._layouts)] = self._layouts.clear
            layout = self._layouts[key] = ResultLayout(self, operands, out, reduction)
        return layout

    def _prepare_call(
        self, operands: Operands, out: Any, reduction: Reduction
    ) -> Callable[[Operands, Any], Any]:
        """The function that serves all calls with these shapes, strides and kinds of operand."""
        layout = ResultLayout(self, operands, out, reduction)
        if any(value.dtype != layout.dtype for value in operands if is_array(value)):
            return lambda operands, out: self.apply(
                _convert_operands(operands, layout.dtype), out, reduction
            )
        run_plan = self._create_plan(operands, layout)

        def compute_new(operands: Operands, out: None) -> object:
            outputs = layout.allocate_outputs(operands)
            run_plan(operands, outputs)
            return layout.pack_results(outputs)

        def compute_into(operands: Operands, out: Any) -> object:
            outputs = layout.select_outputs(out)
            for output in outputs:
                if type(output) is np.ndarray and not output.flags.writeable:
                    raise ValueError("the array to be updated is read-only")
            run_plan(operands, outputs)
            return out

        return compute_new if out is None else compute_into

    def _create_plan(self, operands: Operands, layout: ResultLayout) -> Plan:
        if USE_REFERENCE.get() or (0 in layout.shape and not layout.is_on_gpu):
            return functools.partial(_run_reference, self.function, layout)
        if layout.reduction and not layout.has_default_strides:
            return functools.partial(self._reduce_and_copy, layout.reduction)
        if layout.is_on_gpu:
            from .cuda.plans import plan_formula as plan_for_gpu

            return plan_for_gpu(self.function, operands, layout)
        from .cpu.plans import plan_formula as plan_for_cpu

        return plan_for_cpu(self.function, operands, layout)

    def _reduce_and_copy(
        self, reduction: Reduction, operands: Operands, outputs: list[Array]
    ) -> None:
        results = as_tuple(self.apply(operands, None, reduction))
        pass_through(*(result for result in results if result is not None), out=tuple(outputs))


formula = Formula


class ResultLayout:
    """The shapes and strides of one formula call. It reads no values, so it also serves tracing."""

    def __init__(
        self, formula: Formula, operands: Operands, out: Any, reduction: Reduction
    ) -> None:
        self.result_mask = _get_result_mask(formula.function, tuple(map(get_kind, operands)))
        """Which entries of a tuple result are arrays; None if the result is not a tuple."""
        self.output_count = 1 if self.result_mask is None else sum(self.result_mask)
        self._first_array_index = next((i for i, v in enumerate(operands) if is_array(v)), 0)
        arrays = [value for value in operands if is_array(value)]
        outputs = [] if out is None else self._validate_out(formula.name, out)
        if not (all_arrays := outputs + arrays):
            raise TypeError(f"{formula.name} needs at least one array")
        self.is_on_gpu = on_gpu(all_arrays[0])
        if any(on_gpu(array) != self.is_on_gpu for array in all_arrays):
            raise TypeError(
                f"{formula.name} got arrays on both the CPU and the GPU; move them to one"
            )
        self.dtype = next((a.dtype for a in all_arrays if a.dtype in FLOATS), FLOATS[0])
        self.shape: Shape = np.broadcast_shapes(
            *(a.shape for a in (arrays if reduction else all_arrays))
        )
        """The shape that the operands broadcast to."""
        self.reduction = reduction
        self.reduced_axes = _normalize_axes(reduction, len(self.shape))
        self.output_shape = tuple(
            1 if axis in self.reduced_axes else size for axis, size in enumerate(self.shape)
        )
        for output in outputs:
            if (output.shape, output.dtype) != (self.output_shape, self.dtype):
                raise ValueError(
                    f"{formula.name} cannot write {self.dtype} {self.output_shape} "
                    f"into {output.dtype} {output.shape}"
                )
        self.operand_strides = [broadcast_strides(array, self.shape) for array in arrays]
        output_strides = [broadcast_strides(output, self.output_shape) for output in outputs]
        leading = output_strides if outputs and not reduction else self.operand_strides
        self.order = leading_order(self.shape, leading)
        """The order of the loops, and the memory order of new outputs."""
        dense_strides = get_dense_strides(self.output_shape, self.order, self.dtype.itemsize)
        self.output_strides = output_strides or [dense_strides] * self.output_count
        self.has_default_strides = all(
            size == 1 or stride == expected
            for strides in output_strides
            for size, stride, expected in zip(
                self.output_shape, strides, dense_strides, strict=True
            )
        )
        self._allocation_order = None if list(self.order) == sorted(self.order) else self.order

    def _validate_out(self, name: str, out: Any) -> list[Array]:
        entries = as_tuple(out)
        if len(entries) == len(self.result_mask or [True]):
            outputs = self.select_outputs(out)
            if all(map(is_array, outputs)):
                return outputs
        raise ValueError(f"{name}: out needs an array for each of the {self.output_count} results")

    def select_outputs(self, out: Any) -> list[Array]:
        """The arrays in the argument `out` that the formula fills."""
        return list(compress(out, self.result_mask or [True])) if type(out) is tuple else [out]

    def allocate_outputs(self, operands: Operands) -> list[Array]:
        like = operands[self._first_array_index]
        shape, order = self.output_shape, self._allocation_order
        return [empty(shape, like, order, self.dtype) for _ in range(self.output_count)]

    def pack_results(self, outputs: Sequence[Array]) -> object:
        """`outputs` in the structure that the formula's function returns."""
        if self.result_mask is None:
            return outputs[0]
        remaining = iter(outputs)
        return tuple(next(remaining) if is_filled else None for is_filled in self.result_mask)


@formula
def pass_through(*arrays: Array) -> tuple[Array, ...]:
    """The identity on several arrays. Plans reduce their partial results with it."""
    return arrays


def as_tuple(value: object) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def get_kind(operand: object) -> object:
    """ARRAY, NUMBER, or the operand itself if it is fixed at compile time."""
    if type(operand) in (float, int) or isinstance(operand, SymbolicScalar):
        return NUMBER
    return ARRAY if is_array(operand) else operand


def _describe_value(value: object) -> object:
    """All about an operand or an output that a `ResultLayout` depends on."""
    if is_array(value):
        return value.shape, value.strides, value.dtype, on_gpu(value)
    return get_kind(value)


@functools.lru_cache(4096)
def _get_result_mask(
    function: Callable[..., Any], kinds: tuple[object, ...]
) -> tuple[bool, ...] | None:
    expression = trace(function, kinds, {})
    mask = tuple(result is not None for result in expression.results)
    return mask if expression.returns_tuple else None


@functools.lru_cache(4096)
def _classify_types(
    types: tuple[type, ...],
) -> tuple[list[bool], list[bool], Callable[[Array], object]] | None:
    """Masks of the arrays and the compile-time constants, and a getter of an array's layout.

    None if an operand has to be converted first.
    """
    gpu_base = getattr(sys.modules.get("cupy"), "ndarray", ())
    gpu_types = {kind for kind in types if issubclass(kind, gpu_base)}
    if not {*types} <= {np.ndarray, float, int, bool, str, NoneType, *gpu_types}:
        return None
    array_mask = [kind is np.ndarray or kind in gpu_types for kind in types]
    constant_mask = [kind is bool or kind is str for kind in types]
    if gpu_types and np.ndarray not in types:
        return array_mask, constant_mask, attrgetter("shape", "strides", "dtype", "data.device_id")
    return array_mask, constant_mask, attrgetter("shape", "strides", "dtype")


def _concretize_operand(value: object) -> object:
    """Like `_normalize_operand`, outside a trace. A symbolic array raises `UntraceableError`."""
    if type(value) is tuple and not any(isinstance(item, tuple) for item in value):
        return tuple(map(_concretize_operand, value))
    if isinstance(value, SymbolicArray | SymbolicScalar):
        return np.asarray(value).item()
    return _normalize_operand(value)


def _normalize_axes(reduction: Reduction, rank: int) -> Shape:
    if reduction is None:
        return ()
    return tuple(range(rank)) if reduction[1] is None else normalize_axis_tuple(reduction[1], rank)


def _normalize_operand(value: Any) -> object:
    """NumPy scalars become Python's, and subclasses of ndarray their base."""
    if type(value) is tuple and not any(isinstance(item, tuple) for item in value):
        return tuple(map(_normalize_operand, value))
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if value is None or isinstance(value, bool | str | SymbolicScalar) or is_array(value):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, int | float | np.integer | np.floating):
        return float(value)
    raise TypeError(f"a formula takes arrays and numbers, not {type(value).__name__}")


def _convert_operands(operands: Operands, dtype: np.dtype) -> Operands:
    invalidate_trace()
    return tuple(
        value.astype(dtype, copy=False) if is_array(value) else value for value in operands
    )


def _run_reference(
    function: Callable[..., Any], layout: ResultLayout, operands: Operands, outputs: list[Array]
) -> None:
    invalidate_trace()
    results = []
    with np.errstate(all="ignore"):
        for value in as_tuple(function(*operands)):
            if value is not None:
                # Always a copy: the value may be an operand that an output is about to overwrite.
                result = empty(layout.shape, outputs[0])
                result[...] = value
                if layout.reduction is not None:
                    reduce = getattr(result, layout.reduction[0])
                    result = reduce(axis=layout.reduced_axes, keepdims=True)
                results.append(result)
    for output, result in zip(outputs, results, strict=True):
        output[...] = result
