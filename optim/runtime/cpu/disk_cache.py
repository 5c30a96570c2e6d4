"""The on-disk cache of compiled kernels: one checksummed file of object code per key.

The cache is best effort. An entry that is missing, damaged or cannot be written is compiled again.
"""

import contextlib
import hashlib
import uuid
from pathlib import Path

from numba.core import config
from numba.misc.appdirs import user_cache_dir

from .target import ObjectCode

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _get_entry_paths(key: str) -> list[Path]:
    """The possible locations of the entry for `key`, in order of preference."""
    if config.CACHE_DIR:
        directories = [Path(config.CACHE_DIR)]
    else:
        directories = [Path(__file__).parent / "__pycache__", Path(user_cache_dir("numba", False))]
    return [directory / "nnmod-kernels" / f"{key}.nbc" for directory in directories]


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read_entry(key: str) -> ObjectCode | None:
    """Return the code that is stored under `key`, or None if there is no intact entry."""
    for path in _get_entry_paths(key):
        try:
            contents = path.read_bytes()
        except OSError:
            continue
        payload = contents[_CHECKSUM_BYTES:]
        if contents[:_CHECKSUM_BYTES] == _compute_checksum(key, payload):
            symbol, _, data = payload.partition(b"\0")
            return ObjectCode(symbol.decode(), data)
    return None


def write_entry(key: str, code: ObjectCode) -> None:
    """Store `code` under `key` atomically, in the first writable directory if there is one."""
    payload = code.symbol.encode() + b"\0" + code.data
    for path in _get_entry_paths(key):
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_compute_checksum(key, payload) + payload)
            temporary_path.replace(path)
            return
        except OSError:
            with contextlib.suppress(OSError):
                temporary_path.unlink()
