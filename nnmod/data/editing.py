"""Transactional edits of large HDF5 files: a failure or a crash loses no stored data."""

import io
import os
import shutil
import sys
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from optim.files import PathLike, atomic_write

from .hdf5_files import translate_hdf5_errors

if TYPE_CHECKING:
    import h5py

type ByteRange = tuple[int, int]

PAGE_BYTES = 1 << 16
_HEADER_BYTES = 4096  # in a file from `store2hdf5`, this prefix contains the datasets' shapes
_CHUNK_INDEX_SIGNATURE = b"TREE\x01"  # starts a B-tree node of chunks; the next byte is its level


@contextmanager
def edit_hdf5(
    path: PathLike, mode: str, sync: bool = True, **options: object
) -> Iterator[h5py.File]:
    """Open `path` with h5py through `edit_file`."""
    with edit_file(path, sync) as overlay, overlay.open_hdf5(mode, **options) as file:
        yield file


@contextmanager
def edit_file(path: PathLike, sync: bool = True) -> Iterator[FileOverlay]:
    """Yield a file object whose changes are written to `path` only if the block succeeds.

    With `sync`, the changes are flushed to the disk before the block is left.
    """
    with open(path, "r+b", buffering=0) as file:
        _lock_file(file, path)
        overlay = FileOverlay(file, path)
        yield overlay
        if overlay.in_place:
            overlay.commit_in_place(sync)
        else:
            overlay.commit_to_copy()


def can_append_in_place(dataset: h5py.Dataset) -> bool:
    """Whether the write order of `commit_in_place` makes an append to `dataset` crash-safe.

    That requires unfiltered chunks, a version 1 B-tree as their index, and an object header within
    the first _HEADER_BYTES of the file.
    """
    from h5py import h5o

    info = h5o.get_info(dataset.id)
    return (
        info.hdr.version == 1
        and info.hdr.nchunks == 1
        and info.addr + info.hdr.space.total <= _HEADER_BYTES
        and not dataset.file.userblock_size
        and not dataset.id.get_create_plist().get_nfilters()
    )


def _lock_file(file: io.FileIO, path: PathLike) -> None:
    """Acquire the lock that HDF5 uses. Like HDF5, continue if the file system has no locks."""
    if sys.platform == "win32":
        return
    import fcntl

    with suppress(OSError):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise RuntimeError(f"{path} is open elsewhere; close it and try again") from error
    if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
        raise RuntimeError(f"{path} was replaced by another writer while it was opened; try again")


