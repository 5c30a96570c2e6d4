"""Specializing a formula's kernel for the shapes and strides of one call."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from ..arrays import Array, Shape
from ..axes import Axis, merge_axes
from ..formula import Operands, Plan, ResultLayout, get_kind, pass_through
from ..memory import empty
from ..trace import ARRAY, NUMBER, Expression, trace
from .driver import get_common_device
from .maps import configure_map
from .programs import VECTOR_BYTES, Kernel, Program
from .reductions import ReductionAxes, configure_reduction

# Fewer elements do not occupy a large GPU, so they are better spread over more threads.
MIN_VECTORIZED_SIZE = 1 << 18

type _Configurator = Callable[[Sequence[bool] | None], tuple[Program, Shape, list[int]]]
"""From whether each array is aligned for vectors, the program, the grid and the integers."""


@functools.lru_cache(4096)
def trace_formula(function: Callable[..., object], kinds: tuple[object, ...]) -> Expression:
    return trace(function, kinds, {})


def merge_element_axes(
    shape: Shape, strides: Sequence[Shape], order: Shape, itemsize: int
) -> list[Axis]:
    """The merged axes in `order`, at least one, with strides in elements instead of bytes."""
    element_strides = [tuple(stride // itemsize for stride in array) for array in strides]
    return merge_axes(shape, element_strides, order) or [Axis(1, (0,) * len(strides))]


def plan_formula(function: Callable[..., object], operands: Operands, layout: ResultLayout) -> Plan:
    kinds = tuple(map(get_kind, operands))
    expression = trace_formula(function, kinds)
    is_large = math.prod(layout.shape) >= MIN_VECTORIZED_SIZE
    if 0 in layout.output_shape:
        return lambda operands, outputs: None
    if layout.reduction is not None:
        return _plan_reduction(expression, kinds, layout, is_large)
    strides = layout.operand_strides + layout.output_strides
    axes = merge_element_axes(layout.shape, strides, layout.order, layout.dtype.itemsize)
    configure = functools.partial(configure_map, expression, layout.dtype, axes)
    return _create_launcher(configure, kinds, is_large)


def _create_launcher(configure: _Configurator, kinds: Sequence[object], uses_vectors: bool) -> Plan:
    """A plan with a kernel for each combination of aligned arrays, which a layout omits."""
    array_mask = [kind is ARRAY for kind in kinds]
    number_mask = [kind is NUMBER for kind in kinds]
    kernels: dict[tuple[bool, ...] | None, Kernel] = {}

    def launch_kernel(operands: Operands, results: list[Array]) -> None:
        arrays: list[Any] = [*compress(operands, array_mask), *results]
        addresses = [array.data.ptr for array in arrays]
        are_aligned = tuple([not x % VECTOR_BYTES for x in addresses]) if uses_vectors else None
        if (kernel := kernels.get(are_aligned)) is None:
            program, grid, integers = configure(are_aligned)
            device = get_common_device(arrays)
            kernel = Kernel(program, device, grid, len(arrays), integers, sum(number_mask))
            kernels[are_aligned] = kernel
        kernel.launch(arrays, addresses, [*compress(operands, number_mask)])

    return launch_kernel


def _get_reduction_axes(layout: ResultLayout) -> ReductionAxes:
    def merge_in_order(are_reduced: bool) -> list[Axis]:
        order = tuple(i for i in layout.order if (i in layout.reduced_axes) == are_reduced)
        return merge_element_axes(layout.shape, layout.operand_strides, order, itemsize)

    itemsize = layout.dtype.itemsize
    fastest_axis = next((axis for axis in reversed(layout.order) if layout.shape[axis] > 1), None)
    reduces_fastest_axis = fastest_axis is None or fastest_axis in layout.reduced_axes
    return ReductionAxes(merge_in_order(False), merge_in_order(True), reduces_fastest_axis)


def _plan_reduction(
    expression: Expression, kinds: Sequence[object], layout: ResultLayout, is_large: bool
) -> Plan:
    assert layout.reduction is not None
    operation = layout.reduction[0]
    axes = _get_reduction_axes(layout)
    width = axes.choose_width(expression, layout.dtype) if is_large else 1
    arguments = expression, layout.dtype, operation, axes, width
    configure = functools.partial(configure_reduction, *arguments)
    launch_kernel = _create_launcher(configure, kinds, width > 1)
    split_count = axes.choose_grid(width)[-1]
    # The leading axis holds the partial results. It is the fastest in memory.
    partial_shape = (split_count, *layout.output_shape)
    partial_order = (*(axis + 1 for axis in layout.order), 0)

    def reduce_in_stages(operands: Operands, outputs: list[Array]) -> None:
        partials = [empty(partial_shape, output, partial_order) for output in outputs]
        launch_kernel(operands, partials)
        pass_through.apply(tuple(partials), tuple(out[None] for out in outputs), (operation, 0))

    return reduce_in_stages if split_count > 1 else launch_kernel
