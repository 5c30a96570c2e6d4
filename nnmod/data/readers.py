"""Readers for the file formats of MNIST, CIFAR, SVHN and MatConvNet's image databases."""

import gzip
import io
import math
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optim.files import PathLike

from .datasets import ArrayDataset
from .matlab import as_list, readMat

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_IDX_RANK = 32
_GZIP_MAGIC = b"\x1f\x8b"
_PICKLE_MAGIC = b"\x80"
_CIFAR_SHAPE = (3, 32, 32)
_READ_CHUNK_BYTES = 4 << 20
_COPY_CHUNK_BYTES = 1 << 16


def readIDX(path: PathLike) -> np.ndarray:
    """The array in an IDX file (MNIST's format), plain or gzipped, in its shape and dtype."""
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
        try:
            return _parse_idx(stream, path)
        except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}); copy it again") from error


def _parse_idx(stream: io.BufferedIOBase, path: PathLike) -> np.ndarray:
    magic = stream.read(4)
    if (
        len(magic) < 4
        or magic[:2] != b"\0\0"
        or magic[2] not in _IDX_DTYPES
        or magic[3] > _MAX_IDX_RANK
    ):
        raise ValueError(f"{path} is not an IDX file: it starts with {magic!r}")
    dtype = np.dtype(_IDX_DTYPES[magic[2]])
    rank = magic[3]
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    expected_size = math.prod(shape) * dtype.itemsize
    # Reading in chunks keeps a damaged header from allocating more than the file contains.
    content = bytearray()
    while len(content) <= expected_size and (chunk := stream.read(_READ_CHUNK_BYTES)):
        content += chunk
    if len(content) != expected_size:
        actual_size = f"only {len(content)}" if len(content) < expected_size else "more"
        raise ValueError(
            f"{path} is truncated or damaged: its shape {shape} needs {expected_size} bytes, "
            f"but it contains {actual_size}; copy it again"
        )
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def readCIFAR(files: PathLike | Sequence[PathLike], classes: int = 10) -> ArrayDataset:
    """uint8 images (N, 3, 32, 32) and labels from one or more of CIFAR's .bin files.

    `classes` is 10 for CIFAR-10, and 100 or 20 for CIFAR-100's fine or coarse labels.
    """
    paths = [files] if isinstance(files, str | os.PathLike) else files
    return parse_cifar([(str(path), Path(path).read_bytes()) for path in paths], classes)


