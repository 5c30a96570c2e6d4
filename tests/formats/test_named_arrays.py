"""Reading safetensors and .npz files."""

import contextlib
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import nnmod as nn

ARRAYS = {
    "a.weight": np.arange(6, dtype=np.float32).reshape(2, 3),
    "count": np.array(3),
    "empty": np.zeros((0, 2)),
    "half": np.array([1.5, -2], np.float16),
    "mask": np.array([True, False]),
}


def write_npz(arrays, path):
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)


def write_tensor(path, dtype, data, length):
    header = json.dumps({"x": {"dtype": dtype, "shape": [length], "data_offsets": [0, len(data)]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)


@pytest.mark.parametrize("write", [save_file, write_npz])
def test_arrays_load_by_content(tmp_path, write):
    write(ARRAYS, tmp_path / "weights.bin")
    loaded = nn.load(tmp_path / "weights.bin")
    assert loaded.keys() == ARRAYS.keys()
    for name, array in loaded.items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)
        assert array.flags.writeable


def test_bfloat16_becomes_float32(tmp_path):
    write_tensor(tmp_path / "x", "BF16", bytes.fromhex("803f20c0807f"), 3)
    expected = np.array([1, -2.5, np.inf], np.float32)
    np.testing.assert_array_equal(nn.load(tmp_path / "x")["x"], expected, strict=True)
    write_tensor(tmp_path / "x", "F8_E4M3", b"\0", 1)
    with pytest.raises(ValueError, match="'x' has dtype F8_E4M3"):
        nn.load(tmp_path / "x")


def test_pickles_are_rejected(tmp_path):
    np.savez(tmp_path / "objects.npz", table=np.array([{}], object))
    with pytest.raises(ValueError, match=r"objects\.npz.*table.*allow_pickle=False"):
        nn.load(tmp_path / "objects.npz")
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02N.")
    (tmp_path / "old.pt").write_bytes(b"\x80\x02N.")
    for name in ("model.pt", "old.pt"):
        with pytest.raises(ValueError, match=r"PyTorch checkpoint.*safetensors\.torch\.save_file"):
            nn.load(tmp_path / name)


@pytest.mark.parametrize("write", [save_file, write_npz])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(fraction=st.floats(0, 0.999), byte=st.integers(0, 255))
def test_damaged_file_raises_only_value_error(tmp_path_factory, write, fraction, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.bin"
    write(ARRAYS, path)
    content = bytearray(path.read_bytes())
    index = int(fraction * len(content))
    path.write_bytes(content[:index])
    with pytest.raises(ValueError, match=r"damaged\.bin"):
        nn.load(path)
    content[index] = byte
    path.write_bytes(content)
    with contextlib.suppress(ValueError):
        assert isinstance(nn.load(path), dict)
