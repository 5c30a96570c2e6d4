"""Model files: nnmod's own format, and those of other tools."""

from typing import Any

from optim.files import PathLike

from ..data.matlab import get_mat_version
from .errors import create_load_error
from .matconvnet import read_matlab
from .named_arrays import is_safetensors, is_zip_archive, read_npz, read_safetensors
from .native import read_native, save
from .onnx_reader import read_onnx
from .recognition import HDF5_SIGNATURE, describe_unsupported_header, is_onnx, read_header
from .torch7 import is_torch7, read_torch7

__all__ = ["load", "save"]


def load(path: PathLike, raw: bool = False) -> Any:
    """Read a file from `nn.save`, Torch7's `torch.save` or MATLAB. The result is on the CPU.

    A safetensors or .npz file gives a dict of arrays, which `loadStateDict` takes. An ONNX file
    gives a trainable gModule.

    The format is detected from the content, not the name. Nothing that a file names is imported or
    run, so a class of your own must be defined before the call. A file that cannot be read raises
    ValueError with its name and the cause. With `raw`, a Torch7 or MATLAB file is read as plain
    dicts, lists and arrays, whichever classes or layer types it holds.
    """
    header = read_header(path)
    if raw and not (get_mat_version(header) or is_torch7(header)):
        raise create_load_error(path, "raw=True is only for Torch7 and MATLAB files")
    if header.startswith(HDF5_SIGNATURE):
        return read_native(path)
    if get_mat_version(header):
        return read_matlab(path, raw)
    if is_torch7(header):
        return read_torch7(path, raw)
    if is_safetensors(header):
        return read_safetensors(path)
    if is_zip_archive(header):
        return read_npz(path)
    if is_onnx(header):
        return read_onnx(path)
    raise create_load_error(path, describe_unsupported_header(header))