def parse_cifar(files: list[tuple[str, bytes]], classes: int) -> ArrayDataset:
    """Like `readCIFAR`, for the name and content of each file."""
    if classes not in (10, 20, 100):
        raise ValueError(f"classes must be 10 (CIFAR-10), 100 or 20 (CIFAR-100), got {classes!r}")
    if not files:
        raise ValueError("files must name at least one CIFAR file, got an empty list")
    label_bytes = 1 if classes == 10 else 2
    record_bytes = label_bytes + math.prod(_CIFAR_SHAPE)
    images = []
    labels = []
    for name, content in files:
        if content.startswith(_PICKLE_MAGIC):
            raise ValueError(
                f"{name} is a pickle, which could execute code and is never read; "
                "use CIFAR's binary version"
            )
        if not content or len(content) % record_bytes:
            raise ValueError(
                f"{name} has {len(content)} bytes, not a positive multiple of the record size "
                f"{record_bytes}: it is truncated, is not CIFAR's binary version, or does not "
                f"match classes={classes}"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
        images.append(records[:, label_bytes:].reshape(-1, *_CIFAR_SHAPE))
        labels.append(records[:, 1 if classes == 100 else 0])
        if labels[-1].max() >= classes:
            raise ValueError(f"{name} has the label {labels[-1].max()}, but classes={classes}")
    return ArrayDataset(np.concatenate(images), np.concatenate(labels).astype(np.int64))


def readSVHN(path: PathLike) -> ArrayDataset:
    """uint8 images (N, 3, 32, 32) and digits 0 to 9 from a file of SVHN's cropped digits."""
    variables = readMat(path)
    images = _get_numeric_field(variables, "X", path)
    labels = _get_numeric_field(variables, "y", path).ravel()
    if (invalid := labels[~np.isin(labels, range(11))]).size:
        raise ValueError(f"{path} is not an SVHN file: y must be 0 to 10, got {invalid[0]}")
    digits = labels.astype(np.int64) % 10  # SVHN stores the digit 0 as class 10
    return ArrayDataset(_transpose_in_place(images, labels.size, path), digits)


class Imdb(NamedTuple):
    """MatConvNet's image database. A split without samples is None."""

    train: ArrayDataset | None
    val: ArrayDataset | None
    test: ArrayDataset | None
    classes: list[str]
    mean: np.ndarray | None


def readImdb(path: PathLike, classLabels: bool | None = None) -> Imdb:
    """MatConvNet's imdb, with H x W x C x N arrays transposed to (N, C, H, W) and split by `set`.

    1 is subtracted from class labels, so MatConvNet's "ignore" label 0 becomes -1. By default,
    labels are class labels if each image has one non-negative integer; `classLabels` overrides it.
    """
    variables = readMat(path)
    imdb = variables.get("imdb", variables)
    images = imdb.get("images") if isinstance(imdb, dict) else None
    if not isinstance(images, dict):
        raise ValueError(f"{path} is not an imdb: no struct `images` among {list(variables)}")
    if "name" in images and "data" not in images:
        raise ValueError(
            f"{path} has image file names but no pixels; read the names with readMat, and "
            "pass asDataset a function that loads the images"
        )
    split_ids = _get_numeric_field(images, "set", path).ravel()
    data = _transpose_in_place(_get_numeric_field(images, "data", path), split_ids.size, path)
    labels = _read_imdb_labels(images, split_ids.size, classLabels, path)
    # After sorting by split, each split is a slice, so the data is never duplicated.
    order = np.argsort(split_ids, kind="stable")
    for array in (data, labels):
        _permute_in_place(array, order)
    sorted_ids = split_ids[order]
    spans = (
        slice(sorted_ids.searchsorted(split_id), sorted_ids.searchsorted(split_id, "right"))
        for split_id in (1, 2, 3)
    )
    train, val, test = (
        ArrayDataset(data[span], labels[span]) if span.start < span.stop else None for span in spans
    )
    mean = images.get("data_mean")
    if isinstance(mean, np.ndarray) and mean.size:
        mean = np.atleast_3d(mean).transpose(2, 0, 1) if data.ndim == 4 else mean.ravel()
    else:
        mean = None
    return Imdb(train, val, test, _get_class_names(imdb.get("meta")), mean)


def _read_imdb_labels(
    images: Mapping[str, object], sample_count: int, are_classes: bool | None, path: PathLike
) -> np.ndarray:
    labels = _get_numeric_field(images, "label" if "label" in images else "labels", path)
    if labels.size == sample_count:
        labels = labels.flatten()
    else:
        labels = _transpose_in_place(labels, sample_count, path)
    if are_classes or (are_classes is None and labels.ndim == 1):
        invalid = labels[~((labels >= 0) & (labels == np.floor(labels)) & np.isfinite(labels))]
        if not invalid.size:
            return labels.astype(np.int64) - 1
        if are_classes:
            raise ValueError(
                f"{path}: classLabels=True needs non-negative integers, got the label {invalid[0]}"
            )
    return labels


def _get_class_names(meta: object) -> list[str]:
    names = meta.get("classes", []) if isinstance(meta, dict) else []
    if isinstance(names, dict):
        names = names.get("name", [])
    if isinstance(names, np.ndarray):
        return [f"{number:g}" for number in names.ravel()]
    return [str(name) for name in as_list(names)]


def _get_numeric_field(fields: Mapping[str, object], name: str, path: PathLike) -> np.ndarray:
    if not isinstance(value := fields.get(name), np.ndarray):
        raise ValueError(f"{path}: expected a numeric array `{name}` among {list(fields)}")
    return value


def _transpose_in_place(array: np.ndarray, sample_count: int, path: PathLike) -> np.ndarray:
    """H x W x C x N or H x W x N as (N, C, H, W), and D x N as (N, D), in C order.

    The result reuses the memory of a column-major `array`, which is invalid afterwards.
    """
    if sample_count == 1 and array.shape[-1] != 1:  # MATLAB drops trailing axes of size 1
        array = np.atleast_3d(array)[..., None]
    if array.shape[-1] != sample_count:
        raise ValueError(
            f"{path}: expected {sample_count} samples along the last axis of {array.shape}"
        )
    if array.ndim == 2:
        return np.ascontiguousarray(array.T)
    source = np.moveaxis(array[:, :, None] if array.ndim == 3 else array, (-1, -2), (0, 1))
    # Each sample occupies the same bytes in both layouts.
    result = array.ravel(order="F").reshape(source.shape)
    step = max(1, _COPY_CHUNK_BYTES * sample_count // max(array.nbytes, 1))
    for start in range(0, sample_count, step):
        result[start : start + step] = source[start : start + step].copy()
    return result


def _permute_in_place(array: np.ndarray, order: np.ndarray) -> None:
    """array[:] = array[order], following each cycle of the permutation with one spare row."""
    sources = order.copy()
    for start in np.flatnonzero(sources != np.arange(len(sources))):
        if sources[start] == start:
            continue
        first_row = array[start].copy()
        index = start
        while (source := sources[index]) != start:
            array[index] = array[source]
            sources[index] = index
            index = source
        array[index] = first_row
        sources[index] = index
