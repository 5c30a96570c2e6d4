"""The HDF5 file: a version, a JSON description, and one 1-D dataset per dtype.

HDF5 only allocates the datasets. Their bytes are read and written directly, which is faster for
many small arrays and turns a full disk into an ordinary exception.
"""

import io
import json
import os
import zlib
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from optim.files import PathLike, atomic_write

from ...data.editing import edit_hdf5
from ..limits import DEPTH_MESSAGE

if TYPE_CHECKING:
    import h5py

FORMAT_VERSION = 1
DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_DATASET_DTYPES = {**DTYPES, "description": DTYPES["uint8"]}


class Block(TypedDict):
    """A contiguous range of memory. If it is not `stored`, it loads as zeros."""

    dtype: str
    size: int
    stored: bool
    flat: bool


type View = list[Any]
"""[block index, offset, shape], followed by the strides unless the array is in C order."""

ComponentEntry = TypedDict("ComponentEntry", {"class": str, "attributes": dict[str, object]})


class Description(TypedDict):
    blocks: list[Block]
    arrays: list[View]
    components: list[ComponentEntry]
    value: object


def write_file(
    path: PathLike, description: Description, vectors: dict[str, list[np.ndarray]]
) -> None:
    """`vectors` maps a dtype's name to the consecutive segments of its dataset."""
    encoded = json.dumps(description, separators=(",", ":"), allow_nan=False).encode()
    datasets = {"description": [np.frombuffer(encoded, np.uint8)], **vectors}
    with atomic_write(path) as temporary:
        try:
            temporary.touch()
            # From format 1.8 on, HDF5's own structures carry checksums.
            with edit_hdf5(temporary, "w", sync=False, libver=("v108", "v108")) as file:
                file.attrs["nnmod_version"] = FORMAT_VERSION
                offsets = [_allocate_dataset(file, *dataset) for dataset in datasets.items()]
            with open(temporary, "r+b") as stream:
                for offset, segments in zip(offsets, datasets.values(), strict=True):
                    stream.seek(offset)
                    stream.writelines(segment.data for segment in segments)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _allocate_dataset(file: h5py.File, name: str, segments: list[np.ndarray]) -> int:
    """Create a dataset and its checksum without writing the data. Returns its byte offset."""
    from h5py import h5d, h5p

    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5d.FILL_TIME_NEVER)
    size = sum(segment.size for segment in segments)
    dataset = file.create_dataset(name, (size,), _DATASET_DTYPES[name], dcpl=properties)
    checksum = 0
    for segment in segments:
        checksum = zlib.crc32(segment.data, checksum)
    dataset.attrs["crc32"] = np.uint32(checksum)
    return dataset.id.get_offset()


class _DatasetCursor:
    """The read position in a dataset, and the checksum of the bytes before it."""

    def __init__(self, file: h5py.File, name: str, file_size: int) -> None:
        import h5py

        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"the dataset {name!r} is a link, which nn.save never writes")
        dataset = file[name]
        offset = None if dataset.external else dataset.id.get_offset()
        if offset is None or dataset.dtype != _DATASET_DTYPES[name]:
            raise ValueError(
                f"the dataset {name!r} is not plain {_DATASET_DTYPES[name]} stored in the file "
                "itself, as nn.save writes it"
            )
        self.position: int = offset
        self.end: int = offset + dataset.nbytes
        if self.end > file_size:
            raise ValueError(
                f"the file is truncated: {name!r} ends at byte {self.end} of {file_size}"
            )
        self.size: int = dataset.size
        self.expected_checksum = int(dataset.attrs["crc32"])
        self.checksum = 0


class Reader:
    """Reads each dataset sequentially, and verifies its checksum at its end."""

    def __init__(self, stream: io.BufferedReader) -> None:
        import h5py

        self._stream = stream
        self.file_size = stream.seek(0, os.SEEK_END)
        with h5py.File(stream, "r") as file:
            _validate_version(file)
            names = [name for name in file if name in _DATASET_DTYPES]
            self._cursors = {name: _DatasetCursor(file, name, self.file_size) for name in names}

    def get_dataset_size(self, name: str) -> int:
        return self._cursors[name].size if name in self._cursors else 0

    def read_description(self) -> Description:
        encoded = np.empty(self.get_dataset_size("description"), np.uint8)
        self.read_into("description", encoded)
        try:
            return json.loads(encoded.tobytes())
        except RecursionError:
            raise ValueError(DEPTH_MESSAGE) from None

    def read_into(self, name: str, vector: np.ndarray) -> None:
        """Read the next `vector.size` elements of the dataset `name`."""
        cursor = self._cursors[name]
        self._stream.seek(cursor.position)
        self._stream.readinto(vector.data)
        cursor.position += vector.nbytes
        cursor.checksum = zlib.crc32(vector.data, cursor.checksum)
        if cursor.position == cursor.end and cursor.checksum != cursor.expected_checksum:
            raise ValueError(f"the file is damaged: the dataset {name!r} fails its checksum")


def _validate_version(file: h5py.File) -> None:
    if "nnmod_version" not in file.attrs:
        raise ValueError(
            f"it is an HDF5 file that nn.save did not write (it holds {list(file)[:5]}); "
            "read samples with nn.data.HDF5Dataset, and Caffe's weights with nnmod.caffe"
        )
    if (version := int(file.attrs["nnmod_version"])) != FORMAT_VERSION:
        raise ValueError(
            f"the file has format version {version}, and this nnmod reads version "
            f"{FORMAT_VERSION}; install a newer nnmod"
        )
