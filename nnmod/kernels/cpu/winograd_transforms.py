"""The Winograd transforms of square image patches, vectorized over channels.

Along one axis, a patch holds the coefficients of a polynomial. The transform evaluates it at SPAN
points: 0, some pairs +p and -p, and infinity. Input patches are SPAN wide and overlap. Output
patches are OUTPUT_SPAN wide and do not overlap.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic

from optim.runtime.cpu.atomics import Pointer, offset
from optim.runtime.cpu.instructions import Intrinsic, define_intrinsic
from optim.runtime.cpu.launch import kernel
from optim.runtime.cpu.vectors import Register, full, load, registers, store

from .epilogue import clamp_vector

OUTPUT_SPAN = 4
MAX_POINT_COUNT = 64

# The positive points for each span. They round less than the usual 1, 2 and 1/2.
POSITIVE_POINTS = {6: (0.625, 1.5), 8: (0.5, 1.125, 1.75)}

# The transforms between an image and the points. Each TO_* is the transpose of its FROM_*.
FROM_INPUT, FROM_OUTPUT, TO_INPUT, TO_OUTPUT = range(4)

# The fields of a row of the patch table.
IMAGE_OFFSET = 0
POINTS_OFFSET = 1
VALID_MASK = 2  # bit SPAN * row + column is set if that element is inside the image
PATCH_FIELDS = 3

TRANSFORM = SPAN = LANES = 0  # compile-time constants that each launch sets


def _get_finite_points(span: int) -> np.ndarray:
    return np.array([0, *(sign * point for point in POSITIVE_POINTS[span] for sign in (1, -1))])


def _build_vandermonde(span: int, term_count: int) -> np.ndarray:
    finite_rows = _get_finite_points(span)[:, None] ** np.arange(term_count)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


def _build_input_transform(span: int) -> np.ndarray:
    """One row for each point: the polynomial whose roots are all the other finite points."""
    points = _get_finite_points(span)
    rows = [np.append(np.poly(np.delete(points, i))[::-1], 0) for i in range(span - 1)]
    return np.array([*rows, np.poly(points)[::-1]])


def build_filter_transform(span: int) -> np.ndarray:
    """The matrix that maps a flattened square filter to the span x span points."""
    points = _get_finite_points(span)
    denominators = np.append(np.prod(points[:, None] - points + np.eye(span - 1), axis=1), 1)
    one_axis = _build_vandermonde(span, span - OUTPUT_SPAN + 1) / denominators[:, None]
    return np.kron(one_axis, one_axis)


def _emit_dot_product(weights: np.ndarray, terms: Sequence[Register]) -> Register:
    # Starting with a term of weight 1 makes every other one a fused multiply-add.
    pairs = sorted(zip(weights, terms, strict=True), key=lambda pair: pair[0] != 1)
    products = [term if weight == 1 else term * weight for weight, term in pairs if weight]
    return sum(products[1:], products[0])


def _emit_product(matrix: np.ndarray, x: list[Register]) -> list[Register]:
    """matrix @ x. The rows of +p and -p differ only in the sign of their odd terms."""
    results = [_emit_dot_product(matrix[0], x)]
    for row in matrix[1:-1:2]:
        even = _emit_dot_product(row[::2], x[::2])
        odd = _emit_dot_product(row[1::2], x[1::2])
        results += [even + odd, even - odd]
    return [*results, _emit_dot_product(matrix[-1], x)]


def _emit_transposed_product(matrix: np.ndarray, x: list[Register]) -> list[Register]:
    """matrix.T @ x, using the same symmetry."""
    pairs = list(zip(x[1:-1:2], x[2:-1:2], strict=True))
    sums = [a + b for a, b in pairs]
    differences = [a - b for a, b in pairs]
    columns = matrix[[0, *range(1, len(x) - 1, 2), -1]].T
    return [
        _emit_dot_product(column, [x[0], *(differences if power % 2 else sums), x[-1]])
        for power, column in enumerate(columns)
    ]


@intrinsic(prefer_literal=True)
def _transform_line(
    typing: Context, line: types.Type, transform: types.Literal, span: types.Literal
) -> Intrinsic:
    """Transform the vectors in `line` in place, with straight-line code."""
    if transform.literal_value in (FROM_INPUT, TO_INPUT):
        matrix = _build_input_transform(span.literal_value)
    else:
        matrix = _build_vandermonde(span.literal_value, OUTPUT_SPAN)
    is_transposed = transform.literal_value in (TO_INPUT, TO_OUTPUT)
    emit_product = _emit_transposed_product if is_transposed else _emit_product
    input_count = matrix.shape[0 if is_transposed else 1]

    def emit(builder: ir.IRBuilder, vectors: ir.Value, *literals: ir.Value) -> None:
        inputs = [Register.load(builder, vectors, index) for index in range(input_count)]
        for index, result in enumerate(emit_product(matrix, inputs)):
            result.store(vectors, index)

    return define_intrinsic(types.void(line, transform, span), emit)


@kernel
def transform_to_points(
    start: int,
    stop: int,
    image: Pointer,
    points: Pointer,
    patches: Pointer,
    step_edges: Pointer,
    row_stride: int,
    column_stride: int,
    channel_count: int,
    point_stride: int,
    zeros: Pointer,
) -> None:
    """Transform the patches of `image`. Elements outside it are read from `zeros`."""
    width = SPAN if TRANSFORM == FROM_INPUT else OUTPUT_SPAN
    zero = full(image, 0, LANES)
    square = registers(zero, MAX_POINT_COUNT)
    line = registers(zero, SPAN)
    for index in range(step_edges[start], step_edges[stop]):
        patch = offset(patches, index * PATCH_FIELDS)
        valid_mask = patch[VALID_MASK]
        for channel in range(0, channel_count, LANES):
            origin = offset(image, patch[IMAGE_OFFSET] + channel)
            points_offset = patch[POINTS_OFFSET] + channel
            for i in range(width):
                for j in range(width):
                    source = offset(origin, i * row_stride + j * column_stride)
                    source = source if valid_mask >> (SPAN * i + j) & 1 else zeros
                    line[j] = load(source, 0, LANES, channel_count - channel)
                _transform_line(line, TRANSFORM, SPAN)
                for j in range(SPAN):
                    square[SPAN * i + j] = line[j]
            for j in range(SPAN):
                for i in range(width):
                    line[i] = square[SPAN * i + j]
                _transform_line(line, TRANSFORM, SPAN)
                for i in range(SPAN):
                    store(points, points_offset + (SPAN * i + j) * point_stride, line[i], LANES)


@kernel
def transform_from_points(
    start: int,
    stop: int,
    image: Pointer,
    points: Pointer,
    patches: Pointer,
    step_edges: Pointer,
    row_stride: int,
    column_stride: int,
    channel_count: int,
    point_stride: int,
    checksums: Pointer,
    bias: Pointer,
    addend: Pointer,
    has_addend: bool,
    low: float,
    high: float,
) -> None:
    """Store clip(patch + bias + addend, low, high). `addend` has the strides of `image`.

    `checksums` receives one vector per step: the sum of the results, to detect NaN and infinity.
    """
    width = SPAN if TRANSFORM == TO_INPUT else OUTPUT_SPAN
    zero = full(image, 0, LANES)
    square = registers(zero, MAX_POINT_COUNT)
    line = registers(zero, SPAN)
    checksum = zero
    for index in range(step_edges[start], step_edges[stop]):
        patch = offset(patches, index * PATCH_FIELDS)
        valid_mask = patch[VALID_MASK]
        for channel in range(0, channel_count, LANES):
            origin = patch[IMAGE_OFFSET] + channel
            remaining = channel_count - channel
            channel_bias = load(bias, channel, LANES, remaining)
            for j in range(SPAN):
                for i in range(SPAN):
                    source = patch[POINTS_OFFSET] + (SPAN * i + j) * point_stride + channel
                    line[i] = load(points, source, LANES, remaining)
                _transform_line(line, TRANSFORM, SPAN)
                for i in range(width):
                    square[SPAN * i + j] = line[i]
            for i in range(width):
                for j in range(SPAN):
                    line[j] = square[SPAN * i + j]
                _transform_line(line, TRANSFORM, SPAN)
                row_checksum = zero
                for j in range(width):
                    if valid_mask >> (SPAN * i + j) & 1:
                        position = origin + i * row_stride + j * column_stride
                        result = line[j]
                        if has_addend:
                            result = result + load(addend, position, LANES, remaining)
                        if TRANSFORM == TO_OUTPUT:
                            result = clamp_vector(result + channel_bias, image, (low, high), LANES)
                        store(image, position, result, remaining)
                        row_checksum = row_checksum + line[j]
                checksum = checksum + row_checksum
    store(checksums, start * LANES, checksum, LANES)
