"""Writing a dataset as HDF5 shards and a list file.

The list file always names a complete set of shards, because it is replaced atomically and the
files that it names are never modified. A write has three steps:

1. Write the new shards under staging names, and switch the list to them.
2. Delete the previous shards, and link the staged files to their final names.
3. Switch the list to the final names, and delete the staging names.
"""

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from optim.files import PathLike, atomic_write
from optim.validation import prefix_errors, require_integer

from .datasets import Dataset, require_samples
from .hdf5_files import is_hdf5_path
from .lists import iter_lines, normalize_entry
from .sources import Source, Subset, asDataset
from .store import NamePair, StorageLayout, create_file


def storeShards(
    listFile: PathLike,
    dataset: Source,
    shardSize: int,
    chunksz: int | None = None,
    *,
    names: NamePair = ("data", "label"),
    dtype: DTypeLike | None = None,
) -> list[Path]:
    """Stream `dataset` into files of `shardSize` samples, listed in `listFile`; return their paths.

    "train.txt" gives train-00000.h5, train-00001.h5 and so on in the same directory, and
    "digits.train" gives digits.train-00000.h5. Only shards that `listFile` itself names are
    replaced; if another file has one of the names, the shards become train.2-00000.h5 and so on.
    After an interruption the list names either the complete old set or the complete new one. The
    other arguments are those of `store2hdf5`.
    """
    dataset = asDataset(dataset)
    shard_size = require_integer("shardSize", shardSize)
    with prefix_errors(f"cannot write {listFile}: "):
        require_samples(dataset)
        shard_set = _ShardSet(Path(listFile))
    with _hold_lock(shard_set.lock_path):
        try:
            return shard_set.replace_shards(
                dataset, shard_size, StorageLayout(names, chunksz, dtype)
            )
        finally:
            shard_set.remove_unlisted_staging_files()


class _ShardSet:
    """A list file and the shards that belong to it."""

    def __init__(self, list_path: Path) -> None:
        name = list_path.name
        if is_hdf5_path(list_path):
            raise ValueError("listFile is an HDF5 path; give the list a name such as train.txt")
        if normalize_entry(name.strip()) != name or not name.isprintable():
            raise ValueError(f"a line of a list file cannot represent the name {name!r}")
        if not list_path.parent.is_dir():
            raise FileNotFoundError(
                f"cannot write {list_path}: the directory {list_path.parent} does not exist"
            )
        if list_path.exists() and not list_path.is_file():
            raise ValueError("listFile exists and is not a regular file")
        self.list_path = list_path
        self.directory = list_path.parent
        self.stem = name.removesuffix(".txt")
        self.lock_path = self.directory / f".{self.stem}.shards.lock"
        shard_pattern = rf"{re.escape(self.stem)}(?:\.\d+)?-\d{{5,}}\.h5"
        self.name_pattern = re.compile(
            rf"(?P<staging>{re.escape(name)}\.staging\d+\.)?(?P<final>{shard_pattern})"
        )

    def replace_shards(
        self, dataset: Dataset, shard_size: int, layout: StorageLayout
    ) -> list[Path]:
        starts = range(0, len(dataset), shard_size)
        listed = list(filter(None, map(self.name_pattern.fullmatch, self._read_entries())))
        # After an interruption the list may have staging names, which reserve their final names.
        owned_names = {match["final"] for match in listed}
        final_names = self._choose_final_names(len(starts), owned_names)
        staging_prefix = self._choose_staging_prefix({match["staging"] for match in listed})
        staging_names = [staging_prefix + name for name in final_names]

        for name, start in zip(staging_names, starts, strict=True):
            shard = Subset(dataset, np.arange(start, min(start + shard_size, len(dataset))))
            create_file(self.directory / name, shard, layout, len(shard))
        self._write_entries(staging_names)

        for name in owned_names.difference(final_names):
            if (path := self.directory / name).is_file():
                path.unlink()
        for staging_name, final_name in zip(staging_names, final_names, strict=True):
            _link_or_copy(self.directory / staging_name, self.directory / final_name)
        self._write_entries(final_names)
        return [self.directory / name for name in final_names]

    def remove_unlisted_staging_files(self) -> None:
        """Delete the staging files of this or an earlier write that the list does not name."""
        for name in set(os.listdir(self.directory)) - self._read_entries():
            if (match := self.name_pattern.fullmatch(name)) and match["staging"]:
                (self.directory / name).unlink()

    def _read_entries(self) -> set[str]:
        if not self.list_path.exists():
            return set()
        return {normalize_entry(line) for _, line in iter_lines(self.list_path)}

    def _write_entries(self, names: Iterable[str]) -> None:
        with atomic_write(self.list_path) as temporary_path:
            temporary_path.write_bytes("".join(f"{name}\n" for name in names).encode())

    def _choose_final_names(self, shard_count: int, owned_names: set[str]) -> list[str]:
        """The first series of names that overwrites nothing but the shards of this list."""

        def is_available(name: str) -> bool:
            path = self.directory / name
            return not os.path.lexists(path) or (name in owned_names and path.is_file())

        stems = itertools.chain([self.stem], (f"{self.stem}.{n}" for n in itertools.count(2)))
        series = ([f"{stem}-{index:05}.h5" for index in range(shard_count)] for stem in stems)
        return next(names for names in series if all(map(is_available, names)))

    def _choose_staging_prefix(self, listed_prefixes: set[str]) -> str:
        prefixes = (f"{self.list_path.name}.staging{index}." for index in itertools.count())
        return next(prefix for prefix in prefixes if prefix not in listed_prefixes)


@contextmanager
def _hold_lock(lock_path: Path) -> Iterator[None]:
    """Wait for other writers of the same shards, such as the other processes of an MPI job."""
    from filelock import FileLock

    with FileLock(lock_path):
        try:
            yield
        finally:
            # FileLock retries if it locked a deleted file. Windows cannot delete an open file.
            with suppress(PermissionError):
                lock_path.unlink(missing_ok=True)


def _link_or_copy(source: Path, destination: Path) -> None:
    """Give `destination` the content of `source`, and keep its permissions if it exists."""
    with suppress(FileNotFoundError):
        shutil.copymode(destination, source)
        destination.unlink()
    try:
        os.link(source, destination)
    except OSError:  # FAT and some network file systems have no hard links
        with atomic_write(destination) as temporary_path:
            shutil.copy(source, temporary_path)
