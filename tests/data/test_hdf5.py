import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nnmod.data import HDF5Dataset, batches, hdf5, hdf5_rows, store2hdf5

DATA = np.arange(23 * 12, dtype=np.float32).reshape(23, 3, 4)
LABELS = np.arange(23)
ROWS = [22, 0, 7, 7, 8, 21, 3]
LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (5, 3, 4)},
    "extensible": {"chunks": (1, 3, 4), "maxshape": (None, 3, 4)},
    "all axes unlimited": {"chunks": (5, 3, 4), "maxshape": (None, None, None)},
    "inner axis unlimited": {"chunks": (5, 3, 4), "maxshape": (23, None, 4)},
    "tiled": {"chunks": (5, 2, 3)},
    "gzip": {"chunks": (5, 3, 4), "compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "checksummed": {"fletcher32": True},
}


@pytest.fixture(autouse=True)
def disable_preloading(monkeypatch):
    monkeypatch.setattr(hdf5, "MAX_PRELOAD_BYTES", 0)


def write_file(path, data=DATA, label=LABELS, file_options=None, **layout):
    with h5py.File(path, "w", **(file_options or {})) as file:
        file.create_dataset("data", data=data, **layout)
        file["label"] = label
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("file_options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
@pytest.mark.parametrize("cacheBytes", [0, 500])
def test_rows_are_read_from_every_layout(tmp_path, layout, file_options, cacheBytes):
    path = write_file(tmp_path / "a.h5", file_options=file_options, **LAYOUTS[layout])
    dataset = HDF5Dataset(path, cacheBytes=cacheBytes)
    for rows in (ROWS, ROWS[::-1], [], list(range(23))):
        inputs, targets = dataset.getBatch(rows)
        assert_array_equal(inputs, DATA[rows], strict=True)
        assert targets.tolist() == rows
        inputs[:] = -1


@pytest.mark.parametrize("max_preload_bytes", [0, 1 << 20])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "<i8", "f2", ">f8", "?"])
def test_stored_dtype_is_preserved(tmp_path, monkeypatch, dtype, max_preload_bytes):
    monkeypatch.setattr(hdf5, "MAX_PRELOAD_BYTES", max_preload_bytes)
    data = (DATA % 100).astype(dtype)
    inputs, _ = HDF5Dataset(write_file(tmp_path / "a.h5", data)).getBatch(ROWS)
    assert_array_equal(inputs, data[ROWS].astype(data.dtype.newbyteorder("=")), strict=True)


@pytest.mark.parametrize("layout", ["contiguous", "chunked", "extensible", "gzip"])
def test_raw_rows_and_cached_blocks_need_no_hdf5_call(tmp_path, monkeypatch, layout):
    dataset = HDF5Dataset(write_file(tmp_path / "a.h5", **LAYOUTS[layout]))
    if layout == "gzip":
        dataset.getBatch(LABELS)
    monkeypatch.setattr(h5py, "File", None)
    assert_array_equal(dataset.getBatch(ROWS)[0], DATA[ROWS])


def test_oversized_blocks_are_read_by_row(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_rows, "MAX_BLOCK_BYTES", 10)
    dataset = HDF5Dataset(write_file(tmp_path / "a.h5", **LAYOUTS["tiled"]))
    assert_array_equal(dataset.getBatch(ROWS)[0], DATA[ROWS])


def test_linked_virtual_and_unwritten_datasets(tmp_path):
    other = write_file(tmp_path / "other.h5")
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[:] = h5py.VirtualSource(other, "data", DATA.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/linked"] = h5py.ExternalLink(other, "data")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("blank", (23,), "i4", fillvalue=3)
        file.create_dataset("partly", (23,), "i4", chunks=(4,), fillvalue=9)[:4] = 1
    dataset = HDF5Dataset(tmp_path / "a.h5", ["group/linked", "virtual"], ["blank", "partly"])
    inputs, targets = dataset.getBatch([22, 0])
    assert_array_equal(inputs, [DATA[[22, 0]]] * 2)
    assert_array_equal(targets, [[3, 3], [9, 1]])


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 23), max_size=3), st.lists(st.integers(0, 22), max_size=30))
def test_shards_equal_their_concatenation(tmp_path_factory, boundaries, rows):
    directory = tmp_path_factory.mktemp("shards")
    paths = []
    for index, part in enumerate(np.split(LABELS, sorted(boundaries))):
        layout = {"compression": "gzip"} if index == 1 and len(part) else {}
        data = DATA[part].astype("i2" if index == 2 else "f4")
        label = part[:, None] if index % 2 else part
        paths.append(write_file(directory / f"{index}.h5", data, label, **layout))
    inputs, targets = HDF5Dataset(paths).getBatch(rows)
    assert_array_equal(inputs, DATA[rows])
    assert targets.ravel().tolist() == rows


