"""Atomic file writes: a crash or a full disk never leaves a partial file under the final name."""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

type PathLike = str | os.PathLike[str]

_MAX_STEM_LENGTH = 50  # at up to 4 bytes per character; a file name holds 255 bytes
_LOCK_NAME = re.compile(r"\..*\.[0-9a-f]{8}\.part(\.[^.]*)?\.lock", re.DOTALL)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to; it replaces `path` only if the block succeeds.

    If `path` is a symbolic link, its target is replaced. A directory, device, FIFO or socket raises
    OSError. Temporary files that killed writers left in the same directory are removed.
    """
    _require_regular_file(path)
    destination = Path(path).resolve()
    directory = destination.parent
    if not directory.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the directory {directory} does not exist")
    _remove_abandoned_files(directory)
    # The suffix stays last because some writers choose their format by it.
    stem = destination.stem[:_MAX_STEM_LENGTH]
    temporary = directory / f".{stem}.{secrets.token_hex(4)}.part{Path(path).suffix}"
    try:
        with _claim_temporary_file(temporary):
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(destination, temporary)
            os.replace(temporary, destination)
    except OSError as error:
        if str(error.filename).removesuffix(".lock") == str(temporary):
            error.filename = os.fspath(path)
        raise


def _require_regular_file(path: PathLike) -> None:
    """Raise if `path` exists and a rename would destroy something other than a regular file."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"cannot write {path}: it is a directory; name a file")
    if not stat.S_ISREG(mode):
        raise OSError(f"cannot write {path}: it is a device, FIFO or socket, not a regular file")


@contextmanager
def _claim_temporary_file(temporary: Path, blocking: bool = True) -> Iterator[None]:
    """Hold the lock that marks `temporary` as in use, then delete the file and the lock.

    The operating system releases the lock when its process dies. The lock is a separate file
    because HDF5 locks the files that it opens.
    """
    from filelock import FileLock

    lock_path = Path(f"{temporary}.lock")
    is_acquired = False
    try:
        with FileLock(lock_path, blocking=blocking):
            is_acquired = True
            try:
                yield
            finally:
                temporary.unlink(missing_ok=True)
    finally:
        if is_acquired:  # after the release, because Windows cannot delete an open file
            lock_path.unlink(missing_ok=True)


def _remove_abandoned_files(directory: Path) -> None:
    """Delete each temporary file whose lock no process holds."""
    with suppress(PermissionError):  # a directory can be writable but not listable
        for name in filter(_LOCK_NAME.fullmatch, os.listdir(directory)):
            temporary = directory / name.removesuffix(".lock")
            # A live writer's lock raises TimeoutError, and another user's PermissionError.
            with suppress(OSError), _claim_temporary_file(temporary, blocking=False):
                pass
