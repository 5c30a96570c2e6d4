import io
import struct
import tracemalloc
from contextlib import suppress

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from mat_files import save_version73

from nnmod.data import readImdb, readMat, readSVHN
from nnmod.data.matlab import Opaque, as_list

HEADER = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"


def encode_element(element_type, body):
    return struct.pack("<II", element_type, len(body)) + body + bytes(-len(body) % 8)


def encode_matrix(matlab_class, sizes, contents, name=b""):
    flags = encode_element(6, struct.pack("<II", matlab_class, 0))
    return encode_element(
        14,
        flags + encode_element(5, struct.pack("<2i", *sizes)) + encode_element(1, name) + contents,
    )


def test_arrays_preserve_shape_and_class(save_mat):
    arrays = {
        "filters": np.arange(24, dtype=np.float32).reshape(2, 3, 1, 4),
        "scalar": np.array([[2.5]]),
        "column": np.int16([[1], [-2]]),
        "mask": np.array([[True, False]]),
        "empty": np.zeros((0, 3)),
    }
    actual = readMat(save_mat(arrays))
    assert actual.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_structs_cells_and_strings(save_mat):
    net = {
        "layers": [{"type": "conv"}, ["größe", ""], []],
        "params": ({"name": "a", "tags": ["x"]}, {"name": "b", "tags": []}),
        "block": {},
    }
    assert readMat(save_mat({"net": net})) == {"net": {**net, "params": list(net["params"])}}


def test_struct_array_of_size_one_is_a_dict(save_mat):
    value = readMat(save_mat({"params": ({"name": "a"},)}))["params"]
    assert value == {"name": "a"}
    assert as_list(value) == [value]
    assert as_list(np.zeros((0, 0))) == []


def test_version5_special_values(tmp_path):
    cell = np.array([["a", "b"], ["c", "d"]], object)
    variables = {"cell": cell, "rows": ["ab", "cd"], "z": 1 + 2j, "sparse": scipy.sparse.eye(2)}
    scipy.io.savemat(tmp_path / "a.mat", variables)
    assert readMat(tmp_path / "a.mat") == {
        "cell": ["a", "c", "b", "d"],
        "rows": ["ab", "cd"],
        "z": 1 + 2j,
        "sparse": Opaque("sparse"),
    }


def test_doubles_stored_as_bytes_are_restored(tmp_path):
    (tmp_path / "a.mat").write_bytes(
        HEADER + encode_matrix(6, (1, 2), encode_element(2, b"\3\4"), b"pad")
    )
    np.testing.assert_array_equal(readMat(tmp_path / "a.mat")["pad"], [[3.0, 4.0]], strict=True)


def test_error_for_truncated_file_names_it(save_mat):
    path = save_mat({"x": np.random.default_rng(0).random((30, 30))})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"file\.mat.*truncated"):
        readMat(path)


@pytest.mark.parametrize("content", [b"", b"# Created by Octave" * 20])
def test_other_file_format_raises(tmp_path, content):
    (tmp_path / "a.mat").write_bytes(content)
    with pytest.raises(ValueError, match="not a MATLAB file"):
        readMat(tmp_path / "a.mat")


def test_deep_nesting_raises(save_mat):
    value = "x"
    for _ in range(105):
        value = [value]
    with pytest.raises(ValueError, match="nested more than 100"):
        readMat(save_mat({"x": value}))


def test_cell_count_exceeding_file_size_raises(tmp_path):
    (tmp_path / "a.mat").write_bytes(HEADER + encode_matrix(1, (10**6, 10**6), b"", b"x"))
    with pytest.raises(ValueError, match="cannot be stored"):
        readMat(tmp_path / "a.mat")


def add_cycle(file):
    file["x"][0, 0] = file["x"].ref


def add_link(file):
    file["y"] = h5py.ExternalLink("other.h5", "/x")


def add_unstored_array(file):
    array = file.create_dataset("y", (10**6, 10**6), "f8", chunks=(10, 10))
    array.attrs["MATLAB_class"] = np.bytes_("double")


