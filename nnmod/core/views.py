"""Moving arrays to other memory so that those that overlap still overlap."""

from collections.abc import Iterable

import numpy as np

from optim.runtime import Array, Shape, is_array, namespace, on_gpu
from optim.runtime.arrays import get_element_strides

from ..kernels.memory import get_address as get_address
from ..kernels.memory import get_allocation_id as get_allocation_id
from .devices import copy_into


def get_base(array: Array) -> Array:
    """The array that this one is a view of, or itself."""
    return array.base if is_array(array.base) else array


def get_byte_bounds(array: Array) -> tuple[int, int]:
    """The address of the first byte, and that of the byte after the last."""
    start = stop = get_address(array)
    for size, stride in zip(array.shape, array.strides, strict=True):
        extent = (size - 1) * stride
        start, stop = (start + extent, stop) if extent < 0 else (start, stop + extent)
    return start, stop + array.itemsize


def is_same_view(a: Array, b: Array) -> bool:
    if (get_address(a), a.shape, a.dtype) != (get_address(b), b.shape, b.dtype):
        return False
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def create_strided_view(vector: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    """A view of a contiguous vector. `offset` and `strides` count elements."""
    byte_strides = tuple(stride * vector.itemsize for stride in strides)
    if on_gpu(vector):
        return namespace(vector).lib.stride_tricks.as_strided(vector[offset:], shape, byte_strides)
    return np.ndarray(shape, vector.dtype, vector, offset * vector.itemsize, byte_strides)


class Region:
    """Arrays that overlap in memory, and so move together."""

    def __init__(self, arrays: list[Array]) -> None:
        self.arrays = arrays
        first = arrays[0]
        bounds = list(map(get_byte_bounds, arrays))
        self.start = min(start for start, _ in bounds)
        self.single = all(is_same_view(first, array) for array in arrays[1:])
        """Whether all are the same view, which may then be laid out in C order."""
        stop = max(stop for _, stop in bounds)
        self.size: int = first.size if self.single else (stop - self.start) // first.itemsize

    def get_view(self, array: Array, vector: Array) -> Array:
        """Where `array` lies if the region occupies `vector`."""
        if self.single:
            return vector.reshape(array.shape)
        offset = (get_address(array) - self.start) // array.itemsize
        return create_strided_view(vector, offset, array.shape, get_element_strides(array))

    def copy_to(self, vector: Array) -> dict[int, Array]:
        """Copy the region. Returns each array's new view, by the id of the old one."""
        if self.single:
            view = vector.reshape(self.arrays[0].shape)
            copy_into(view, self.arrays[0])
            return {id(array): view for array in self.arrays}
        moved = {id(array): self.get_view(array, vector) for array in self.arrays}
        for array in self.arrays:
            copy_into(moved[id(array)], array)
        return moved


def find_regions(arrays: Iterable[Array], neighbours: Iterable[Array] = ()) -> list[Region]:
    """Group `arrays` by overlap, in order. One of `neighbours` joins a group that it overlaps."""
    by_id = {id(array): array for array in arrays}
    required_count = len(by_id)
    candidates = list((by_id | {id(array): array for array in neighbours}).values())
    spans = [
        (on_gpu(a), *get_byte_bounds(a), index) for index, a in enumerate(candidates) if a.size
    ]
    groups: list[list[int]] = []
    group_is_on_gpu, group_stop = False, 0
    for is_on_gpu, start, stop, index in sorted(spans):
        if not groups or is_on_gpu != group_is_on_gpu or start >= group_stop:
            groups.append([])
            group_is_on_gpu, group_stop = is_on_gpu, stop
        groups[-1].append(index)
        group_stop = max(group_stop, stop)
    groups += [[index] for index, array in enumerate(candidates) if not array.size]
    ordered = sorted(sorted(group) for group in groups if min(group) < required_count)
    return [Region([candidates[index] for index in group]) for group in ordered]
