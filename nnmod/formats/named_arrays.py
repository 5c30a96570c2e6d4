"""Files of named arrays: safetensors and NumPy's .npz. Neither reader unpickles."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from optim.extras import require
from optim.files import PathLike

from .errors import create_load_error

PYTORCH_CONVERSION = (
    "If you trust the file, convert it in PyTorch: "
    "safetensors.torch.save_file(torch.load(path, weights_only=True), 'model.safetensors')"
)

_SAFETENSORS_SIGNATURE = rb"(?s).{4}\x00{4}\{"  # the length of a JSON header, and its first byte
_ZIP_SIGNATURES = b"PK\x03\x04", b"PK\x05\x06"  # the second starts an empty archive
_SAFETENSORS_DTYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}
_ARCHIVE_ERRORS = (
    EOFError,
    MemoryError,  # an array's header may declare any shape
    OSError,
    RuntimeError,  # an encrypted member, or an unknown compression method
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


def is_safetensors(header: bytes) -> bool:
    return re.match(_SAFETENSORS_SIGNATURE, header) is not None


def is_zip_archive(header: bytes) -> bool:
    return header.startswith(_ZIP_SIGNATURES)


def read_safetensors(path: PathLike) -> dict[str, np.ndarray]:
    """The arrays by name. NumPy has no bfloat16, so that becomes float32, which is exact."""
    safetensors = require("safetensors", extra="safetensors")
    try:
        # The library's NumPy interface cannot read bfloat16.
        tensors = dict(safetensors.deserialize(Path(path).read_bytes()))
        return {name: _convert_tensor(name, **tensors[name]) for name in sorted(tensors)}
    except (safetensors.SafetensorError, ValueError) as error:
        raise create_load_error(path, error, "a safetensors file") from None


def _convert_tensor(name: str, dtype: str, shape: list[int], data: bytearray) -> np.ndarray:
    if dtype not in _SAFETENSORS_DTYPES:
        raise ValueError(f"{name!r} has dtype {dtype}, which NumPy lacks; convert it to float32")
    values = np.frombuffer(data, _SAFETENSORS_DTYPES[dtype])
    if dtype == "BF16":  # the upper half of a float32
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(shape)


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    """The arrays by name. Any other zip archive raises ValueError."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if any(name.endswith(".pkl") for name in names):
                raise ValueError(
                    "it is a pickled PyTorch checkpoint, which could run any code, so it is never "
                    f"read. {PYTORCH_CONVERSION}"
                )
            return {name.removesuffix(".npy"): _read_member(archive, name) for name in names}
    except _ARCHIVE_ERRORS as error:
        raise create_load_error(path, error, "a zip archive") from None


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    if not name.endswith(".npy"):
        raise ValueError(f"it holds {name!r}, but an .npz file holds only .npy arrays; unpack it")
    with archive.open(name) as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None
