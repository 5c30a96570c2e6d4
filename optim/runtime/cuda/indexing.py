"""Generating the address computations of a kernel over strided arrays.

Extents and strides are arguments, so one kernel serves all shapes with the same pattern of zero
and unit strides. Arithmetic has 32 bits where possible, and divides by multiplication.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..axes import Axis
from .programs import C_TYPES, VECTOR_BYTES

MAX_NARROW_INDEX = 2**30  # leaves room for a grid's surplus threads in an int

type StridePattern = tuple[tuple[int | None, ...], ...]
"""For each axis and array, the stride in elements if it is 0 or 1, and otherwise None."""

_VECTOR_DEFINITIONS = """
struct alignas(WIDTH * sizeof(T)) Vector { T values[WIDTH]; };
__device__ inline void load_strided(T* values, const T* p, Index stride, int count) {
    #pragma unroll
    for (int k = 0; k < WIDTH; k++) values[k] = p[k < count ? k * stride : 0];
}
__device__ inline void load_vector(T* values, const T* p, int count) {
    if (count < WIDTH) return load_strided(values, p, 1, count);
    const Vector vector = *(const Vector*)p;
    #pragma unroll
    for (int k = 0; k < WIDTH; k++) values[k] = vector.values[k];
}
__device__ inline void store_vector(const Vector& vector, T* p, int count) {
    if (count >= WIDTH) return (void)(*(Vector*)p = vector);
    #pragma unroll
    for (int k = 0; k < WIDTH; k++) if (k < count) p[k] = vector.values[k];
}
"""


def get_stride_pattern(axes: Sequence[Axis]) -> StridePattern:
    return tuple(tuple(s if s in (0, 1) else None for s in axis.strides) for axis in axes)


def needs_wide_indices(axes: Sequence[Axis]) -> bool:
    """Whether the element count or an offset is too large for 32 bits."""
    spans = [[abs(stride) * axis.extent for stride in axis.strides] for axis in axes]
    count = math.prod(max(axis.extent, 1) for axis in axes)
    return max(count, *map(sum, zip(*spans, strict=True)), 0) >= MAX_NARROW_INDEX


def define_index_types(dtype: np.dtype, is_wide: bool) -> str:
    """Define T, Index, and `divide`, which takes the constants of `compute_reciprocal`."""
    quotient = "n / divisor"
    if not is_wide:
        quotient = "(unsigned long long)(unsigned)n * (unsigned)multiplier >> (unsigned)shift"
    return f"""typedef {C_TYPES[dtype]} T;
typedef {"long long" if is_wide else "int"} Index;
__device__ inline Index divide(Index n, Index divisor, long long multiplier, long long shift) {{
    return {quotient};
}}
"""


def compute_reciprocal(divisor: int) -> tuple[int, int]:
    """(multiplier, shift), such that `n * multiplier >> shift == n // divisor` for n < 2^31."""
    divisor = max(divisor, 1)
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift


def list_axis_fields(pattern: StridePattern) -> list[str]:
    """The names of the integers that `list_axis_arguments` gives."""
    names = []
    for axis, strides in enumerate(pattern):
        names += [f"extent{axis}", f"multiplier{axis}", f"shift{axis}"]
        names += [f"stride{axis}_{i}" for i, stride in enumerate(strides) if stride is None]
    return names


def list_axis_arguments(axes: Sequence[Axis]) -> list[int]:
    integers = []
    for axis in axes:
        integers += [axis.extent, *compute_reciprocal(axis.extent)]
        integers += [stride for stride in axis.strides if stride not in (0, 1)]
    return integers


def format_size(axes: range) -> str:
    return " * ".join(f"(Index)extent{axis}" for axis in axes)


def format_coordinates(flat_index: str, axes: range) -> str:
    """Statements that unravel `flat_index`, in C order, into one index per axis."""
    lines = [f"Index index{axes[-1]} = {flat_index};"]
    for axis in reversed(axes[1:]):
        arguments = f"index{axis}, extent{axis}, multiplier{axis}, shift{axis}"
        lines.append(f"Index index{axis - 1} = divide({arguments});")
        lines.append(f"index{axis} -= index{axis - 1} * (Index)extent{axis};")
    return "\n".join(lines)


def format_stride(pattern: StridePattern, axis: int, array: int) -> str:
    stride = pattern[axis][array]
    return f"(Index)stride{axis}_{array}" if stride is None else str(stride)


def format_offset(pattern: StridePattern, array: int, axes: range) -> str:
    """The offset, in elements, of the indices along `axes` in the array `p{array}`."""
    used_axes = [axis for axis in axes if pattern[axis][array] != 0]
    terms = [f"index{axis} * {format_stride(pattern, axis, array)}" for axis in used_axes]
    return f"({' + '.join(terms) or 0})"


type Access = Literal["vector", "strided"]


class VectorLayout(NamedTuple):
    """How a kernel addresses its arrays. A thread takes `width` adjacent indices along `axis`."""

    dtype: np.dtype
    pattern: StridePattern
    is_wide: bool
    axis: int
    width: int
    accesses: tuple[Access, ...]

    def define_types(self) -> str:
        definitions = define_index_types(self.dtype, self.is_wide)
        return f"{definitions}enum {{ WIDTH = {self.width} }};{_VECTOR_DEFINITIONS}"

    def format_address(self, array: int) -> str:
        return f"p{array} + {format_offset(self.pattern, array, range(len(self.pattern)))}"

    def format_loads(self, array_count: int, valid_count: str = "WIDTH") -> str:
        """Statements that load `x{i}[WIDTH]`, of which the first `valid_count` are in bounds."""
        lines = []
        for i in range(array_count):
            arguments = f"x{i}, {self.format_address(i)}"
            if self.accesses[i] == "strided":
                arguments += f", {format_stride(self.pattern, self.axis, i)}"
            lines.append(f"T x{i}[WIDTH]; load_{self.accesses[i]}({arguments}, {valid_count});")
        return "\n".join(lines)


def get_vector_width(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize


def choose_accesses(
    axes: Sequence[Axis], vector_axis: int, width: int, are_aligned: Sequence[bool]
) -> tuple[Access, ...]:
    """For each array, whether one instruction can access `width` elements along `vector_axis`."""

    def choose_access(array: int) -> Access:
        strides = [axis.strides[array] for axis in axes]
        is_contiguous = strides.pop(vector_axis) == 1 and not any(s % width for s in strides)
        return "vector" if width == 1 or (is_contiguous and are_aligned[array]) else "strided"

    return tuple(map(choose_access, range(len(axes[0].strides))))
