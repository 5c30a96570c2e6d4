import errno
import subprocess
import sys

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnmod.data import HDF5Dataset, store2hdf5, storeShards

DATA = np.arange(10 * 6).reshape(10, 1, 2, 3)
LABELS = np.arange(10)


def read_stored(path, name="data"):
    with h5py.File(path) as file:
        return file[name][()]


@pytest.fixture
def path(tmp_path):
    store2hdf5(tmp_path / "a.h5", DATA, LABELS, chunksz=4)
    return tmp_path / "a.h5"


def test_layout_matches_caffe(path):
    with h5py.File(path) as file:
        data = file["data"]
        assert (data.chunks, data.maxshape) == ((4, 1, 2, 3), (None, 1, 2, 3))
        assert (data.dtype, file["label"].dtype, data.compression) == ("f4", "f4", None)
    assert_array_equal(read_stored(path), DATA)


def test_append_overwrite_and_recreate(path):
    assert store2hdf5(path, DATA, LABELS[:, None], create=False) == ((20, 1, 2, 3), (20,))
    store2hdf5(path, -DATA[:2], [50, 51], False, startloc=1)
    store2hdf5(path, DATA[:3], [60, 61, 62], False, startloc=19, chunksz=4)
    assert read_stored(path, "label").tolist() == [0, 50, 51, *range(3, 10), *range(9), 60, 61, 62]
    assert_array_equal(read_stored(path)[:4], [DATA[0], -DATA[0], -DATA[1], DATA[3]])
    assert store2hdf5(path, DATA[:0], None) == ((0, 1, 2, 3), None)
    assert store2hdf5(path, DATA, None, create=False) == ((10, 1, 2, 3), None)


def test_table_names_and_dtype(path):
    names = (["left", "right"], "same")
    store2hdf5(path, [DATA, DATA + 1], LABELS / 4, names=names, dtype=np.uint8)
    (_, right), same = HDF5Dataset(path, *names).getBatch([2])
    assert_array_equal(right, np.uint8(DATA[2:3] + 1), strict=True)
    assert same.tolist() == [0.5]
    with pytest.raises(ValueError, match="cannot represent the value 256"):
        store2hdf5(path, [DATA, DATA + 250], LABELS, False, names=names)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": LABELS[1:]}, "numbers of samples differ"),
        ({"labels": np.zeros((10, 2))}, r"'label'.*shape \(\), got \(2,\)"),
        ({"labels": LABELS + 2**24}, "cannot represent the value 16777217"),
        ({"labels": None}, "contains labels"),
        ({"data": DATA * 1e300}, "cannot represent"),
        ({"data": [DATA, DATA]}, "a distinct name"),
        ({"startloc": 11}, "gap"),
        ({"startloc": -1}, "at least 0"),
        ({"startloc": 1, "create": True}, "gap"),
        ({"chunksz": 5}, "cannot change"),
        ({"dtype": "u1"}, "cannot change"),
        ({"names": ("data", "other")}, "no dataset 'other'"),
    ],
)
def test_rejected_write_leaves_file_unchanged(path, changes, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        store2hdf5(path, **{"data": DATA, "labels": LABELS, "create": False, **changes})
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_append_to_unsuitable_file_raises(tmp_path):
    path = tmp_path / "a.h5"
    with pytest.raises(FileNotFoundError, match="create=True"):
        store2hdf5(path, DATA, LABELS, False)
    path.write_text("notes")
    with pytest.raises(ValueError, match="not an HDF5 file"):
        store2hdf5(path, DATA, LABELS, False)
    with h5py.File(path, "w") as file:
        file["data"] = DATA
        file["label"] = LABELS
    with pytest.raises(ValueError, match="fixed size"):
        store2hdf5(path, DATA, LABELS, False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_append_to_open_file_raises(path):
    with h5py.File(path, "r+", locking=True), pytest.raises(RuntimeError, match="open elsewhere"):
        store2hdf5(path, DATA, LABELS, False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("create", [False, True])
def test_file_size_limit_raises_without_crash(path, create):
    before = path.read_bytes()
    code = f"""
import resource, sys
sys.path[:] = {sys.path}
import numpy as np
from nnmod.data import store2hdf5
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
store2hdf5({str(path)!r}, np.ones((9000, 1, 2, 3)), np.ones(9000), {create})
"""
    result = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"OSError: [Errno {errno.EFBIG}]")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_file_larger_than_one_scan_batch(tmp_path):
    data = np.random.default_rng(0).random((2500, 999), np.float32)
    store2hdf5(tmp_path / "a.h5", data, np.arange(2500))
    assert_array_equal(read_stored(tmp_path / "a.h5"), data)
    assert_array_equal(HDF5Dataset(tmp_path / "a.h5").getBatch([2499, 1050])[0], data[[2499, 1050]])


def test_append_must_extend_every_dataset(tmp_path):
    path = tmp_path / "a.h5"
    store2hdf5(path, [DATA, DATA], LABELS, names=(["left", "right"], "y"))
    with h5py.File(path, "r+") as file:
        file["classes"] = np.arange(10)
        file["notes/version"] = 1
    before = path.read_bytes()
    with pytest.raises(ValueError, match="'right' for each sample"):
        store2hdf5(path, DATA, LABELS, False, names=("left", "y"))
    with pytest.raises(ValueError, match="'y' for each sample"):
        store2hdf5(path, [DATA, DATA], None, False, names=(["left", "right"], None))
    assert path.read_bytes() == before
    store2hdf5(path, [DATA, DATA], LABELS, False, names=(["left", "right"], "y"))
    assert len(read_stored(path, "right")) == 20


@pytest.mark.parametrize("name", ["a.h5", "a.dat"])
def test_wrong_arguments_do_not_overwrite_data(tmp_path, name):
    store2hdf5(path := tmp_path / name, DATA, LABELS)
    with pytest.raises(TypeError, match="True or False"):
        store2hdf5(path, DATA[:1], LABELS[:1], "false")
    with pytest.raises(ValueError, match="give the list a name"):
        storeShards(path, path, 4)
    assert_array_equal(read_stored(path), DATA)


def test_append_must_extend_datasets_in_groups(path):
    store2hdf5(path, [DATA, DATA], LABELS, names=(["pair/left", "pair/right"], "y"))
    with pytest.raises(ValueError, match="'pair/right' for each sample"):
        store2hdf5(path, DATA, LABELS, False, names=("pair/left", "y"))


def test_write_to_externally_stored_dataset_raises(path, tmp_path):
    layout = h5py.VirtualLayout(DATA.shape, "f4")
    layout[:] = h5py.VirtualSource(path, "data", DATA.shape)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["linked"] = h5py.ExternalLink(path, "data")
        file.create_virtual_dataset("virtual", layout)
    for name in ("linked", "virtual"):
        with pytest.raises(ValueError, match="another file stores it"):
            store2hdf5(tmp_path / "b.h5", -DATA, None, False, 0, names=(name, None))
    assert_array_equal(read_stored(path), DATA)
