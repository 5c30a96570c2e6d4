"""Matrix products with a small right operand: one block per row, with the bias fused."""

import functools
import math

import numpy as np

from optim.runtime import Array
from optim.runtime.arrays import get_element_strides
from optim.runtime.cuda.programs import VECTOR_BYTES, Program, define_types, launch_program

from .layout import ArrayLayout, get_layout

BLOCK_SIZE = 512
MAX_MULTIPLICATION_COUNT = 1 << 23
MAX_ROW_COUNT = 1024
MAX_LOAD_COUNT = 1 << 14  # per block, each of which reads all of the right operand
MAX_LANE_COUNT = 32

_FIELDS = """
const T *a, *b, *bias; T* out;
long long depth, column_count;
long long a_row_stride, a_column_stride, b_row_stride, b_column_stride;
long long out_row_stride, out_column_stride, bias_stride;
long long has_bias, accumulate, lane_count, adjacent_lanes;
double scale;
"""

# `lane_count` threads compute each vector of WIDTH columns. They are consecutive threads if
# `adjacent_lanes`, which suits a column-major b.
_BODY = """
__shared__ T partial_sums[BLOCK_SIZE * WIDTH];
const unsigned lanes = lane_count;
const unsigned vector_count = blockDim.x / lanes;
const unsigned tile_width = vector_count * WIDTH;
const unsigned lane = adjacent_lanes ? threadIdx.x % lanes : threadIdx.x / vector_count;
const unsigned offset = WIDTH * (adjacent_lanes ? threadIdx.x / lanes : threadIdx.x % vector_count);
const T* a_row = a + blockIdx.x * a_row_stride;
for (int first = 0; first < column_count; first += tile_width) {
    if (first + offset < column_count) {
        const T* b_column = b + (first + offset) * b_column_stride;
        T sums[WIDTH] = {};
        #pragma unroll 8
        for (int k = lane; k < (int)depth; k += lanes) {
            const Vector vector = *(const Vector*)(b_column + k * b_row_stride);
            const T factor = a_row[k * a_column_stride];
            for (int j = 0; j < WIDTH; j++) sums[j] += factor * vector.values[j];
        }
        for (int j = 0; j < WIDTH; j++) partial_sums[lane * tile_width + offset + j] = sums[j];
    }
    __syncthreads();
    for (int j = threadIdx.x; j < tile_width && first + j < column_count; j += blockDim.x) {
        T* result = out + blockIdx.x * out_row_stride + (first + j) * out_column_stride;
        T addend = has_bias ? bias[(first + j) * bias_stride] : (T)0;
        if (accumulate) addend += *result;
        T sum = 0;
        for (unsigned i = 0; i < lanes; i++) sum += partial_sums[i * tile_width + j];
        *result = (T)scale * sum + addend;
    }
    __syncthreads();
}
"""


@functools.cache
def _create_program(dtype: np.dtype, vector_width: int) -> Program:
    definitions = f"""{define_types(dtype, 0)}
enum {{ WIDTH = {vector_width}, BLOCK_SIZE = {BLOCK_SIZE} }};
struct alignas({vector_width * dtype.itemsize}) Vector {{ T values[WIDTH]; }};"""
    return Program("small_product", definitions, _FIELDS, _BODY, BLOCK_SIZE)


def _get_vector_width(b: ArrayLayout) -> int:
    """The number of elements of `b` that one load can read."""
    byte_offsets = b.address, b.strides[0], b.shape[1] * b.itemsize
    is_aligned = not any(offset % VECTOR_BYTES for offset in byte_offsets)
    return VECTOR_BYTES // b.itemsize if is_aligned and b.strides[1] == b.itemsize else 1


def is_small_product(a: ArrayLayout, b: ArrayLayout) -> bool:
    return (
        len(a.shape) == 2
        and a.shape[0] <= MAX_ROW_COUNT
        and a.shape[0] * math.prod(b.shape) <= MAX_MULTIPLICATION_COUNT
        and math.prod(b.shape) <= MAX_LOAD_COUNT * _get_vector_width(b)
    )


def multiply_small_matrices(
    out: Array, a: Array, b: Array, bias: Array | None, scale: float, accumulate: bool
) -> None:
    depth, column_count = b.shape
    vector_width = _get_vector_width(get_layout(b))
    adjacent_lanes = vector_width == 1 and abs(b.strides[0]) < abs(b.strides[1])
    preferred_lane_count = max(
        BLOCK_SIZE * vector_width // column_count, 8 if adjacent_lanes else 1
    )
    lane_count = 1 << (min(preferred_lane_count, depth, MAX_LANE_COUNT).bit_length() - 1)
    bias_argument = b if bias is None else bias  # not read if there is no bias
    integers = (
        depth,
        column_count,
        *get_element_strides(a),
        *get_element_strides(b),
        *get_element_strides(out),
        get_element_strides(bias_argument)[0],
        bias is not None,
        accumulate,
        lane_count,
        adjacent_lanes,
    )
    program = _create_program(a.dtype, vector_width)
    launch_program(program, (len(a),), [a, b, bias_argument, out], integers, [scale])
