"""Identifies a file's format from its content."""

import re

from optim.files import PathLike

from ..data.matlab import HEADER_BYTES
from .named_arrays import PYTORCH_CONVERSION

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_ONNX_SIGNATURE = rb"\x08[\x01-\x10][\x12\x1a\x22\x28\x3a]"  # ir_version, then the next field's tag
_UNSUPPORTED_FORMATS = {
    rb"\x89HDF": "an HDF5 file that was truncated, or altered by a transfer in text mode",
    rb"\x80[\x02-\x05]": (
        "a Python pickle, such as an old PyTorch checkpoint; those are never run. "
        + PYTORCH_CONVERSION
    ),
    rb"\x93NUMPY": "a NumPy array; use np.load",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed file; unpack it first",
    rb"\x1bL(ua|J)": "compiled Lua code, which is never run",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "a web page; download the file again",
    rb"MATLAB ": "a truncated MATLAB file",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"(?s)\x00\x00\x00[\x00-\x08]\x00\x00\x00": "a Torch7 file from a big-endian machine",
    rb"(?ms).*^\s*(name|layers?|input|net)\s*[:{]": "a Caffe prototxt; use nnmod.caffe.load_net",
    rb"(?s)\n[\x00-\x40][ -~]*(\x12|\x1a|\xa2\x06)|\xa2\x06": (
        "a Caffe model; use nnmod.caffe.load_net(prototxt, weights)"
    ),
}


def read_header(path: PathLike) -> bytes:
    """The leading bytes of a file: enough to identify any of the formats."""
    with open(path, "rb") as file:
        return file.read(HEADER_BYTES)


def is_onnx(header: bytes) -> bool:
    return re.match(_ONNX_SIGNATURE, header) is not None


def describe_unsupported_header(header: bytes) -> str:
    """Why a file that starts with `header` cannot be loaded, with its likely format."""
    if not header:
        return "the file is empty"
    cause = f"at byte 0 it has {header[:16]!r}, which starts no nnmod, Torch7 or MATLAB file"
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, header):
            return f"{cause}. It looks like {description}"
    return cause
