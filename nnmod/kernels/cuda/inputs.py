"""Filling a graph's input arrays from the host or the device, with one launch for a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim.array_like import convert_array_like
from optim.runtime import Array, Shape, on_gpu
from optim.runtime.cuda.driver import get_common_device, get_cupy, get_device_address
from optim.runtime.cuda.programs import C_TYPES, VECTOR_BYTES, Kernel, Program, choose_grid
from optim.runtime.registry import attach_entry

from ...trees import iter_leaves, map_arrays
from ..conditions import Condition
from .uploads import MAX_UPLOAD_BYTES, get_upload_ring
from .validation import CHECK_FIELDS, CHECK_STATEMENTS, get_validator

MAX_COPY_COUNT = 8  # per launch


@functools.cache
def _create_program(
    source_dtypes: tuple[np.dtype, ...], destination_dtypes: tuple[np.dtype, ...], has_check: bool
) -> Program:
    indices = range(len(source_dtypes))
    fields = [f"const {C_TYPES[source_dtypes[i]]}* source{i};" for i in indices]
    fields += [f"{C_TYPES[destination_dtypes[i]]}* destination{i};" for i in indices]
    fields += [f"long long count{i};" for i in indices]
    statements = [f"destination{i}[i] = source{i}[i];" for i in indices]
    if has_check:
        fields.append(CHECK_FIELDS)
        statements[-1] += f" const double value = source{indices[-1]}[i]; {CHECK_STATEMENTS}"
    body = "\n".join(f"FOR_EACH(i, count{i}) {{ {statements[i]} }}" for i in indices)
    return Program("copy_inputs", "typedef long long Index;", " ".join(fields), body)


class _Destination(NamedTuple):
    shape: Shape
    dtype: np.dtype
    size: int
    address: int


class _Upload(NamedTuple):
    """A source in a pinned buffer, from the byte `offset` to `stop`."""

    source_index: int
    shape: Shape
    dtype: np.dtype
    offset: int
    stop: int


class ArrayCopier:
    """Copies into up to MAX_COPY_COUNT arrays in C order, whose GPU must be the current device.

    It does not keep the arrays alive. With a `condition`, it checks the last source.
    """

    def __init__(self, arrays: Sequence[Array], condition: Condition | None = None) -> None:
        self._destinations = [
            _Destination(x.shape, x.dtype, x.size, get_device_address(x)) for x in arrays
        ]
        self._device = get_common_device(arrays)
        self._array_type = get_cupy().ndarray
        self._start_address = min(map(get_device_address, arrays))
        self._stop_address = max(get_device_address(x) + x.nbytes for x in arrays)
        self._kernels: dict[tuple[np.dtype, ...], Kernel] = {}
        self._validator = None
        self._check_integers: list[int] = []
        self._check_floats: list[float] = []
        if condition is not None:
            self._validator = get_validator(self._device)
            arguments = self._validator.get_check_arguments(condition)
            self._check_integers, self._check_floats = arguments

    def copy_arrays(self, sources: Sequence[Any]) -> None:
        sources = list(sources)  # which keeps converted arrays alive until the launch
        addresses = []
        dtypes = []
        uploads = []
        upload_bytes = 0
        for index, (shape, dtype, size, _) in enumerate(self._destinations):
            if not self._is_readable(source := sources[index], shape):
                source = sources[index] = convert_array_like(source)
                if not on_gpu(source) and upload_bytes + size * dtype.itemsize <= MAX_UPLOAD_BYTES:
                    uploads.append(upload := self._plan_upload(index, source, upload_bytes))
                    upload_bytes = upload.stop
                    addresses.append(0)
                    dtypes.append(upload.dtype)
                    continue
                source = sources[index] = _convert_source(source, shape, dtype)
            addresses.append(source.data.ptr)
            dtypes.append(source.dtype)
        kernel = self._get_kernel(tuple(dtypes))
        if self._validator is not None:
            self._validator.begin_check()
        if uploads:
            self._upload_and_launch(kernel, uploads, addresses, sources)
        else:
            kernel.enqueue(addresses, self._check_floats)

    def specialize_for_device(self, first: Any, second: Any) -> Callable[[Any, Any], bool] | None:
        """A faster copy and check of two device arrays with these layouts. It may decline."""
        shapes = (destination.shape for destination in self._destinations)
        if self._validator is None or not all(map(self._is_readable, (first, second), shapes)):
            return None
        enqueue = self._get_kernel((first.dtype, second.dtype)).enqueue
        begin_check = self._validator.begin_check
        floats = self._check_floats
        device = self._device
        start = self._start_address - first.nbytes, self._start_address - second.nbytes
        stop = self._stop_address

        def try_copying(first: Any, second: Any) -> bool:
            a, b = first.data, second.data
            is_overlapping = start[0] < a.ptr < stop or start[1] < b.ptr < stop
            if is_overlapping or not a.device_id == b.device_id == device:
                return False
            begin_check()
            enqueue((a.ptr, b.ptr), floats)
            return True

        return try_copying

    def specialize_for_host(self, *sources: Any) -> Callable[[Sequence[Any]], None] | None:
        """A faster `copy_arrays`, without the check, for NumPy arrays with the dtypes of these."""
        if any(type(source) is not np.ndarray for source in sources):
            return None
        uploads: list[_Upload] = []
        for index, source in enumerate(sources):
            uploads.append(self._plan_upload(index, source, uploads[-1].stop if index else 0))
        if uploads[-1].stop > MAX_UPLOAD_BYTES:
            return None
        kernel = self._get_kernel(tuple(upload.dtype for upload in uploads))
        return functools.partial(self._upload_and_launch, kernel, uploads, [0] * len(sources))

    def _is_readable(self, source: Any, shape: Shape) -> bool:
        """Whether the kernel can read `source` where it is, while it writes the destinations."""
        return (
            type(source) is self._array_type
            and source.flags.c_contiguous
            and source.shape == shape
            and source.dtype in C_TYPES
            and source.data.device_id == self._device
            and not self._start_address - source.nbytes < source.data.ptr < self._stop_address
        )

    def _plan_upload(self, index: int, source: np.ndarray, offset: int) -> _Upload:
        shape, dtype, size, _ = self._destinations[index]
        if source.itemsize < dtype.itemsize and source.dtype in C_TYPES:
            dtype = source.dtype  # the narrower type crosses the bus, such as uint8 for images
        nbytes = size * dtype.itemsize
        return _Upload(index, shape, dtype, offset, offset + nbytes + -nbytes % VECTOR_BYTES)

    def _upload_and_launch(
        self, kernel: Kernel, uploads: list[_Upload], addresses: list[int], sources: Sequence[Any]
    ) -> None:
        """This fills in the `addresses` of the `uploads`."""
        ring = get_upload_ring(self._device)
        nbytes = uploads[-1].stop
        with ring.lock:
            slot = ring.acquire_slot(nbytes)
            for index, shape, dtype, offset, _ in uploads:
                np.ndarray(shape, dtype, slot.host_bytes, offset)[...] = sources[index]
            base_address = ring.start_transfer(slot, nbytes)
            for index, _, _, offset, _ in uploads:
                addresses[index] = base_address + offset
            kernel.enqueue(addresses, self._check_floats)
            slot.consumed_event.record()

    def _get_kernel(self, source_dtypes: tuple[np.dtype, ...]) -> Kernel:
        if source_dtypes not in self._kernels:
            _, dtypes, counts, addresses = zip(*self._destinations, strict=True)
            program = _create_program(source_dtypes, dtypes, self._validator is not None)
            grid = choose_grid(max(*counts, 1))
            integers = [*addresses, *counts, *self._check_integers]
            arguments = len(counts), integers, len(self._check_floats)
            self._kernels[source_dtypes] = Kernel(program, self._device, grid, *arguments)
        return self._kernels[source_dtypes]


def _convert_source(source: Array, shape: Shape, dtype: np.dtype) -> Array:
    """A new dense array on the current device, with the values of `source`."""
    cupy = get_cupy()
    result = cupy.empty(shape, dtype)
    # Blocking, as CuPy would otherwise pin a copy of each pending upload.
    result[...] = cupy.asarray(source, blocking=True)
    return result


_copiers: dict[int, ArrayCopier] = {}  # by the id of the destination


def copy_input(buffer: Array, source: object) -> None:
    """`create_input_copier([buffer])([source])`, with a copier that lives as long as `buffer`."""
    if (copier := _copiers.get(id(buffer))) is None:
        attach_entry(_copiers, buffer, copier := ArrayCopier([buffer]))
    copier.copy_arrays((source,))


def create_input_copier(buffers: Sequence[Any]) -> Callable[[Sequence[Any]], None]:
    """A function that copies a list of trees into `buffers`, whose leaves are a graph's inputs.

    It takes device arrays, host arrays and numbers, and never waits for the work of the latest
    step. The caller may overwrite a host array as soon as it returns, and keeps `buffers` alive.
    """
    leaves = list(iter_leaves(buffers))
    starts = range(0, len(leaves), MAX_COPY_COUNT)
    copiers = [ArrayCopier(leaves[start : start + MAX_COPY_COUNT]) for start in starts]
    if len(copiers) == 1 and all(map(on_gpu, buffers)):
        return copiers[0].copy_arrays

    def copy_trees(trees: Sequence[Any]) -> None:
        sources: list[Any] = []
        map_arrays(lambda _, source: sources.append(source), buffers, trees)
        for start, copier in zip(starts, copiers, strict=True):
            copier.copy_arrays(sources[start : start + MAX_COPY_COUNT])

    return copy_trees
