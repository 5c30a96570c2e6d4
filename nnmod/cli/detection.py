"""Detecting the format of a file for `inspect`, and reading it."""

import itertools
import math
import re
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optim.plotting import escape_control_characters
from optim.runtime import Shape

from .. import data
from ..caffe import files
from ..caffe.data_layers import Data
from ..caffe.files.hdf5 import is_hdf5
from ..caffe.prototxt import read_definition
from ..caffe.schema import create_message
from ..data.hdf5_files import open_hdf5
from .models import load_caffe_net, load_model_file
from .onnx_files import describe_onnx_file

_HEADER_BYTES = 1 << 16
_MAX_LMDB_SAMPLES = 256
_SOLVER_PATTERN = re.compile(rb"(?m)^\s*(base_lr|lr_policy|max_iter|net|train_net)\s*:")
_NET_PATTERN = re.compile(rb"(?m)^\s*(layers?\s*:?\s*[{<]|input\s*:)")
_IDX_PATTERN = re.compile(rb"\0\0[\x08-\x0e][\x01-\x04]")
_HDF5_LIST_PATTERN = re.compile(rb'(?im)\.(h5|hdf5?)"?\s*$')


class TextLines(NamedTuple):
    """A description that is ready to be printed."""

    lines: list[str]


def read_any_file(path: Path, options: Namespace) -> object:
    """The content of a file. Caffe's binary files have no signature, so their suffix decides."""
    if path.is_dir() and not (path / "data.mdb").exists():
        raise ValueError(f"{path} is a directory, but not an LMDB: it has no data.mdb")
    if path.is_dir() or path.suffix == ".mdb":
        return _read_lmdb(path)
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    text = b"" if b"\0" in header else header.removeprefix(b"\xef\xbb\xbf")
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if ".caffemodel" in suffixes:
        return {name: list(blobs.values()) for name, blobs in files.read_weights(path).items()}
    if ".solverstate" in suffixes:
        return files.read_state(path)._asdict()
    if ".binaryproto" in suffixes:
        return files.read_blob(path)
    if ".onnx" in suffixes:
        return TextLines(describe_onnx_file(path))
    if is_hdf5(path):
        return load_model_file(path, options) if _is_native(path) else _read_hdf5_data(path, path)
    if _SOLVER_PATTERN.search(text):
        return str(read_definition(path, "Solver").message)
    if ".prototxt" in suffixes or _NET_PATTERN.search(text):
        return load_caffe_net(path, None, options)
    if _IDX_PATTERN.match(header) or "ubyte" in path.name:
        array = data.readIDX(path)
        return data.ArrayDataset(array) if array.ndim > 1 else array
    if suffixes[-1:] == [".bin"] and "batch" in path.name:
        return data.readCIFAR(path)
    if _HDF5_LIST_PATTERN.search(text):
        return _read_hdf5_data(path, data.readList(path)[0])
    return load_model_file(path, options)


def _is_native(path: Path) -> bool:
    """Whether an HDF5 file was written by `nn.save`."""
    with open_hdf5(path) as file:
        return "nnmod_version" in file.attrs


def _read_hdf5_data(source: Path, first_file: Path) -> data.HDF5Dataset | dict[str, str]:
    """A dataset if all arrays are numeric and have the same row count, or else their shapes."""
    import h5py

    arrays: dict[str, tuple[Shape, np.dtype]] = {}

    def add_array(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = item.shape or (), item.dtype

    with open_hdf5(first_file) as file:
        file.visititems(add_array)
    row_counts = {shape[:1] if dtype.kind in "biuf" else () for shape, dtype in arrays.values()}
    if len(row_counts) != 1 or row_counts == {()}:
        return {name: f"{dtype} {shape}" for name, (shape, dtype) in arrays.items()}
    input_name = max(arrays, key=lambda name: (name == "data", math.prod(arrays[name][0])))
    target_names = [name for name in arrays if name != input_name]
    print(
        escape_control_characters(
            f"inputs: {input_name}; targets: {', '.join(target_names) or 'none'}"
        )
    )
    targets = target_names[0] if len(target_names) == 1 else target_names or None
    return data.HDF5Dataset(source, input_name, targets)


def _read_lmdb(path: Path) -> data.ArrayDataset | dict[str, object]:
    """The first records as a dataset, or their shapes and labels if the shapes differ."""
    options = {"source": str(path), "batch_size": 1, "backend": "LMDB"}
    spec = create_message("Layer", top=["data", "label"], data_param=options)
    reader = Data(spec, is_training=False)
    samples = itertools.islice(reader.samples, min(reader.record_count, _MAX_LMDB_SAMPLES))
    images, labels = zip(*samples, strict=True)
    print(f"An LMDB of {reader.record_count} records, of which these are the first:")
    shapes = {image.shape for image in images}
    if len(shapes) > 1:
        return {"shapes": sorted(shapes), "labels": np.array(labels)}
    return data.ArrayDataset(np.stack(images), np.array(labels))
