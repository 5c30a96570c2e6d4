"""Data layers. They run outside the net's graph, so that the graph can be traced and replayed."""

import io
import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from optim.extras import require
from optim.runtime import Shape

from ..data import HDF5Dataset, readLabelledList
from ..data.hdf5 import resolve_files
from ..data.hdf5_files import get_sample_datasets, open_hdf5
from ..data.image_files import decode_image
from ..kernels.random import generator
from .files.binary import parse_message
from .fillers import draw_values, validate_filler
from .images import resize_image
from .prototxt import locate_errors
from .registry import validate_blob_shape
from .schema import Message, create_message, get_enum_name, is_train_phase
from .transform import Transform

type LabelledImage = tuple[np.ndarray, int]
type _ShapesByFile = list[tuple[Path, list[Shape]]]  # the shapes of the datasets in each file

# LMDB environments by (device, inode). A process must not open the same one twice.
_lmdb_environments: weakref.WeakValueDictionary[tuple[int, int], Any] = (
    weakref.WeakValueDictionary()
)


class BatchReader(Protocol):
    """An infinite sequence of batches."""

    shapes: list[Shape]  # one per top

    def read_batch(self) -> list[np.ndarray]:
        """The next batch: one array per top."""


class OpenDataLayer(NamedTuple):
    spec: Message
    location: str
    reader: BatchReader


