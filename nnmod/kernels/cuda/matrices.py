"""Matrix products through cuBLAS, whose matrices are column-major."""

import functools
import math
from ctypes import c_longlong, c_size_t

import numpy as np

from optim.runtime import Array, Shape, empty, invalidate_trace
from optim.runtime.arrays import get_element_strides
from optim.runtime.cuda.driver import get_device_id
from optim.runtime.cuda.launch import launch
from optim.runtime.cuda.programs import VECTOR_BYTES

from .. import precision, reference
from ..arrays import add, copy
from .layout import (
    ArrayLayout,
    Storage,
    allocate_storage,
    convert_to_storage,
    get_layout,
    uses_tensor_cores,
)
from .libraries import create_scalar_pointer, get_handle, get_pointer
from .small_products import is_small_product, multiply_small_matrices

# The workspace holds partial results. Without one, cuBLAS would allocate inside a CUDA graph.
MIN_WORKSPACE_BYTES = 1 << 18
MAX_WORKSPACE_BYTES = 32 << 20
MAX_DIMENSION = 2**31 - 1
# The fastest tensor core kernels need every column at a multiple of 16 bytes. An aligned copy of a
# matrix pays in a product of this many multiplications that uses each element this many times.
MIN_ALIGNED_MULTIPLICATION_COUNT = 1 << 28
MIN_ALIGNED_USE_COUNT = 256

# From cublas_api.h and library_types.h.
_DATA_TYPES = {4: 0, 8: 1}  # by item size
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "bfloat16": 75, "tf32": 77}
_NO_TRANSPOSE = 0
_TRANSPOSE = 1
_DEFAULT_ALGORITHM = -1


def _get_leading_dimension(matrix: Array) -> int | None:
    """The stride between columns, in elements, or None if `matrix` is not column-major."""
    row_count, column_count = matrix.shape[-2:]
    strides = get_element_strides(matrix)
    leading_dimension = strides[-1] if column_count > 1 else row_count
    has_dense_columns = row_count == 1 or strides[-2] == 1
    has_valid_batch_stride = matrix.ndim == 2 or strides[0] >= 0
    is_in_range = row_count <= leading_dimension <= MAX_DIMENSION
    is_column_major = has_dense_columns and has_valid_batch_stride and is_in_range
    return leading_dimension if is_column_major else None


def _transpose_matrix(matrix: Array) -> Array:
    return matrix.swapaxes(-1, -2)


def _get_stored_leading_dimension(matrix: Array) -> int | None:
    """The leading dimension of `matrix` or of its transpose; None if cuBLAS can address neither."""
    return _get_leading_dimension(matrix) or _get_leading_dimension(_transpose_matrix(matrix))


def _describe_matrix(matrix: Array) -> tuple[object, ...]:
    batch_stride = get_element_strides(matrix)[0] if matrix.ndim == 3 else 0
    return (
        get_pointer(matrix),
        _DATA_TYPES[matrix.itemsize],
        _get_stored_leading_dimension(matrix),
        c_longlong(batch_stride),
    )


def _choose_aligned_storage(matrix: ArrayLayout, use_count: int) -> Storage | None:
    """The aligned copy of `matrix`, if that pays. It has the same memory order."""
    multiplication_count = use_count * math.prod(matrix.shape)
    if (
        not uses_tensor_cores(matrix.itemsize)
        or use_count < MIN_ALIGNED_USE_COUNT
        or multiplication_count < MIN_ALIGNED_MULTIPLICATION_COUNT
    ):
        return None
    rank = len(matrix.shape)
    fastest_axis = rank - 2 if matrix.strides[-2] == matrix.itemsize else rank - 1
    outer_axes = [axis for axis in range(rank) if axis != fastest_axis]
    offsets = matrix.address, *(matrix.strides[axis] for axis in outer_axes)
    is_contiguous = matrix.strides[fastest_axis] == matrix.itemsize
    if is_contiguous and not any(offset % VECTOR_BYTES for offset in offsets):
        return None
    shape = list(matrix.shape)
    shape[fastest_axis] += -shape[fastest_axis] % (VECTOR_BYTES // matrix.itemsize)
    return Storage(tuple(shape), (*outer_axes, fastest_axis))


def choose_operand_storages(a: ArrayLayout, b: ArrayLayout) -> list[Storage | None]:
    """For each operand of `a @ b`, the copy that cuBLAS should get instead, or None."""
    return [_choose_aligned_storage(a, b.shape[-1]), _choose_aligned_storage(b, a.shape[-2])]


def _launch_gemm(out: Array, a: Array, b: Array, scale: float, accumulate: bool) -> None:
    """out = scale * a @ b, added to its previous value if `accumulate`."""
    a, b = map(convert_to_storage, (a, b), choose_operand_storages(get_layout(a), get_layout(b)))
    a, b = (x if _get_stored_leading_dimension(x) else copy(x, empty(x.shape, x)) for x in (a, b))
    if not _get_leading_dimension(out):
        a, b, out = map(_transpose_matrix, (b, a, out))
    arguments = (
        *(_NO_TRANSPOSE if _get_leading_dimension(x) else _TRANSPOSE for x in (a, b)),
        *out.shape[-2:],
        a.shape[-1],
        create_scalar_pointer(scale, out),
        *_describe_matrix(a),
        *_describe_matrix(b),
        create_scalar_pointer(accumulate, out),
        *_describe_matrix(out),
        len(out) if out.ndim == 3 else 1,
        _COMPUTE_TYPES[precision.chosen if out.itemsize == 4 else "float64"],
        _DEFAULT_ALGORITHM,
    )
    workspace_bytes = min(max(16 * out.nbytes, MIN_WORKSPACE_BYTES), MAX_WORKSPACE_BYTES)
    workspace = empty((workspace_bytes,), out, dtype=np.uint8)
    call = functools.partial(
        get_handle("cublas", get_device_id(out)).call_functions,
        # Binding the handle to a stream resets its workspace, so each launch sets it.
        ("SetWorkspace_v2", (get_pointer(workspace), c_size_t(workspace_bytes))),
        ("GemmStridedBatchedEx", arguments),
    )
    launch(call, [a, b, out, workspace])


def choose_matmul_order(a: Array, b: Array) -> Shape:
    return tuple(range(a.ndim))


def matmul(
    out: Array, a: Array, b: Array, bias: Array | None, scale: float, accumulate: bool
) -> None:
    if not (a.size and b.size) or max(*a.shape, *b.shape) > MAX_DIMENSION:
        invalidate_trace()
        reference.matmul(out, a, b, bias, scale, accumulate)
    elif is_small_product(get_layout(a), get_layout(b)):
        multiply_small_matrices(out, a, b, bias, scale, accumulate)
    else:
        _multiply_with_cublas(out, a, b, bias, scale, accumulate)


def _multiply_with_cublas(
    out: Array, a: Array, b: Array, bias: Array | None, scale: float, accumulate: bool
) -> None:
    storage = _choose_aligned_storage(get_layout(out), a.shape[-1])
    if storage is None and _get_stored_leading_dimension(out):
        _launch_gemm(out, a, b, scale, accumulate)
        terms = [out]
    else:
        product = empty(out.shape, out) if storage is None else allocate_storage(storage, out)
        _launch_gemm(product, a, b, scale, False)
        terms = [out, product] if accumulate else [product]
    if bias is not None:
        terms.append(bias)
    if terms[-1] is not out:
        add(*terms, out=out)
