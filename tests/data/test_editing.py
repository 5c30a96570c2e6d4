import errno
import io
import itertools
import os

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nnmod.data import editing, store2hdf5

LABELS = np.arange(10)


def read_stored(path, name="data"):
    with h5py.File(path) as file:
        return file[name][()]


@pytest.fixture
def faulty_file(monkeypatch):
    """Counts transferred bytes, and fails halfway through write number `fail_at`."""

    class FaultyFile(io.FileIO):
        transferred_bytes = 0
        write_count = 0
        fail_at = None
        error = None

        def readinto(self, buffer):
            FaultyFile.transferred_bytes += len(buffer)
            return super().readinto(buffer)

        def write(self, buffer):
            FaultyFile.transferred_bytes += len(buffer)
            FaultyFile.write_count += 1
            if FaultyFile.write_count == FaultyFile.fail_at:
                super().write(buffer[: len(buffer) // 2])
                raise FaultyFile.error
            return super().write(buffer)

    monkeypatch.setattr(
        editing, "open", lambda path, *_, **__: FaultyFile(path, "r+"), raising=False
    )
    return FaultyFile


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize("startloc", [8, 10])
def test_failure_at_any_write_is_rolled_back(tmp_path, faulty_file, error, startloc):
    path = tmp_path / "a.h5"
    data = np.ones((10, 5000), np.float32)
    store2hdf5(path, data, LABELS, chunksz=4)
    before = path.read_bytes()
    for write_number in itertools.count(1):
        faulty_file.write_count = 0
        faulty_file.fail_at = write_number
        faulty_file.error = error
        try:
            store2hdf5(path, 2 * data, LABELS, False, startloc=startloc)
            break
        except type(error):
            assert path.read_bytes() == before
    assert write_number > 4
    assert read_stored(path)[:, -1].tolist() == [1] * startloc + [2] * 10


def test_append_cost_is_independent_of_file_size(tmp_path, faulty_file):
    path = tmp_path / "a.h5"
    data = np.ones((4000, 1000), np.float32)
    store2hdf5(path, data, np.zeros(4000), chunksz=10)
    faulty_file.transferred_bytes = 0
    inode = path.stat().st_ino
    store2hdf5(path, data[:1], [1], create=False)
    assert path.stat().st_ino == inode
    assert 0 < faulty_file.transferred_bytes < data.nbytes / 4


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 140_000)), max_size=4))
def test_overlay_matches_bytes_io(tmp_path_factory, writes):
    path = tmp_path_factory.getbasetemp() / "overlay"
    rng = np.random.default_rng(0)
    expected = io.BytesIO(rng.bytes(100_000))
    path.write_bytes(expected.getvalue())
    with editing.edit_file(path) as overlay:
        for position, size in writes:
            content = rng.bytes(size)
            for file in (overlay, expected):
                file.seek(position)
                file.write(content)
        size = overlay.seek(0, 2)
        overlay.seek(0)
        assert overlay.read(size) == expected.getvalue()
    assert path.read_bytes() == expected.getvalue()


@pytest.mark.parametrize(("stored_count", "chunksz"), [(3, 4), (60, 1), (118, 1), (3700, 1)])
def test_append_is_atomic_after_each_write(tmp_path, monkeypatch, stored_count, chunksz):
    # The counts cover filling a chunk, and splitting the B-tree's first node, a leaf and its root.
    path = tmp_path / "a.h5"
    snapshot_path = tmp_path / "snapshot.h5"
    labels = np.arange(1, stored_count + 71)
    data = labels[:, None] * np.ones(300)
    store2hdf5(path, data[:stored_count], labels[:stored_count], chunksz=chunksz)
    states = []
    write_range = editing.FileOverlay._write_file_range

    def record_state(*arguments):
        write_range(*arguments)
        states.append(path.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(editing.FileOverlay, "_write_file_range", record_state)
        store2hdf5(path, data[stored_count:], labels[stored_count:], create=False)
    assert len(states) > 2
    for state in states:
        snapshot_path.write_bytes(state)
        if len(read_stored(snapshot_path)) == stored_count:
            assert_array_equal(read_stored(snapshot_path), data[:stored_count])
            store2hdf5(snapshot_path, data[stored_count:], labels[stored_count:], create=False)
        assert_array_equal(read_stored(snapshot_path), data)
        assert_array_equal(read_stored(snapshot_path, "label"), labels)


@pytest.mark.parametrize(
    ("startloc", "libver", "compression"),
    [(5, "earliest", None), (10, "latest", None), (10, "earliest", "gzip")],
)
def test_edit_that_is_unsafe_in_place_replaces_the_file(tmp_path, startloc, libver, compression):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("data", data=LABELS, maxshape=(None,), compression=compression)
    before = path.read_bytes()
    os.link(path, tmp_path / "original")
    store2hdf5(path, -LABELS, None, False, startloc)
    assert (tmp_path / "original").read_bytes() == before
    assert_array_equal(read_stored(path), [*LABELS[:startloc], *-LABELS])
