"""Stores arrays as views of memory blocks: shared memory is stored once and stays shared."""

import collections
import itertools
import math
from collections.abc import Iterator

import numpy as np

from optim.runtime import Array, Shape, on_gpu, to_host
from optim.runtime.arrays import get_element_strides

from ...core.storage import Storage
from ...core.views import Region, create_strided_view, find_regions, get_address
from ..limits import validate_view
from .file import DTYPES, Block, Reader, View

MAX_ZERO_RATIO = 100  # bytes of unstored gradients that a file may allocate per byte of its own
_MAX_PAIRWISE_ARRAYS = 100  # overlap tests are quadratic in the number of arrays


def pack_arrays(
    arrays: list[Array], stored_array_ids: set[int]
) -> tuple[list[Block], list[View], dict[str, list[np.ndarray]]]:
    """The blocks, a view for each of `arrays`, and the vectors to store for each dtype.

    A block is stored if one of its arrays is in `stored_array_ids`. The others load as zeros.
    """

    def is_required(regions: list[Region]) -> bool:
        return any(id(array) in stored_array_ids for region in regions for array in region.arrays)

    blocks: list[Block] = []
    views: dict[int, View] = {}
    vectors: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    zero_budget = 0
    # Required blocks come first, because their size sets the budget for zeros.
    for regions in sorted(_group_into_blocks(arrays), key=is_required, reverse=True):
        size = 0
        for region in regions:
            for array in region.arrays:
                views[id(array)] = _describe_view(array, region, len(blocks), size)
            size += region.size
        first = regions[0].arrays[0]
        byte_count = size * first.itemsize
        is_stored = is_required(regions) or byte_count > zero_budget
        zero_budget += MAX_ZERO_RATIO * byte_count if is_stored else -byte_count
        if is_stored and size:
            vectors[first.dtype.name] += map(_flatten_region, regions)
        is_flat = size > 0 and Storage.holding(first) is not None
        blocks.append(Block(dtype=first.dtype.name, size=size, stored=is_stored, flat=is_flat))
    return blocks, [views[id(array)] for array in arrays], vectors


def _group_into_blocks(arrays: list[Array]) -> Iterator[list[Region]]:
    """The regions of each block: a single region, or adjacent regions of a flat vector."""
    groups = collections.defaultdict(list)
    for array in arrays:
        is_aligned = not any(n % array.itemsize for n in (get_address(array), *array.strides))
        # An unaligned array has no offset in elements, so it forms a group of its own.
        groups[array.dtype, Storage.holding(array), is_aligned or -id(array)].append(array)
    for (dtype, storage, _), group in groups.items():
        regions = [part for region in find_regions(group) for part in _split_region(region)]
        if storage is None:
            yield from ([region] for region in regions)
            continue
        block: list[Region] = []
        for region in sorted(regions, key=lambda region: region.start):
            if block and region.start != block[-1].start + block[-1].size * dtype.itemsize:
                yield block
                block = []
            block.append(region)
        yield block


def _split_region(region: Region) -> list[Region]:
    """Separate broadcast arrays, and arrays that interleave without overlap, such as columns."""
    if region.single:
        return [region]
    arrays = region.arrays
    if broadcast := [array for array in arrays if array.size > region.size]:
        remaining = find_regions(array for array in arrays if array.size <= region.size)
        return [*remaining, *(Region([array]) for array in broadcast)]
    is_sparse = region.size > 2 * sum(array.size for array in arrays)
    if is_sparse and len(arrays) < _MAX_PAIRWISE_ARRAYS and not on_gpu(arrays[0]):
        pairs = itertools.combinations(arrays, 2)
        if not any(np.shares_memory(a, b) for a, b in pairs):
            return [Region([array]) for array in arrays]
    return [region]


def _describe_view(array: Array, region: Region, block_index: int, region_offset: int) -> View:
    if region.single:
        return [block_index, region_offset, array.shape]
    offset = region_offset + (get_address(array) - region.start) // array.itemsize
    if array.flags.c_contiguous:
        return [block_index, offset, array.shape]
    return [block_index, offset, array.shape, get_element_strides(array)]


def _flatten_region(region: Region) -> np.ndarray:
    dtype = DTYPES[region.arrays[0].dtype.name]
    for array in region.arrays:
        if region.single or (array.size == region.size and array.flags.c_contiguous):
            return np.ascontiguousarray(to_host(array), dtype).reshape(-1)
    vector = np.zeros(region.size, dtype)
    region.copy_to(vector)
    return vector


def unpack_arrays(
    blocks: list[Block], views: list[View], reader: Reader
) -> tuple[list[np.ndarray], list[Storage | None]]:
    """The arrays, and for each the storage of the flat vector that it is part of, if any."""
    _validate_block_sizes(blocks, reader)
    memory = [_read_block(block, reader) for block in blocks]
    arrays = [_create_view(*memory[block_index], *layout) for block_index, *layout in views]
    return arrays, [memory[block_index][1] for block_index, *_ in views]


def _validate_block_sizes(blocks: list[Block], reader: Reader) -> None:
    """Check the sizes against the file before any memory is allocated."""
    stored_sizes: collections.Counter[str] = collections.Counter()
    zero_bytes = 0
    for block in blocks:
        if type(size := block["size"]) is not int or size < 0:
            raise ValueError(f"the file is damaged: a block has the size {size!r:.40}")
        if block["stored"]:
            stored_sizes[block["dtype"]] += size
        else:
            zero_bytes += size * DTYPES[block["dtype"]].itemsize
    for name, size in stored_sizes.items():
        if size != (actual := reader.get_dataset_size(name)):
            raise ValueError(
                f"the file is damaged: it describes {size} {name} elements but holds {actual}"
            )
    if zero_bytes > MAX_ZERO_RATIO * reader.file_size:
        raise ValueError(f"the file is damaged: it describes {zero_bytes} bytes of gradients")


def _read_block(block: Block, reader: Reader) -> tuple[np.ndarray, Storage | None]:
    dtype = DTYPES[block["dtype"]]
    storage = Storage.allocate(block["size"], dtype, None) if block["flat"] else None
    vector = storage.vector if storage else np.zeros(block["size"], dtype)
    if block["stored"] and vector.size:
        reader.read_into(block["dtype"], vector)
    return vector, storage


def _create_view(
    vector: np.ndarray,
    storage: Storage | None,
    offset: int,
    shape: Shape,
    strides: Shape | None = None,
) -> np.ndarray:
    size = math.prod(map(int, shape))
    if size > vector.size:
        raise ValueError(f"the file is damaged: an array of shape {shape} is larger than its block")
    if strides is not None:
        validate_view(vector.size, offset, shape, strides)
        return create_strided_view(vector, offset, shape, strides)
    validate_view(vector.size, offset, [size], [1])
    if storage and len(shape) == 1:  # so that getParameters returns this same array object
        return storage.get_slice(offset, offset + size)
    return vector[offset : offset + size].reshape(shape)