def test_shuffling_mixes_files_sharded_by_class(tmp_path):
    paths = [
        write_file(tmp_path / f"{c}.h5", np.arange(50) + 50 * c, np.full(50, c)) for c in range(4)
    ]
    epoch = list(batches(HDF5Dataset(paths), 32, shuffle=True, epoch=0))
    assert set(epoch[0][1]) == {0, 1, 2, 3}
    inputs, targets = map(np.concatenate, zip(*epoch, strict=True))
    assert sorted(inputs) == list(range(200))
    assert_array_equal(inputs // 50, targets)


def test_more_than_two_billion_elements(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (3 << 20, 1024), "u1", chunks=(64, 1024))[-1] = 7
    dataset = HDF5Dataset(tmp_path / "a.h5", targets=None)
    inputs, targets = dataset.getBatch([len(dataset) - 1, 5])
    assert (inputs[:, -1].tolist(), targets) == ([7, 0], None)


@pytest.mark.parametrize("layout", [{}, {"chunks": (16, 4096), "compression": "lzf"}])
def test_memory_is_bounded(tmp_path, layout):
    path = write_file(tmp_path / "a.h5", np.ones((1024, 4096), "f4"), np.zeros(1024), **layout)
    tracemalloc.start()
    dataset = HDF5Dataset(path, cacheBytes=1 << 20)
    total = sum(dataset.getBatch(rows)[0].sum() for rows in np.arange(1024).reshape(-1, 16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 1024 * 4096
    assert peak < 4 << 20


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("layout", ["chunked", "gzip"])
def test_dataset_works_in_threads_forks_and_pickles(tmp_path, layout):
    dataset = HDF5Dataset(write_file(tmp_path / "a.h5", **LAYOUTS[layout]), cacheBytes=0)

    def read_repeatedly(dataset=dataset):
        for _ in range(20):
            assert_array_equal(dataset.getBatch(ROWS)[0], DATA[ROWS])

    read_repeatedly(pickle.loads(pickle.dumps(dataset)))
    child = multiprocessing.get_context("fork").Process(target=read_repeatedly)
    child.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read_repeatedly, [dataset] * 2))
    child.join()
    assert child.exitcode == 0
    assert not [f for f in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE) if b"a.h5" in f.name]


@pytest.mark.parametrize("layout", ["chunked", "gzip"])
def test_replaced_file_raises(tmp_path, layout):
    dataset = HDF5Dataset(write_file(tmp_path / "a.h5", **LAYOUTS[layout]))
    write_file(tmp_path / "a.h5", DATA[:3], LABELS[:3])
    with pytest.raises(OSError, match="has changed"):
        dataset.getBatch([0])


def test_invalid_files_raise(tmp_path):
    valid_path = write_file(tmp_path / "valid.h5")
    with pytest.raises(ValueError, match=r"no dataset 'x'.*\['data', 'label'\]"):
        HDF5Dataset(valid_path, "x")
    with pytest.raises(ValueError, match=r"differ.*\(23, 3, 4\).*\(22,\)"):
        HDF5Dataset(write_file(tmp_path / "a.h5", label=LABELS[1:]))
    with pytest.raises(ValueError, match=r"\(3, 4\) in .*valid.h5, but \(4,\) in"):
        HDF5Dataset([valid_path, write_file(tmp_path / "a.h5", DATA[:, 0])])
    with pytest.raises(ValueError, match="no samples"):
        HDF5Dataset(write_file(tmp_path / "a.h5", DATA[:0], LABELS[:0]))
    with pytest.raises(ValueError, match="real numbers"):
        HDF5Dataset(write_file(tmp_path / "a.h5", label=[b"cat"] * 23))
    with pytest.raises(FileNotFoundError, match="absent"):
        HDF5Dataset(tmp_path / "absent.txt")
    valid_path.write_bytes(valid_path.read_bytes()[:-10])
    with pytest.raises(OSError, match=r"valid\.h5.*truncated"):
        HDF5Dataset(valid_path)


@pytest.mark.parametrize("max_preload_bytes", [0, 1 << 20])
@pytest.mark.parametrize("layout", ["chunked", "gzip"])
@pytest.mark.parametrize("signature", [b"TREE\0", b"TREE\1", b"SNOD", b"HEAP"])
def test_error_for_damaged_file_names_it(
    tmp_path, monkeypatch, max_preload_bytes, layout, signature
):
    monkeypatch.setattr(hdf5, "MAX_PRELOAD_BYTES", max_preload_bytes)
    path = write_file(tmp_path / "damaged.h5", **LAYOUTS[layout])
    path.write_bytes(path.read_bytes().replace(signature, bytes(len(signature))))
    with pytest.raises(OSError, match=r"damaged\.h5"):
        HDF5Dataset(path).getBatch(ROWS)
    with pytest.raises(OSError, match=r"damaged\.h5"):
        store2hdf5(path, DATA, LABELS, create=False, startloc=0)
