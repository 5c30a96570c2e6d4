"""MATLAB's .mat files, versions 5 to 7.3, as plain Python values."""

import struct
import zlib
from typing import Any

from optim.files import PathLike

from .values import Opaque, as_list
from .version5 import BYTE_ORDERS, HEADER_BYTES, read_version5
from .version73 import read_version73

__all__ = ["HEADER_BYTES", "Opaque", "as_list", "get_mat_version", "readMat"]

_VERSIONS = {0x100: "5", 0x200: "7.3"}
_DECODING_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
)


def readMat(path: PathLike) -> dict[str, Any]:
    """The variables of a .mat file, by name.

    Numeric and logical arrays keep MATLAB's axes (at least two) and class. A struct is a dict, a
    row of characters is a str, and several rows are a list of str. Cells and struct arrays are flat
    lists in column-major order. Any other value is an `Opaque`; no code is executed.
    """
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
    version = get_mat_version(header)
    if version is None:
        raise ValueError(
            f"{path} is not a MATLAB file of version 5 to 7.3: it starts with {header[:16]!r}; "
            "in MATLAB or Octave, save it with -v7"
        )
    try:
        return read_version5(path) if version == "5" else read_version73(path)
    except _DECODING_ERRORS as error:
        raise ValueError(
            f"cannot read {path}, a MATLAB file of version {version}: {error}. "
            "If it is truncated or damaged, copy or save it again"
        ) from error


def get_mat_version(header: bytes) -> str | None:
    """The version, "5" or "7.3", of the file that starts with these 128 bytes; otherwise None."""
    byte_order = BYTE_ORDERS.get(header[126:128])
    if byte_order is None:
        return None
    return _VERSIONS.get(struct.unpack_from(byte_order + "H", header, 124)[0])
