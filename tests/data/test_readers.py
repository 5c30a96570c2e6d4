import gzip
import pickle
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnmod.data import readCIFAR, readIDX, readImdb, readSVHN


def encode_idx(array, code=8):
    sizes = struct.pack(f">{array.ndim}I", *array.shape)
    return bytes([0, 0, code, array.ndim]) + sizes + array.tobytes()


def generate_pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("dtype", "code"), [("u1", 8), ("i1", 9), ("i2", 11), ("i4", 12), ("f4", 13), ("f8", 14)]
)
def test_idx_preserves_shape_and_dtype(tmp_path, compress, dtype, code):
    array = np.arange(24).astype(dtype).reshape(2, 3, 4)
    (tmp_path / "a").write_bytes(compress(encode_idx(array.astype(">" + dtype), code)))
    assert_array_equal(readIDX(tmp_path / "a"), array, strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX"),
        (b"<html>", "not an IDX"),
        (b"\0\0\x08\x03\0\0", "truncated"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "only 0"),
        (encode_idx(generate_pixels(9)) + b"x", "contains more"),
        (gzip.compress(encode_idx(generate_pixels(99)), mtime=0)[:-20], "truncated"),
    ],
    ids=range(6),
)
def test_invalid_idx_raises(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        readIDX(tmp_path / "a")


@pytest.mark.parametrize(
    ("classes", "prefix", "label"), [(10, b"\7", 7), (100, b"\x13\x63", 99), (20, b"\x13\x63", 19)]
)
def test_cifar_selects_label_byte(tmp_path, classes, prefix, label):
    image = generate_pixels(3, 32, 32)
    (tmp_path / "a.bin").write_bytes(prefix + image.tobytes())
    dataset = readCIFAR([tmp_path / "a.bin"] * 2, classes)
    assert_array_equal(dataset.inputs, [image, image])
    assert dataset.targets.tolist() == [label, label]


@pytest.mark.parametrize(
    ("content", "message"),
    [(pickle.dumps({}), "pickle"), (bytes(3074), "record size"), (b"\x0b" * 3073, "label 11")],
    ids=range(3),
)
def test_invalid_cifar_raises(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        readCIFAR(tmp_path / "a")


@pytest.mark.parametrize("count", [1, 3])
def test_svhn_maps_class_10_to_digit_0(save_mat, count):
    stored = generate_pixels(4, 5, 3, count).squeeze()
    dataset = readSVHN(save_mat({"X": stored, "y": np.uint8([[10], [1], [9]])[:count]}))
    assert dataset.inputs.shape == (count, 3, 4, 5)
    assert dataset.inputs[0, 2, 1, 3] == stored[1, 3, 2].flat[0]
    assert dataset.targets.tolist() == [0, 1, 9][:count]


@pytest.mark.parametrize("nested", [False, True])
def test_imdb_is_transposed_and_split(save_mat, nested):
    data = generate_pixels(4, 5, 2, 4).astype(np.float32)
    fields = {
        "data": data,
        "labels": np.array([[1.0, 2, 0, 2]]),
        "set": np.uint8([[1, 3, 1, 1]]),
        "data_mean": data[..., 0],
    }
    variables = {"images": fields, "meta": {"classes": ["cat", "dog"]}}
    imdb = readImdb(save_mat({"imdb": variables} if nested else variables))
    assert imdb.train.targets.tolist() == [0, -1, 1]
    assert imdb.val is None
    assert_array_equal(imdb.test.inputs[0, 1], data[:, :, 1, 1])
    assert_array_equal(imdb.mean, imdb.train.inputs[0])
    assert imdb.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("stored", "option", "expected"),
    [
        ([[-1.0, 1]], None, [-1, 1]),
        ([[0.5, 2]], None, [0.5, 2]),
        ([[3.0, 2]], False, [3, 2]),
        ([[1.0, 2], [3, 4]], None, [[1, 3], [2, 4]]),
        ([[1.0, 2], [3, 4]], True, [[0, 2], [1, 3]]),
    ],
)
def test_imdb_decrements_only_class_labels(save_mat, stored, option, expected):
    fields = {"data": generate_pixels(3, 4, 2), "label": np.array(stored), "set": np.ones((1, 2))}
    train = readImdb(save_mat({"images": fields}), option).train
    assert train.inputs.shape == (2, 1, 3, 4)
    assert train.targets.tolist() == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"net": "x"}, "not an imdb"),
        ({"images": {"name": ["a.jpg"]}}, "no pixels"),
        (
            {"images": {"data": generate_pixels(2, 2, 1, 3), "set": np.ones((1, 2))}},
            "expected 2 samples",
        ),
    ],
)
def test_invalid_imdb_raises(save_mat, variables, message):
    with pytest.raises(ValueError, match=message):
        readImdb(save_mat(variables))
