"""A dataset that streams from HDF5 files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from optim.files import PathLike
from optim.validation import require_integer

from ..trees import is_table, map_arrays
from .datasets import Batch, format_dataset, validate_indices
from .hdf5_files import (
    Names,
    flatten_names,
    get_sample_datasets,
    have_same_sample_shape,
    is_hdf5_path,
    open_hdf5,
)
from .hdf5_rows import BlockCache, RowReader, iter_runs
from .lists import readList

MAX_PRELOAD_BYTES = 8 << 20  # a column up to this size, usually the labels, stays in memory
_RAW_READ_BYTES = 4 << 20
_DECODED_READ_BYTES = 64 << 20
_MAX_READ_AHEAD = 1 << 16


class HDF5Dataset:
    """The rows of one HDF5 file, of the files that a list file names, or of a list of paths.

    `inputs` and `targets` each name a dataset of shape (N, ...), or a list of them for a table;
    `targets` may be None. Batches have the stored dtype. Rows are read on demand, and up to
    `cacheBytes` of decompressed chunks are cached.
    """

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        inputs: Names = "data",
        targets: Names | None = "label",
        cacheBytes: int = 256 << 20,
    ) -> None:
        self._names = inputs, targets
        self._cache = BlockCache(require_integer("cacheBytes", cacheBytes, minimum=0))
        names = flatten_names(inputs, targets)
        self.files = resolve_files(source)
        shards = [_create_readers(path, names) for path in self.files]
        shards = [readers for readers in shards if readers[0].shape[0]]
        if not shards:
            raise ValueError(f"{source} contains no samples")
        self._shard_starts = np.cumsum([0, *(readers[0].shape[0] for readers in shards)])
        columns = [_Column(readers) for readers in zip(*shards, strict=True)]
        self._columns = dict(zip(names, columns, strict=True))
        self.shapes = {name: column.shape for name, column in self._columns.items()}
        # A block is decoded once per request, so larger requests decode less.
        needs_decoding = any(column.needs_decoding for column in columns)
        read_bytes = _DECODED_READ_BYTES if needs_decoding else _RAW_READ_BYTES
        sample_bytes = sum(column.row_bytes for column in columns)
        self.readAhead = min(read_bytes // sample_bytes, _MAX_READ_AHEAD)

    def __len__(self) -> int:
        return int(self._shard_starts[-1])

    def __repr__(self) -> str:
        columns = ", ".join(
            f"{name} {column.dtype} {column.shape}" for name, column in self._columns.items()
        )
        files = self.files[0].name if len(self.files) == 1 else f"{len(self.files)} files"
        return format_dataset(self, f"in {files}: {columns}")

    def getBatch(self, indices: ArrayLike) -> Batch:
        sample_indices = validate_indices(indices, len(self))
        requests = self._group_by_shard(sample_indices) if len(sample_indices) else []

        def read_column(name: str) -> np.ndarray:
            column = self._columns[name]
            if column.preloaded is not None:
                return column.preloaded[sample_indices]
            output = np.empty((len(sample_indices), *column.shape[1:]), column.dtype)
            for shard_index, rows, output_rows in requests:
                column.readers[shard_index].read_rows(rows, output_rows, output, self._cache)
            return output

        inputs, targets = map_arrays(read_column, self._names)
        return inputs, targets

    def _group_by_shard(self, indices: np.ndarray) -> list[tuple[int, list[int], list[int]]]:
        """For each shard: its index, its rows in ascending order, and their rows in the batch."""
        order = np.argsort(indices)
        sorted_indices = indices[order]
        shard_indices = np.searchsorted(self._shard_starts, sorted_indices, side="right") - 1
        rows = (sorted_indices - self._shard_starts[shard_indices]).tolist()
        output_rows = order.tolist()
        return [(index, rows[span], output_rows[span]) for index, span in iter_runs(shard_indices)]


class _Column:
    """The concatenation of the datasets of one name in all shards."""

    def __init__(self, readers: Sequence[RowReader]) -> None:
        first = readers[0]
        for reader in readers:
            if not have_same_sample_shape(reader.shape, first.shape):
                raise ValueError(
                    f"the samples of {first.name!r} have the shape {first.shape[1:]} in "
                    f"{first.path}, but {reader.shape[1:]} in {reader.path}"
                )
        self.readers = readers
        self.shape = (sum(reader.shape[0] for reader in readers), *first.shape[1:])
        self.dtype = np.result_type(*{reader.dtype for reader in readers}).newbyteorder("=")
        self.row_bytes = max(reader.row_bytes for reader in readers)
        self.preloaded: np.ndarray | None = None
        self.needs_decoding = False
        if self.shape[0] * self.row_bytes <= MAX_PRELOAD_BYTES:
            arrays = [reader.read_all().reshape(-1, *self.shape[1:]) for reader in readers]
            self.preloaded = np.concatenate(arrays, dtype=self.dtype)
        else:
            self.needs_decoding = any(reader.block_offsets is None for reader in readers)


def are_paths(source: object) -> TypeGuard[PathLike | Sequence[PathLike]]:
    """Whether `source` is a path, or a non-empty list of paths."""
    items = source if is_table(source) and source else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def resolve_files(source: PathLike | Sequence[PathLike]) -> list[Path]:
    """The absolute paths of the HDF5 files, with list files expanded."""
    if not isinstance(source, str | os.PathLike):
        return [path for item in source for path in resolve_files(item)]
    path = Path(source).absolute()
    if not path.is_file():
        raise FileNotFoundError(f"{source} is not a file; pass an HDF5 file or a list file")
    return [path] if is_hdf5_path(path) else readList(path)


def _create_readers(path: Path, names: list[str]) -> list[RowReader]:
    with open_hdf5(path) as file:
        datasets = get_sample_datasets(file, names, path)
        return [RowReader(path, *pair) for pair in zip(names, datasets, strict=True)]