class HDF5Data:
    """Cycles through the rows of the listed files. Shuffling permutes rows across all files."""

    def __init__(self, spec: Message, is_training: bool) -> None:
        options = spec.hdf5_data_param
        self._dataset = HDF5Dataset(options.source, list(spec.top), None)
        self._batch_size = _read_batch_size(options)
        self._rows = _cycle_rows(len(self._dataset), options.shuffle)
        self._prefetched: Iterator[list[np.ndarray]] = iter(())
        self.shapes: list[Shape] = [
            (self._batch_size, *self._dataset.shapes[top][1:]) for top in spec.top
        ]

    def read_batch(self) -> list[np.ndarray]:
        if (batch := next(self._prefetched, None)) is None:
            self._prefetched = self._prefetch_batches()
            batch = next(self._prefetched)
        return batch

    def _prefetch_batches(self) -> Iterator[list[np.ndarray]]:
        size = self._batch_size
        row_count = size * max(1, min(self._dataset.readAhead, len(self._dataset)) // size)
        columns = self._dataset.getBatch(np.fromiter(self._rows, np.int64, row_count))[0]
        arrays = [column.astype(np.float32, copy=False) for column in columns]
        for start in range(0, row_count, size):
            yield [array[start : start + size] for array in arrays]


class HDF5Samples:
    """HDF5Data with batch_size 1 for files whose samples differ in size."""

    def __init__(self, spec: Message, shapes_by_file: _ShapesByFile) -> None:
        self._names = list(spec.top)
        self._paths = [path for path, _ in shapes_by_file]
        self._starts = np.cumsum([0, *(shapes[0][0] for _, shapes in shapes_by_file)])
        self._rows = _cycle_rows(int(self._starts[-1]), spec.hdf5_data_param.shuffle)
        self.shapes: list[Shape] = [(1, *shape[1:]) for shape in shapes_by_file[0][1]]

    def read_batch(self) -> list[np.ndarray]:
        row = next(self._rows)
        file_index = np.searchsorted(self._starts, row, side="right") - 1
        row -= int(self._starts[file_index])
        with open_hdf5(path := self._paths[file_index]) as file:
            datasets = get_sample_datasets(file, self._names, path)
            return [dataset[row : row + 1].astype(np.float32) for dataset in datasets]


def _open_hdf5_data(spec: Message, is_training: bool) -> BatchReader:
    _reject_transform(spec)
    options = spec.hdf5_data_param
    if options.batch_size == 1:
        shapes_by_file: _ShapesByFile = []
        for path in resolve_files(options.source):
            with open_hdf5(path) as file:
                shapes = [dataset.shape for dataset in get_sample_datasets(file, spec.top, path)]
            if shapes[0][0]:
                shapes_by_file.append((path, shapes))
        if len({tuple(shape[1:] for shape in shapes) for _, shapes in shapes_by_file}) > 1:
            return HDF5Samples(spec, shapes_by_file)
    return HDF5Data(spec, is_training)


class LabelledImageReader:
    """The base of layers whose tops are transformed images and, optionally, their labels."""

    def __init__(
        self, spec: Message, options: Message, is_training: bool, samples: Iterator[LabelledImage]
    ) -> None:
        if len(spec.top) > 2:
            raise ValueError(f"expected at most 2 tops, images and labels, got {len(spec.top)}")
        self._batch_size = _read_batch_size(options)
        self._transform = Transform(spec.transform_param, is_training)
        first_sample = next(samples)
        self.samples = itertools.chain([first_sample], samples)
        image_shape = self._transform.infer_shape(first_sample[0].shape)
        self.shapes: list[Shape] = [(self._batch_size, *image_shape), (self._batch_size,)]
        del self.shapes[len(spec.top) :]

    def read_batch(self) -> list[np.ndarray]:
        images, labels = zip(*itertools.islice(self.samples, self._batch_size), strict=True)
        return [self._transform(images), np.array(labels, np.float32)][: len(self.shapes)]


class Data(LabelledImageReader):
    """Cycles through the Datum records of an LMDB, in key order."""

    record_count: int

    def __init__(self, spec: Message, is_training: bool) -> None:
        options = spec.data_param
        if (backend := get_enum_name(options, "backend")) != "LMDB":
            raise ValueError(
                f"backend is {backend}, but LevelDB is not supported; "
                "convert the data to LMDB and set `backend: LMDB`"
            )
        self._source = options.source
        self._is_color: bool | None = None  # None keeps the channels of each encoded image
        if spec.transform_param.force_color or options.force_encoded_color:
            self._is_color = True
        elif spec.transform_param.force_gray:
            self._is_color = False
        records = self._cycle_records(_draw_skip_count(options))
        super().__init__(spec, options, is_training, itertools.starmap(self._parse_record, records))

    def _cycle_records(self, skip_count: int) -> Iterator[tuple[bytes, bytes]]:
        lmdb = require("lmdb", extra="caffe")
        try:
            environment = _open_lmdb(self._source)
            self.record_count = environment.stat()["entries"]
            if not self.record_count:
                raise ValueError(f"the LMDB {self._source} holds no records")
            transaction = environment.begin()
            yield from itertools.islice(transaction.cursor(), skip_count % self.record_count, None)
            while True:
                yield from transaction.cursor()
        except lmdb.Error as error:
            raise ValueError(f"cannot read the LMDB {self._source}: {error}") from error

    def _parse_record(self, key: bytes, value: bytes) -> LabelledImage:
        try:
            datum = parse_message(value, "Datum")
            return self._decode_datum(datum), datum.label
        except (OSError, ValueError) as error:
            raise ValueError(f"{self._source}, record {key!r}: {error}") from error

    def _decode_datum(self, datum: Message) -> np.ndarray:
        if datum.encoded:
            return decode_image(io.BytesIO(datum.data), self._is_color)
        shape = datum.channels, datum.height, datum.width
        values: np.ndarray = np.frombuffer(datum.data, np.uint8)
        if not values.size:
            values = np.array(datum.float_data, np.float32)
        if min(shape) < 1 or values.size != math.prod(shape):
            raise ValueError(f"an image of shape {shape} holds {values.size} numbers")
        return values.reshape(shape)


class ImageData(LabelledImageReader):
    """Cycles through the images of a list file with `path label` lines."""

    def __init__(self, spec: Message, is_training: bool) -> None:
        options = spec.image_data_param
        size = (options.new_height, options.new_width)
        if any(size) and not all(size):
            raise ValueError(f"set both new_height and new_width, or neither; got {size}")
        self._size = validate_blob_shape(size) if all(size) else None
        self._is_color = options.is_color
        self._paths, self._labels = readLabelledList(options.source, options.root_folder or None)
        row_count = len(self._paths)
        skip_count = _draw_skip_count(options) % row_count
        rows = itertools.islice(_cycle_rows(row_count, options.shuffle), skip_count, None)
        super().__init__(spec, options, is_training, map(self._load_sample, rows))

    def _load_sample(self, row: int) -> LabelledImage:
        with locate_errors(self._paths[row]):
            image = decode_image(self._paths[row], self._is_color)
        return image if self._size is None else resize_image(image, self._size), self._labels[row]


class MemoryData:
    """Cycles through the arrays that were passed to `Net.set_input_arrays`."""

    def __init__(self, spec: Message, is_training: bool) -> None:
        options = spec.memory_data_param
        if len(spec.top) != 2:
            raise ValueError(f"expected 2 tops, data and labels, got {len(spec.top)}")
        self._batch_size = _read_batch_size(options)
        self._sample_shape = (options.channels, options.height, options.width)
        self._transform: Transform | None = None
        if spec.HasField("transform_param"):
            self._transform = Transform(spec.transform_param, is_training)
        self._arrays: tuple[np.ndarray, ...] = ()
        self._rows: Iterator[int] = iter(())
        self.shapes: list[Shape] = [(self._batch_size, *self._sample_shape), (self._batch_size,)]

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        data = np.array(data, np.float32)
        labels = np.array(labels, np.float32).reshape(-1)
        sample_shape = data.shape[1:]
        if self._transform and data.ndim == 4:
            sample_shape = self._transform.infer_shape(sample_shape)
        if sample_shape != self._sample_shape or not 0 < len(labels) == len(data):
            raise ValueError(
                f"expected samples of {self._sample_shape} and a label for each, "
                f"got data of {data.shape} and {len(labels)} labels"
            )
        self._arrays = data, labels
        self._rows = _cycle_rows(len(data), shuffle=False)

    def read_batch(self) -> list[np.ndarray]:
        if not self._arrays:
            raise ValueError("MemoryData has no data yet; call net.set_input_arrays(data, labels)")
        rows = np.fromiter(self._rows, np.int64, self._batch_size)
        data, labels = (array[rows] for array in self._arrays)
        return [self._transform(list(data)) if self._transform else data, labels]


class DummyData:
    """Draws each batch from fillers."""

    def __init__(self, spec: Message, is_training: bool) -> None:
        _reject_transform(spec)
        options = spec.dummy_data_param
        top_count = len(spec.top)
        legacy_fields = ("num", "channels", "height", "width")
        self.shapes: list[Shape]
        if any(getattr(options, field) for field in legacy_fields):
            sizes = (repeat_per_top(getattr(options, f), top_count, f) for f in legacy_fields)
            self.shapes = list(zip(*sizes, strict=True))
        else:
            shapes = repeat_per_top(options.shape, top_count, "shape")
            self.shapes = [tuple(shape.dim) for shape in shapes]
        fillers = options.data_filler or [create_message("Filler")]
        self._fillers = repeat_per_top(fillers, top_count, "data_filler")
        for filler, shape in zip(self._fillers, self.shapes, strict=True):
            validate_filler(filler, shape)

    def read_batch(self) -> list[np.ndarray]:
        return list(map(draw_values, self._fillers, self.shapes))


DATA_LAYER_TYPES: dict[str, Callable[[Message, bool], BatchReader]] = {
    "Data": Data,
    "DummyData": DummyData,
    "HDF5Data": _open_hdf5_data,
    "ImageData": ImageData,
    "MemoryData": MemoryData,
}


def open_data_layer(spec: Message, phase: str, location: str) -> OpenDataLayer:
    is_training = bool(is_train_phase(spec, default=phase == "TRAIN"))
    return OpenDataLayer(spec, location, DATA_LAYER_TYPES[spec.type](spec, is_training))


def repeat_per_top[Value](values: Sequence[Value], top_count: int, field: str) -> list[Value]:
    """One value per top, from a repeated field that has either that many values or one."""
    if len(values) not in (1, top_count):
        raise ValueError(
            f"expected one {field}, or one for each of the {top_count} tops; got {len(values)}"
        )
    return list(values) * (top_count // len(values))


def _read_batch_size(options: Message) -> int:
    if not options.batch_size:
        raise ValueError("batch_size must be at least 1, got 0")
    return options.batch_size


def _reject_transform(spec: Message) -> None:
    if spec.HasField("transform_param"):
        raise ValueError(f"{spec.type} does not apply transform_param; transform the stored data")


def _cycle_rows(row_count: int, shuffle: bool) -> Iterator[int]:
    while True:
        yield from generator.permutation(row_count) if shuffle else range(row_count)


def _draw_skip_count(options: Message) -> int:
    return int(generator.integers(options.rand_skip)) if options.rand_skip else 0


def _open_lmdb(source: str) -> Any:
    """The read-only `lmdb.Environment` of a database directory or file."""
    is_directory = os.path.isdir(source)
    status = os.stat(os.path.join(source, "data.mdb") if is_directory else source)
    key = (status.st_dev, status.st_ino)
    if (environment := _lmdb_environments.get(key)) is None:
        lmdb = require("lmdb", extra="caffe")
        environment = lmdb.open(source, subdir=is_directory, readonly=True, lock=False)
        _lmdb_environments[key] = environment
    # Reading past the end of a memory-mapped file would terminate the process with SIGBUS.
    expected_size = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if status.st_size < expected_size:
        raise ValueError(
            f"the LMDB {source} is truncated: it has {status.st_size} of {expected_size} bytes"
        )
    return environment
