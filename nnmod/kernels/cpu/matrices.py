"""Matrix products with the microkernel; dot and outer products with formulas."""

import math

import numpy as np

from optim.runtime import Array, Shape, empty, formula
from optim.runtime.arrays import get_element_strides
from optim.runtime.caches import cache_plans
from optim.runtime.cpu.launch import get_thread_count

from ..arrays import contiguous, multiply
from ..constants import is_constant, prepare_weight
from .epilogue import NO_EPILOGUE, Epilogue, finish_result
from .gemm_blocks import COPY_TRANSPOSED, IN_PLACE
from .gemm_plan import MIN_STEP_ROWS, GemmPlan, estimate_row_cost, pack_panels, split_panels
from .layout import compute_offsets

TRANSPOSE_COST = 0.7  # per element, in microkernel instructions
MAX_TRANSPOSED_ROWS = 1024  # with more rows in `a`, `b` is transposed once instead of per block
REUSE_THRESHOLD = 256  # an operand that is read this many times is copied to a better layout
MAX_CACHED_ELEMENTS = 1 << 18


@formula
def _finish_product(
    x: Array,
    y: Array | None,
    scale: float,
    bias: Array | None,
    addend: Array | None,
    *bounds: float,
) -> Array:
    result = scale * x if y is None else scale * x * y
    return finish_result.function(result if bias is None else result + bias, addend, *bounds)


def _has_contiguous_rows(x: np.ndarray) -> bool:
    return x.strides[-1] == x.itemsize or x.shape[-1] == 1


def _estimate_cost(a: np.ndarray, b: np.ndarray, out: np.ndarray | None) -> float:
    """The instructions for `a @ b`, including copies of `b` and `out` if their rows are strided."""
    row_count, depth = a.shape[-2:]
    column_count = b.shape[-1]
    copied = 0 if _has_contiguous_rows(b) or is_constant(b) else depth * column_count
    copied += 0 if out is None or _has_contiguous_rows(out) else 2 * row_count * column_count
    row_cost = estimate_row_cost(column_count, a.itemsize)
    return max(row_count, MIN_STEP_ROWS) * (depth + 6) * row_cost + TRANSPOSE_COST * copied


def choose_matmul_order(a: np.ndarray, b: np.ndarray) -> Shape:
    """Column-major if the transposed product is clearly cheaper, and row-major otherwise."""
    order = tuple(range(a.ndim))
    has_vector = 1 in (*a.shape[-2:], b.shape[-1])
    if not has_vector and 1.05 * _estimate_cost(b.mT, a.mT, None) < _estimate_cost(a, b, None):
        return (*order[:-2], order[-1], order[-2])
    return order


def matmul(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None,
    scale: float,
    accumulate: bool,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    row_count, depth = a.shape[-2:]
    if accumulate:
        epilogue = epilogue._replace(addend=out)
    terms = scale, bias, epilogue.addend, *(epilogue.bounds or ())
    if depth == 1:
        _finish_product(a, b, *terms, out=out)
    elif b.shape[-1] == 1:
        _finish_product(multiply.sum(a, b.mT, axis=-1), None, *terms, out=out)
    elif row_count == 1 and not (_has_contiguous_rows(b) or is_constant(b)):
        _finish_product(multiply.sum(b, a.mT, axis=-2), None, *terms, out=out)
    elif row_count > 1 and _estimate_cost(b.mT, a.mT, out.mT) < _estimate_cost(a, b, out):
        addend = None if epilogue.addend is None else epilogue.addend.mT
        _run_gemm(out.mT, b.mT, a.mT, bias, scale, epilogue._replace(addend=addend), True)
    else:
        _run_gemm(out, a, b, bias, scale, epilogue, False)


def _run_gemm(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None,
    scale: float,
    epilogue: Epilogue,
    has_row_bias: bool,
) -> None:
    if not _has_contiguous_rows(out):
        result = empty(out.shape, a)
        _run_gemm(result, a, b, bias, scale, NO_EPILOGUE, has_row_bias)
        finish_result(result, epilogue.addend, *(epilogue.bounds or ()), out=out)
        return
    if is_constant(b) or not (_has_contiguous_rows(b) or _should_transpose_per_block(a, b)):
        b = prepare_weight(pack_panels, b, 1, a.shape[-2] == 1)
    if out.shape[-1] >= REUSE_THRESHOLD and _causes_conflict_misses(a):
        a = contiguous(a)
    strides = map(get_element_strides, (a, b, out))
    plan = _plan_gemm(
        a.shape, out.shape[-1], *strides, a.itemsize, has_row_bias, get_thread_count()
    )
    bias = None if bias is None else contiguous(bias)
    plan.launch(a, b, out, bias, scale, epilogue, has_row_bias)


def _should_transpose_per_block(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether few blocks share each panel of `b`. Otherwise all of it is transposed first."""
    panel_count = math.prod(b.shape[:-2]) * len(split_panels(b.shape[-1], b.itemsize)[0])
    thread_count = get_thread_count()
    has_enough_panels = thread_count == 1 or panel_count >= 2 * thread_count
    return _has_contiguous_rows(b.mT) and a.shape[-2] <= MAX_TRANSPOSED_ROWS and has_enough_panels


def _causes_conflict_misses(a: np.ndarray) -> bool:
    """Whether reading one cache line per step along the depth uses only a few cache sets."""
    return a.size <= MAX_CACHED_ELEMENTS and a.strides[-1] % 512 == 0 and a.shape[-2] > 16


@cache_plans
def _plan_gemm(
    a_shape: Shape,
    column_count: int,
    a_strides: Shape,
    b_strides: Shape,
    out_strides: Shape,
    itemsize: int,
    has_row_bias: bool,
    thread_count: int,
) -> GemmPlan:
    *batch_shape, row_count, depth = a_shape
    is_transposed = b_strides[-1] != 1 and column_count > 1
    plan = GemmPlan(
        a_rows=np.arange(row_count) * a_strides[-2],
        a_depths=np.arange(depth) * a_strides[-1],
        out_rows=np.arange(row_count) * out_strides[-2],
        b_stride=b_strides[-1] if is_transposed else b_strides[-2],
        itemsize=itemsize,
        packing=COPY_TRANSPOSED if is_transposed else IN_PLACE,
    )
    batch_offsets = (
        compute_offsets(batch_shape, strides[: len(batch_shape)])
        for strides in (a_strides, b_strides, out_strides)
    )
    is_packed = len(b_strides) > len(a_shape)
    return plan.partition_blocks(
        column_count,
        (*batch_offsets, 0),
        thread_count,
        has_column_bias=not has_row_bias,
        panel_stride=b_strides[-3] if is_packed else None,
    )
