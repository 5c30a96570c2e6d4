"""Datasets whose values are stored in other files."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnmod.data import HDF5Dataset, hdf5

VALUES = np.arange(1, 13, dtype=np.float32).reshape(4, 3)


@pytest.fixture(autouse=True)
def stream_from_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hdf5, "MAX_PRELOAD_BYTES", 0)


def write_source(path, values=VALUES, name="data"):
    with h5py.File(path, "w") as file:
        file[name] = values


def write_virtual(path, source_path, selection=...):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[selection] = h5py.VirtualSource(source_path, "data", VALUES.shape)[selection]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)


def read_rows(path, name="data"):
    dataset = HDF5Dataset(path, name, None)
    return dataset.getBatch(np.arange(len(dataset)))[0]


@pytest.mark.parametrize("selection", [..., slice(1, 4)])
@pytest.mark.parametrize("fault", ["missing", "renamed dataset", "fewer rows", "truncated"])
def test_unusable_virtual_source_raises(fault, selection):
    write_source("source.h5")
    write_virtual("virtual.h5", "source.h5", selection)
    assert_array_equal(read_rows("virtual.h5")[selection], VALUES[selection])
    if fault == "missing":
        Path("source.h5").unlink()
    elif fault == "renamed dataset":
        write_source("source.h5", name="other")
    elif fault == "fewer rows":
        write_source("source.h5", VALUES[:3])
    else:
        Path("source.h5").write_bytes(Path("source.h5").read_bytes()[:100])
    with pytest.raises((OSError, ValueError), match=r"source\.h5"):
        read_rows("virtual.h5")


def test_nested_source_deleted_after_opening_raises():
    write_source("source.h5")
    write_virtual("inner.h5", "source.h5")
    write_virtual("outer.h5", "inner.h5")
    assert_array_equal(read_rows("outer.h5"), VALUES)
    dataset = HDF5Dataset("outer.h5", targets=None)
    Path("source.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"source\.h5"):
        dataset.getBatch([0])


@pytest.mark.parametrize("source_path", ["source.h5", "/previous/location/source.h5"])
@pytest.mark.parametrize("directory", ["sets", "."])
def test_source_is_located_as_by_hdf5(source_path, directory):
    Path("sets").mkdir()
    write_source(Path(directory, "source.h5"))
    write_virtual("sets/virtual.h5", source_path)
    assert_array_equal(read_rows("sets/virtual.h5"), VALUES)


def test_source_in_the_same_file():
    write_virtual("a.h5", ".")
    with h5py.File("a.h5", "r+") as file:
        file.move("data", "virtual")
        file["data"] = VALUES
    assert_array_equal(read_rows("a.h5", "virtual"), VALUES)


def test_cyclic_virtual_dataset_raises():
    write_virtual("a.h5", ".")
    with pytest.raises(ValueError, match="cyclic"):
        read_rows("a.h5")


def test_unlimited_mapping_with_file_name_pattern():
    space = h5py.h5s.create_simple((4, 3), (h5py.h5s.UNLIMITED, 3))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (2, 1), (2, 3))
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_virtual(space, b"part%b.h5", b"data", h5py.h5s.create_simple((2, 3)))
    with h5py.File("virtual.h5", "w") as file:
        h5py.h5d.create(file.id, b"data", h5py.h5t.NATIVE_FLOAT, space, dcpl=properties)
    with pytest.raises(FileNotFoundError, match=r"part0\.h5"):
        read_rows("virtual.h5")
    write_source("part0.h5", VALUES[:2])
    write_source("part1.h5", VALUES[2:])
    assert_array_equal(read_rows("virtual.h5"), VALUES)


@pytest.mark.parametrize("name", ["linked", "group/data", "alias"])
def test_broken_external_link_names_its_target(name):
    with h5py.File("a.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("source.h5", "data")
        file["group"] = h5py.ExternalLink("source.h5", "/")
        file["alias"] = h5py.SoftLink("/linked")
    with pytest.raises(FileNotFoundError, match=r"source\.h5"):
        read_rows("a.h5", name)
    write_source("source.h5")
    assert_array_equal(read_rows("a.h5", name), VALUES)


def test_truncated_or_missing_external_storage_raises():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", data=VALUES, external="values.raw")
    assert_array_equal(read_rows("a.h5"), VALUES)
    Path("values.raw").write_bytes(VALUES[:3].tobytes())
    with pytest.raises(OSError, match=r"values\.raw.*expected 48 bytes, got 36"):
        read_rows("a.h5")
    Path("values.raw").unlink()
    with pytest.raises(FileNotFoundError, match=r"values\.raw"):
        read_rows("a.h5")