@pytest.mark.parametrize(
    ("edit", "message"),
    [(add_cycle, "contains itself"), (add_link, "link"), (add_unstored_array, "not stored")],
)
def test_invalid_version73_file_raises(tmp_path, edit, message):
    save_version73(tmp_path / "a.mat", {"x": ["a"]})
    with h5py.File(tmp_path / "a.mat", "r+") as file:
        edit(file)
    with pytest.raises(ValueError, match=message):
        readMat(tmp_path / "a.mat")


def test_version73_objects_are_opaque(tmp_path):
    save_version73(tmp_path / "a.mat", {"f": {"code": "exit"}})
    with h5py.File(tmp_path / "a.mat", "r+") as file:
        file["f"].attrs["MATLAB_class"] = np.bytes_("function_handle")
    assert readMat(tmp_path / "a.mat") == {"f": Opaque("function_handle")}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(128, 500), st.integers(0, 255))
def test_corrupted_byte_gives_values_or_value_error(tmp_path_factory, position, byte):
    stream = io.BytesIO()
    scipy.io.savemat(stream, {"net": {"a": np.eye(2), "b": np.array(["x", 1.0], object)}})
    content = bytearray(stream.getvalue())
    content[position % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.mat"
    path.write_bytes(content)
    with suppress(ValueError):
        assert isinstance(readMat(path), dict)


def measure_peak_memory(read, path):
    tracemalloc.start()
    try:
        return read(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("array_count", [1, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.uint8, bool])
def test_version5_peak_memory_is_near_data_size(tmp_path, compressed, array_count, dtype):
    shape = (500, 2400 // array_count // np.dtype(dtype).itemsize)
    values = np.arange(np.prod(shape)).reshape(shape) % 7
    values = values * (1 + 2j) if dtype is np.complex64 else values
    layers = {f"w{index}": (values + index).astype(dtype) for index in range(array_count)}
    scipy.io.savemat(tmp_path / "a.mat", {"net": layers}, do_compression=compressed)
    variables, peak = measure_peak_memory(readMat, tmp_path / "a.mat")
    for name, expected in layers.items():
        np.testing.assert_array_equal(variables["net"][name], expected, strict=True)
    assert peak < 1.4 * sum(array.nbytes for array in layers.values())


def test_image_databases_are_transposed_and_split_without_copies(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (30, 32, 3, 500), np.uint8)
    expected = images.transpose(3, 2, 0, 1)
    split_ids = rng.integers(0, 4, 500)
    fields = {"data": images, "labels": np.arange(1, 501), "set": split_ids}
    scipy.io.savemat(tmp_path / "imdb.mat", {"images": fields})
    imdb, peak = measure_peak_memory(readImdb, tmp_path / "imdb.mat")
    assert peak < 1.4 * images.nbytes
    for split_id, split in enumerate(imdb[:3], start=1):
        np.testing.assert_array_equal(split.inputs, expected[split_ids == split_id])
        np.testing.assert_array_equal(split.targets, np.flatnonzero(split_ids == split_id))
    scipy.io.savemat(tmp_path / "svhn.mat", {"X": images, "y": split_ids})
    svhn, peak = measure_peak_memory(readSVHN, tmp_path / "svhn.mat")
    assert peak < 1.4 * images.nbytes
    np.testing.assert_array_equal(svhn.inputs, expected)


def test_complex_field_does_not_change_class_of_other_fields(tmp_path):
    real = encode_matrix(6, (1, 1), encode_element(2, b"\3"))
    complex_value = encode_matrix(6 | 0x800, (1, 1), 2 * encode_element(2, b"\4"))
    (tmp_path / "a.mat").write_bytes(HEADER + encode_matrix(1, (1, 2), real + complex_value, b"x"))
    first, second = readMat(tmp_path / "a.mat")["x"]
    np.testing.assert_array_equal(first, [[3.0]], strict=True)
    np.testing.assert_array_equal(second, [[4 + 4j]], strict=True)


def test_version5_utf16_rows_are_decoded(tmp_path):
    content = encode_element(4, "a€ßd".encode("utf-16-le"))
    (tmp_path / "a.mat").write_bytes(HEADER + encode_matrix(4, (2, 2), content, b"x"))
    assert readMat(tmp_path / "a.mat") == {"x": ["aß", "€d"]}


def test_version5_checksum_mismatch_raises(tmp_path):
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"x": np.eye(3)}, do_compression=True)
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.mat.*data check"):
        readMat(path)
