"""Downloading files into a cache directory."""

import hashlib
import os
from pathlib import Path

from optim.files import atomic_write

MAX_BYTES = 1 << 30
TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 16


def get_cache_directory() -> Path:
    return Path(os.environ.get("NNMOD_DATA") or "~/.cache/nnmod").expanduser()


def download_file(url: str, expected_md5: str, path: Path) -> None:
    """Download `url` to `path`, unless `path` already has the checksum `expected_md5`."""
    if path.is_file() and _compute_md5(path) == expected_md5:
        return
    from http.client import HTTPException

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_write(path) as temporary_path:
            _stream_to_file(url, temporary_path, path.name)
            if (actual_md5 := _compute_md5(temporary_path)) != expected_md5:
                raise OSError(f"expected the MD5 checksum {expected_md5}, got {actual_md5}")
    except (OSError, HTTPException) as error:
        raise OSError(
            f"could not download {url}: {error}. Try again, or download the file manually and "
            "pass its directory as `folder`"
        ) from error


def _stream_to_file(url: str, path: Path, description: str) -> None:
    from urllib.request import urlopen

    from tqdm.auto import tqdm

    with (
        urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        open(path, "wb") as file,
        tqdm(desc=description, total=response.length, unit="B", unit_scale=True) as progress_bar,
    ):
        while chunk := response.read(_CHUNK_BYTES):
            progress_bar.update(file.write(chunk))
            if file.tell() > MAX_BYTES:
                raise OSError(f"the server sent more than {MAX_BYTES} bytes")


def _compute_md5(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
