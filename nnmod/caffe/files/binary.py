"""Caffe's binary protobuf files."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from optim.files import PathLike, atomic_write
from optim.runtime import Array, to_host

from ..schema import Message, create_message, import_protobuf
from ..upgrade import V0_FORMAT_ERROR
from .records import SolverState, StoredLayer, Weights

MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit for a message

_LEGACY_SHAPE_FIELDS = ("num", "channels", "height", "width")
_RAW_DATA_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}  # by NVCaffe's enum Type
_MAX_FIELD_OVERHEAD = 32  # bytes of tags and lengths around a blob, a layer or a string
_MAX_DIMENSION_BYTES = 10  # a varint


def parse_message(data: bytes, message_type: str, raw: bool = False) -> Message:
    message = create_message(message_type, raw)
    try:
        message.ParseFromString(data)
    except import_protobuf("message").DecodeError:
        raise ValueError(
            f"these {len(data)} bytes, which begin with {data[:12]!r}, are not a binary Caffe "
            f"{message_type} message: the file is truncated, damaged, or in another format"
        ) from None
    return message


def estimate_file_size(arrays: Sequence[Array], strings: Sequence[str] = ()) -> int:
    """An upper bound on the bytes of a message that consists of `arrays` and `strings`."""
    array_bytes = sum(4 * array.size + _MAX_DIMENSION_BYTES * array.ndim for array in arrays)
    string_bytes = sum(len(string.encode(errors="replace")) for string in strings)
    return array_bytes + string_bytes + _MAX_FIELD_OVERHEAD * (len(arrays) + len(strings))


def estimate_weights_size(net_name: str, layers: Sequence[StoredLayer]) -> int:
    arrays = [array for layer in layers for array in (*layer.blobs, *layer.gradients)]
    strings = [string for layer in layers for string in (layer.name, layer.type_name, *layer.tops)]
    return estimate_file_size(arrays, [net_name, *strings])


def estimate_state_size(state: SolverState) -> int:
    return estimate_file_size(state.history, [state.learned_net])


def read_blob(path: PathLike) -> np.ndarray:
    return _decode_blob(_read_message(path, "BlobProto"))


def write_blob(path: PathLike, array: Array) -> None:
    _validate_output_size(path, estimate_file_size([array]), "use nn.save instead")
    blob = create_message("BlobProto", raw=True)
    _encode_blob(blob, array)
    _write_message(path, blob)


def read_weights(path: PathLike) -> Weights | None:
    """The blobs in a `.caffemodel`, or None if the file contains no layers."""
    net = _read_message(path, "Net")
    if any(layer.HasField("layer") for layer in net.layers):
        raise ValueError(f"this file {V0_FORMAT_ERROR}")
    layers = [*net.layers, *net.layer]
    if not layers:
        return None
    return {
        layer.name: dict(enumerate(map(_decode_blob, layer.blobs)))
        for layer in layers
        if layer.blobs
    }


def write_weights(path: PathLike, net_name: str, layers: Sequence[StoredLayer]) -> None:
    size = estimate_weights_size(net_name, layers)
    _validate_output_size(path, size, "append .h5 to the file name to write HDF5")
    net = create_message("Net", raw=True, name=net_name)
    for layer in layers:
        message = net.layer.add(name=layer.name, type=layer.type_name, top=layer.tops)
        for array, gradient in itertools.zip_longest(layer.blobs, layer.gradients):
            _encode_blob(message.blobs.add(), array, gradient)
    _write_message(path, net)


def read_state(path: PathLike) -> SolverState | None:
    """The contents of a `.solverstate`, or None if the file is another message."""
    message = _read_message(path, "SolverState")
    if not message.HasField("iter"):
        return None
    history = [_decode_blob(blob) for blob in message.history]
    return SolverState(message.iter, message.learned_net, history, message.current_step)


def write_state(path: PathLike, state: SolverState) -> None:
    _validate_output_size(path, estimate_state_size(state), "set snapshot_format: HDF5")
    message = create_message("SolverState", raw=True, **state._replace(history=[])._asdict())
    for array in state.history:
        _encode_blob(message.history.add(), array)
    _write_message(path, message)


def _read_message(path: PathLike, message_type: str) -> Message:
    if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
        raise ValueError(f"a binary Caffe file is limited to 2 GB, but this one has {size:,} bytes")
    return parse_message(Path(path).read_bytes(), message_type, raw=True)


def _validate_output_size(path: PathLike, size: int, advice: str) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"cannot write {path}: it needs about {size:,} bytes, but a binary Caffe file is "
            f"limited to 2 GB; {advice}"
        )


def _write_message(path: PathLike, message: Message) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(message.SerializeToString())


def _decode_blob(blob: Message) -> np.ndarray:
    """The array in a raw BlobProto."""
    if any(map(blob.HasField, _LEGACY_SHAPE_FIELDS)):
        shape = tuple(getattr(blob, field) for field in _LEGACY_SHAPE_FIELDS)
    else:
        shape = tuple(blob.shape.dim)
    if chunks := blob.double_data or blob.data:
        values = np.frombuffer(b"".join(chunks), "<f8" if blob.double_data else "<f4")
    elif blob.HasField("raw_data"):
        if blob.raw_data_type not in _RAW_DATA_DTYPES:
            raise ValueError(
                f"a blob has the raw_data_type {blob.raw_data_type}; "
                "expected 0 (DOUBLE), 1 (FLOAT) or 2 (FLOAT16)"
            )
        values = np.frombuffer(blob.raw_data, _RAW_DATA_DTYPES[blob.raw_data_type])
    else:  # a raw message keeps unpacked numbers as unknown fields
        blob = parse_message(blob.SerializeToString(), "BlobProto")
        values = np.array(blob.double_data or blob.data)
    if min(shape, default=0) < 0 or values.size != math.prod(shape):
        raise ValueError(f"a blob of shape {shape} holds {values.size} numbers")
    return values.reshape(shape)


def _encode_blob(blob: Message, array: Array, gradient: Array | None = None) -> None:
    """Store `array` and `gradient` as float32 in a raw BlobProto."""
    blob.shape.SetInParent()
    blob.shape.dim.extend(array.shape)
    for field, values in ((blob.data, array), (blob.diff, gradient)):
        if values is not None:
            field.append(to_host(values).astype("<f4", copy=False).tobytes())
