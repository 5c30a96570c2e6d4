"""The memory layouts in which GPU kernels and libraries take their operands."""

from typing import NamedTuple

from optim.runtime import Array, Shape, empty
from optim.runtime.arrays import get_dense_strides
from optim.runtime.cuda.driver import get_device_address

from .. import precision
from ..arrays import copy


class ArrayLayout(NamedTuple):
    """What decides how a kernel can access an array. A graph's views have one too."""

    shape: Shape
    strides: Shape
    itemsize: int
    address: int


class Storage(NamedTuple):
    """A dense array, whose leading corner holds the copy of an operand."""

    shape: Shape
    order: Shape


def get_layout(array: Array) -> ArrayLayout:
    return ArrayLayout(array.shape, array.strides, array.itemsize, get_device_address(array))


def allocate_storage(storage: Storage, like: Array) -> Array:
    """An uninitialized array of the shape of `like`."""
    return empty(storage.shape, like, storage.order)[tuple(map(slice, like.shape))]


def convert_to_storage(array: Array, storage: Storage | None) -> Array:
    return array if storage is None else copy(array, allocate_storage(storage, array))


def uses_tensor_cores(itemsize: int) -> bool:
    return itemsize == 4 and precision.chosen != "float32"


def get_axis_order(rank: int, channels_last: bool) -> Shape:
    """One of the two memory orders of a dense (N, C, *size) array."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def is_dense(array: Array | ArrayLayout, order: Shape) -> bool:
    dense_strides = get_dense_strides(array.shape, order, array.itemsize)
    axes = zip(array.shape, array.strides, dense_strides, strict=True)
    return all(size == 1 or stride == dense_stride for size, stride, dense_stride in axes)


def ensure_dense(array: Array, order: Shape) -> Array:
    """`array` if it is dense in `order`, otherwise such a copy."""
    return array if is_dense(array, order) else copy(array, empty(array.shape, array, order))