class FileOverlay(io.RawIOBase):
    """A copy-on-write view of a file. Modified pages stay in memory until they are committed."""

    def __init__(self, file: io.FileIO, path: PathLike) -> None:
        self.file = file
        self.path = path
        self.in_place = True  # whether `edit_file` commits in place, or replaces the file
        self.original_size = file.seek(0, os.SEEK_END)
        self.size = self.original_size
        self.position = 0
        self.dirty_pages: dict[int, bytearray] = {}  # by file offset
        self.write_sizes: dict[int, int] = {}  # by file offset

    @contextmanager
    def open_hdf5(self, mode: str, **options: object) -> Iterator[h5py.File]:
        """An h5py file on this overlay. HDF5 can crash if one of its own writes fails."""
        import h5py

        # Without a chunk cache, a few samples are written without the rest of their chunk.
        with (
            translate_hdf5_errors(self.path),
            h5py.File(self, mode, rdcc_nbytes=0, **options) as file,
        ):
            yield file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        self.position = origins[whence] + offset
        return self.position

    def truncate(self, size: int | None = None) -> int:
        # Shrinking could not be rolled back, and HDF5 ignores bytes after its own end address.
        self.size = max(self.size, size or 0)
        return self.size

    def readinto(self, buffer: Buffer) -> int:
        destination = memoryview(buffer).cast("B")
        for page_offset, page_slice, buffer_slice in self._advance_position(len(destination)):
            destination[buffer_slice] = self._get_page(page_offset)[page_slice]
        return len(destination)

    def write(self, buffer: Buffer) -> int:
        source = memoryview(buffer).cast("B")
        self.write_sizes[self.position] = len(source)
        for page_offset, page_slice, buffer_slice in self._advance_position(len(source)):
            self.dirty_pages[page_offset] = self._get_page(page_offset)
            self.dirty_pages[page_offset][page_slice] = source[buffer_slice]
        self.size = max(self.size, self.position)
        return len(source)

    def commit_in_place(self, sync: bool) -> None:
        """Write the changes, or roll back after an exception. Unchanged pages cost nothing."""
        original_pages = {
            offset: self._read_file_page(offset)
            for offset in self.dirty_pages
            if offset < self.original_size
        }
        try:
            self.file.truncate(self.size)
            for stage in self._plan_stages():
                for start, stop in stage:
                    self._write_file_range(start, self._read_range(start, stop))
                if sync:
                    os.fsync(self.file.fileno())
        except BaseException:
            # The header is restored first, so that it never refers to truncated data.
            for offset, page in sorted(original_pages.items()):
                content = page[: self.original_size - offset]
                if not self._read_file_page(offset).startswith(content):
                    self._write_file_range(offset, content)
            self.file.truncate(self.original_size)
            raise

    def commit_to_copy(self) -> None:
        """Apply the changes to a copy of the file, which then replaces the file atomically."""
        with atomic_write(self.path) as temporary_path:
            shutil.copyfile(self.path, temporary_path)
            with edit_file(temporary_path, sync=False) as copy:
                copy.size = self.size
                copy.dirty_pages = self.dirty_pages
            if sys.platform == "win32":  # an open file cannot be replaced
                self.file.close()

    def _plan_stages(self) -> Iterator[list[ByteRange]]:
        """The byte ranges to write, ordered so that the HDF5 file is valid after each write.

        The appended bytes come first, then the superblock, which has the end address. Index nodes
        are written from the root down, so that a split node drops chunks only after its sibling is
        reachable. The shapes come last, in one write; until then appended samples are invisible.
        """
        end = self.original_size
        overwrites = [
            (start, min(start + size, end))
            for start, size in self.write_sizes.items()
            if start < end
        ]
        superblock = [(start, stop) for start, stop in overwrites if start == 0]
        signature_size = len(_CHUNK_INDEX_SIGNATURE)
        prefixes = {
            (start, stop): self._read_range(start, start + signature_size + 1)
            for start, stop in overwrites
        }
        index_nodes = [key for key in prefixes if prefixes[key].startswith(_CHUNK_INDEX_SIGNATURE)]
        index_nodes.sort(key=lambda node: prefixes[node][signature_size], reverse=True)
        yield self._get_dirty_ranges(end, self.size)
        yield superblock + index_nodes + self._get_dirty_ranges(_HEADER_BYTES, end)
        yield self._get_dirty_ranges(0, min(_HEADER_BYTES, end))

    def _get_dirty_ranges(self, start: int, stop: int) -> list[ByteRange]:
        """The modified pages, clipped to the range from `start` to `stop`."""
        ranges = (
            (max(offset, start), min(offset + PAGE_BYTES, stop))
            for offset in sorted(self.dirty_pages)
        )
        return [(low, high) for low, high in ranges if low < high]

    def _read_range(self, start: int, stop: int) -> bytes:
        self.seek(start)
        return self.read(stop - start)

    def _advance_position(self, byte_count: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield the offset of each page passed, its slice, and the matching slice of the buffer."""
        buffer_start = 0
        while buffer_start < byte_count:
            page_start = self.position % PAGE_BYTES
            step = min(PAGE_BYTES - page_start, byte_count - buffer_start)
            yield (
                self.position - page_start,
                slice(page_start, page_start + step),
                slice(buffer_start, buffer_start + step),
            )
            self.position += step
            buffer_start += step

    def _get_page(self, offset: int) -> bytearray:
        return self.dirty_pages.get(offset) or self._read_file_page(offset)

    def _read_file_page(self, offset: int) -> bytearray:
        page = bytearray(PAGE_BYTES)
        if offset < self.original_size:
            self.file.seek(offset)
            self.file.readinto(page)
        return page

    def _write_file_range(self, offset: int, content: bytes | bytearray) -> None:
        self.file.seek(offset)
        remaining = memoryview(content)
        while remaining:
            remaining = remaining[self.file.write(remaining) :]
