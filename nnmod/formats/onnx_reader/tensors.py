"""Decodes tensors, including those whose data is in a file beside the model."""

import math
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

import numpy as np

from optim.extras import require

from .operators.base import validate_size
from .operators.views import get_dtype

if TYPE_CHECKING:
    import onnx

_MAX_READS_PER_BYTE = 2  # so that overlapping tensors cannot unfold a small file into a large model


class TensorReader:
    def __init__(self, model_path: Path) -> None:
        self._onnx = require("onnx", extra="onnx")
        self._directory = model_path.absolute().parent.resolve()
        # A download cache links the model and its data to files in another directory.
        self._allowed_directories = self._directory, model_path.resolve().parent
        self._read_byte_counts: dict[Path, int] = {}

    def read_tensor(self, tensor: onnx.TensorProto) -> np.ndarray:
        """A writable array. Nothing is allocated for a size that the data does not have."""
        dtype = get_dtype(tensor.data_type)
        shape = tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape {shape} has a negative size")
        validate_size(shape)
        if tensor.data_location != tensor.EXTERNAL:
            return np.array(self._onnx.numpy_helper.to_array(tensor))
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._resolve_location(entries.get("location", ""))
        offset = int(entries.get("offset", 0))
        byte_count = math.prod(shape) * dtype.itemsize
        file_size = path.stat().st_size
        length = int(entries.get("length", byte_count))
        if length != byte_count or not 0 <= offset <= file_size - byte_count:
            raise ValueError(
                f"a shape of {shape} needs {byte_count} bytes, but the external data has "
                f"offset={offset} and length={length} in a file of {file_size} bytes"
            )
        self._read_byte_counts[path] = self._read_byte_counts.get(path, 0) + byte_count
        if self._read_byte_counts[path] > _MAX_READS_PER_BYTE * file_size:
            raise ValueError(f"the tensors in {path.name!r} overlap")
        values = np.fromfile(path, dtype.newbyteorder("<"), math.prod(shape), offset=offset)
        return values.astype(dtype, copy=False).reshape(shape)

    def _resolve_location(self, location: str) -> Path:
        relative_path = PureWindowsPath(location)  # which recognizes both kinds of separator
        path = self._directory.joinpath(*relative_path.parts)
        if not relative_path.anchor and ".." not in relative_path.parts:
            if not path.is_file():
                raise ValueError(f"its external data {location!r} is not a file beside the model")
            path = path.resolve()
            if path.is_relative_to(self._directory) or path.parent in self._allowed_directories:
                return path
        raise ValueError(f"its external data {location!r} is outside the model's directory")
