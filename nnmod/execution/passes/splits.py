"""The axes along which an operation can be divided into independent parts."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optim.runtime.arrays import FLOATS

from ...kernels import convolution, pooling
from ...kernels.geometry import ConvolutionGeometry
from ...kernels.matrices import MATMUL
from ...kernels.memory import get_address
from ..graph import Operation, View
from ..primitives import Elementwise, WithEpilogue
from ..traced_scalar import TracedScalar

MIN_PRODUCT_ROWS = 12  # in one part; with fewer, the microkernel is bound by its loads
MIN_WINOGRAD_POSITIONS = 256  # likewise, as each row is a patch of 16 positions

_POOLING_PRIMITIVES = (
    pooling.MAX_POOL,
    pooling.SCATTER_TO_ARGMAX,
    pooling.GATHER_AT_ARGMAX,
    pooling.SUM_POOL,
    pooling.SUM_POOL_BACKWARD,
)


class Split(NamedTuple):
    """A division of an operation along one axis of its iteration space."""

    axes: tuple[int | None, ...]
    """For each output and then each input, its divided axis.

    An input with None is shared by the parts, and an output with None is a sum over them.
    """
    extent: int
    min_length: int = 1

    @property
    def is_sum(self) -> bool:
        return self.axes[0] is None

    def iter_views(self, operation: Operation) -> Iterator[tuple[View, int | None]]:
        values = *operation.outputs, *operation.inputs
        return ((v, axis) for v, axis in zip(values, self.axes, strict=True) if type(v) is View)


def find_splits(operation: Operation) -> list[Split]:
    values = *operation.outputs, *operation.inputs
    views = [value for value in values if type(value) is View]
    dtypes = {view.dtype for view in views} - {np.dtype(np.int32)}
    if (
        operation.is_observed
        or any(type(value) is TracedScalar for value in values)
        or len(dtypes) != 1
        or dtypes.isdisjoint(FLOATS)
        or not all(view.size and view.offset % view.dtype.itemsize == 0 for view in views)
    ):
        return []
    primitive = operation.primitive
    if isinstance(primitive, Elementwise):
        has_one_dtype = len({view.dtype for view in views}) == 1
        return _split_formula(primitive, values, views) if has_one_dtype else []
    has_epilogue = isinstance(primitive, WithEpilogue)
    if isinstance(primitive, WithEpilogue):
        primitive = primitive.producer

    def create_split(axes: dict[int, int], min_length: int = 1) -> Split:
        """`axes` is by position in `values`. An epilogue's addend is divided like the output."""
        if has_epilogue and values[-1] is not None:
            axes[len(values) - 1] = axes[0]
        position, axis = next(iter(axes.items()))
        all_axes = tuple(axes.get(index) for index in range(len(values)))
        return Split(all_axes, views[position].shape[axis], min_length)

    if primitive is MATMUL:
        if len(views[0].shape) == 3:
            return [create_split({0: 0, 1: 0, 2: 0})]
        splits = [create_split({0: 0, 1: 0}, MIN_PRODUCT_ROWS)]
        is_plain = not has_epilogue and values[3] is None
        return [*splits, create_split({1: 1, 2: 0})] if is_plain else splits
    if primitive in (convolution.CONVOLVE, convolution.CONVOLVE_TRANSPOSED):
        return [create_split({0: 0, 1: 0}, _count_min_samples(operation, views[2], views[:2]))]
    if primitive is convolution.ACCUMULATE_WEIGHT_GRADIENT:
        return [create_split({1: 0, 2: 0}, _count_min_samples(operation, views[0], views[1:]))]
    if primitive in _POOLING_PRIMITIVES:
        return [create_split(dict.fromkeys(range(len(views)), 0))]
    return []


def _split_formula(
    primitive: Elementwise, values: tuple[object, ...], views: list[View]
) -> list[Split]:
    shape = np.broadcast_shapes(*(view.shape for view in views))
    can_sum = primitive.reduction is not None and primitive.reduction[0] == "sum"
    splits = []
    for axis in range(-len(shape), 0):
        axes = tuple(
            len(value.shape) + axis
            if type(value) is View and len(value.shape) >= -axis and value.shape[axis] > 1
            else None
            for value in values
        )
        if shape[axis] > 1 and (axes[0] is not None or can_sum):
            splits.append(Split(axes, shape[axis]))
    return splits


def _count_min_samples(operation: Operation, weight: View, images: list[View]) -> int:
    geometry = next(value for value in operation.inputs if isinstance(value, ConvolutionGeometry))
    may_use_winograd = weight.shape[2:] in ((3, 3), (5, 5)) and geometry.has_unit_steps()
    position_count = MIN_WINOGRAD_POSITIONS if may_use_winograd else 3 * MIN_PRODUCT_ROWS
    return math.ceil(position_count / min(math.prod(view.shape[2:]) for view in images))


def get_period(view: View, axis: int | None) -> int | None:
    """The number of bytes after which the parts of `view` along `axis` repeat in its buffer.

    Part k of n then lies within the bytes whose offset modulo the period is in the k-th n-th of
    it. So the parts of views with equal periods overlap only if they have the same index. The
    period is 0 if all parts are the same memory, and None if they are not separated like this.
    """
    if axis is None or view.strides[axis] == 0:
        return 0
    stride = view.strides[axis]
    period = stride * view.shape[axis]
    memory = view.buffer.memory
    if stride < 0 or (view.buffer.is_external and memory is None):
        return None
    origin = 0 if memory is None else get_address(memory)
    stop = (view.offset - origin) % period + view.dtype.itemsize
    for index, (length, other_stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if index != axis and length > 1 and other_stride % period:
            if other_stride < 0:
                return None
            stop += (length - 1) * other_stride
    # Dividing the innermost axis of a matrix would leave short vectors.
    is_innermost = stride == view.dtype.itemsize and view.size > view.shape[axis]
    return period if stop <= stride and not is_innermost else None


def slice_first_part(view: View, axis: int, part_count: int) -> View:
    length = view.shape[axis] // part_count
    shape = (*view.shape[:axis], length, *view.shape[axis + 1 :])
    array = None if view.array is None else view.array[(slice(None),) * axis + (slice(length),)]
    return dataclasses.replace(view, shape=shape, array=array)
