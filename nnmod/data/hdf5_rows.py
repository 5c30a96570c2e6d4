"""Random access to the rows of an HDF5 dataset.

If the rows are stored as raw bytes, their file offsets are queried once, and they are then read
directly into the batch, which is much faster than an HDF5 selection. Other layouts are decoded by
HDF5, one block (the rows of one chunk) at a time.

No file stays open between calls, so threads and forked processes share no handle or lock.
"""

import math
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from optim.runtime import Shape

from .hdf5_dependencies import collect_dependencies
from .hdf5_files import open_hdf5

if TYPE_CHECKING:
    import h5py

MAX_BLOCK_BYTES = 128 << 20

type BlockKey = tuple[RowReader, int]


class BlockCache:
    """Decoded blocks, added until `capacity` bytes are in use.

    Nothing is evicted: a shuffled epoch reads every block equally often, so with eviction a dataset
    that is larger than the cache would miss on every access.
    """

    def __init__(self, capacity: int) -> None:
        self.free_bytes = capacity
        self.blocks: dict[BlockKey, np.ndarray] = {}
        # Once the cache is full, the latest block of each dataset name serves sequential reads.
        self.latest_blocks: dict[str, tuple[BlockKey, np.ndarray]] = {}

    def get(self, reader: RowReader, block_index: int) -> np.ndarray | None:
        key = reader, block_index
        latest_key, latest_block = self.latest_blocks.get(reader.name, (None, None))
        return latest_block if latest_key == key else self.blocks.get(key)

    def put(self, reader: RowReader, block_index: int, block: np.ndarray) -> None:
        key = reader, block_index
        if block.nbytes <= self.free_bytes:
            self.free_bytes -= block.nbytes
            self.blocks[key] = block
        else:
            self.latest_blocks[reader.name] = key, block


class RowReader:
    """Reads rows of the dataset `name` in the file `path`."""

    def __init__(self, path: Path, name: str, dataset: h5py.Dataset) -> None:
        self.path = path
        self.name = name
        self.shape: Shape = dataset.shape
        self.dtype: np.dtype = dataset.dtype
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.rows_per_block: int = dataset.chunks[0] if dataset.chunks else max(self.shape[0], 1)
        self.file_versions = {
            dependency: _get_file_version(os.stat(dependency))
            for dependency in {path, *collect_dependencies(dataset)}
        }
        self.block_offsets = _find_block_offsets(dataset, path)

    def read_all(self) -> np.ndarray:
        with open_hdf5(self.path) as file:
            return file[self.name][()]

    def read_rows(
        self, rows: list[int], output_rows: list[int], output: np.ndarray, cache: BlockCache
    ) -> None:
        """output[output_rows] = dataset[rows], for ascending `rows`."""
        if self.block_offsets is None:
            self._read_decoded_rows(np.array(rows), np.array(output_rows), output, cache)
        elif output.dtype == self.dtype:
            self._read_raw_rows(rows, output_rows, output, self.block_offsets)
        else:
            buffer = np.empty((len(rows), *output.shape[1:]), self.dtype)
            self._read_raw_rows(rows, list(range(len(rows))), buffer, self.block_offsets)
            output[output_rows] = buffer

    def _read_raw_rows(
        self, rows: list[int], output_rows: list[int], output: np.ndarray, block_offsets: array[int]
    ) -> None:
        row_bytes = self.row_bytes
        rows_per_block = self.rows_per_block
        destination = output.data.cast("B")
        with open(self.path, "rb", buffering=0) as file:
            self._check_unchanged(self.path, os.fstat(file.fileno()))
            for row, output_row in zip(rows, output_rows, strict=True):
                file.seek(block_offsets[row // rows_per_block] + row % rows_per_block * row_bytes)
                start = output_row * row_bytes
                if file.readinto(destination[start : start + row_bytes]) != row_bytes:
                    raise OSError(f"{self.path} ends inside row {row} of {self.name!r}")

    def _read_decoded_rows(
        self, rows: np.ndarray, output_rows: np.ndarray, output: np.ndarray, cache: BlockCache
    ) -> None:
        block_indices, rows_in_block = np.divmod(rows, self.rows_per_block)
        cache_misses = []
        for block_index, span in iter_runs(block_indices):
            if (block := cache.get(self, block_index)) is None:
                cache_misses.append((block_index, span))
            else:
                output[output_rows[span]] = block[rows_in_block[span]]
        if not cache_misses:
            return
        for dependency in self.file_versions:
            self._check_unchanged(dependency, os.stat(dependency))
        block_shape = (-1, *output.shape[1:])
        with open_hdf5(self.path) as file:
            dataset = file[self.name]
            for block_index, span in cache_misses:
                if self.rows_per_block * self.row_bytes > MAX_BLOCK_BYTES:
                    unique_rows, inverse = np.unique(rows[span], return_inverse=True)
                    output[output_rows[span]] = dataset[unique_rows].reshape(block_shape)[inverse]
                    continue
                start = block_index * self.rows_per_block
                block = dataset[start : start + self.rows_per_block].reshape(block_shape)
                cache.put(self, block_index, block)
                output[output_rows[span]] = block[rows_in_block[span]]

    def _check_unchanged(self, path: Path, status: os.stat_result) -> None:
        if _get_file_version(status) != self.file_versions[path]:
            raise OSError(f"{path} has changed since it was opened; create a new HDF5Dataset")


def iter_runs(values: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Each distinct value of a non-empty ascending array, with the slice that it occupies."""
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return zip(values[starts].tolist(), map(slice, starts, [*starts[1:], None]), strict=True)


def _get_file_version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _find_block_offsets(dataset: h5py.Dataset, path: Path) -> array[int] | None:
    """The file offset of each block, or None unless every block is complete rows of raw bytes."""
    from h5py import h5t

    if (
        dataset.id.get_create_plist().get_nfilters()
        or dataset.id.get_type() != h5t.py_create(dataset.dtype, logical=True)
        or not dataset.id.get_storage_size()
        or not path.samefile(dataset.file.filename)
    ):
        return None
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        return None if offset is None else array("q", [offset])
    if (
        dataset.chunks[1:] != dataset.shape[1:]
        or dataset.file.userblock_size  # HDF5 versions differ on whether offsets include it
        or not hasattr(dataset.id, "chunk_iter")
    ):
        return None
    rows_per_block = dataset.chunks[0]
    block_count = -(-len(dataset) // rows_per_block)
    if dataset.id.get_num_chunks() != block_count:  # unwritten chunks read as the fill value
        return None
    offsets = array("q", [0]) * block_count
    file_size = path.stat().st_size

    def record_offset(chunk: h5py.h5d.StoreInfo) -> None:
        if not 0 < chunk.byte_offset < file_size:
            raise OSError(
                f"{path} is damaged: a chunk of {dataset.name!r} has the offset "
                f"{chunk.byte_offset}, but the file has {file_size} bytes"
            )
        offsets[chunk.chunk_offset[0] // rows_per_block] = chunk.byte_offset

    dataset.id.chunk_iter(record_offset)
    # A chunk index whose first axis is not the sample axis leaves entries unset.
    return None if 0 in offsets else offsets
