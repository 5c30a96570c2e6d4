import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnmod.data import ArrayDataset, HDF5Dataset, asDataset, store2hdf5, storeShards

DATA = np.arange(10 * 6).reshape(10, 1, 2, 3)
LABELS = np.arange(10)


def read_stored(path, name="data"):
    with h5py.File(path) as file:
        return file[name][()]


def test_shards_are_written_and_listed(tmp_path):
    paths = storeShards(tmp_path / "train.txt", ArrayDataset(DATA, LABELS), 4)
    assert (tmp_path / "train.txt").read_text().split() == [f"train-0000{n}.h5" for n in range(3)]
    assert [len(read_stored(path)) for path in paths] == [4, 4, 2]
    assert_array_equal(asDataset(tmp_path / "train.txt").getBatch(LABELS)[0], DATA)
    # Resharding in place reads the old files to the end.
    storeShards(tmp_path / "train.txt", HDF5Dataset(paths), 7)
    assert_array_equal(asDataset(tmp_path / "train.txt").getBatch(LABELS)[1], LABELS)


def test_failed_write_preserves_old_shards(tmp_path):
    storeShards(tmp_path / "train.txt", ArrayDataset(DATA, LABELS), 4)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(IndexError):
        storeShards(tmp_path / "train.txt", asDataset(lambda i: (-DATA[i], i), 11), 4)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_list_of_paths_forms_one_dataset(tmp_path):
    paths = storeShards(tmp_path / "train.txt", (DATA, LABELS), 4)
    joined = asDataset([paths[2], tmp_path / "train.txt"])
    assert joined.getBatch(range(len(joined)))[1].tolist() == [8, 9, *LABELS]


def read_labels(list_path):
    dataset = HDF5Dataset(list_path)
    return dataset.getBatch(np.arange(len(dataset)))[1].tolist()


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_lists_with_similar_names_do_not_share_shards(tmp_path):
    names = ["digits.train", "digits.test", "digits.txt", "digits", "digits.train.txt"]
    for offset in (0, 100):
        for index, name in enumerate(names):
            storeShards(tmp_path / name, (DATA, LABELS + offset + index), 6)
        for index, name in enumerate(names):
            assert read_labels(tmp_path / name) == list(LABELS + offset + index)
    assert len(list_names(tmp_path)) == 3 * len(names)
    assert (tmp_path / "digits.test").read_text().split()[0] == "digits.test-00000.h5"


def test_shards_of_a_renamed_list_are_not_overwritten(tmp_path):
    storeShards(tmp_path / "train.txt", (DATA, LABELS), 6)
    (tmp_path / "train.txt").rename(tmp_path / "old.txt")
    paths = storeShards(tmp_path / "train.txt", (DATA, -LABELS), 6)
    assert paths[0].name == "train.2-00000.h5"
    assert read_labels(tmp_path / "old.txt") == list(LABELS)


def test_rewrite_deletes_only_its_own_surplus_shards(tmp_path):
    list_path = tmp_path / "train.txt"
    storeShards(list_path, (DATA, LABELS), 4)
    store2hdf5(tmp_path / "extra.h5", DATA, LABELS)
    list_path.write_text(list_path.read_text() + "extra.h5\n")
    storeShards(list_path, list_path, 20)
    assert list_names(tmp_path) == ["extra.h5", "train-00000.h5", "train.txt"]
    assert read_labels(list_path) == 2 * list(LABELS)


@pytest.mark.parametrize("shard_size", [3, 10])
def test_crash_at_any_step_leaves_the_old_or_the_new_set(tmp_path, monkeypatch, shard_size):
    directory = tmp_path / "shards"
    directory.mkdir()
    storeShards(directory / "train.txt", (DATA, LABELS), 5)
    snapshots = []

    def snapshot_after(operation):
        def run_operation(*arguments, **options):
            operation(*arguments, **options)
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, snapshot_after(getattr(os, name)))
        storeShards(directory / "train.txt", (DATA, -LABELS), shard_size)
    results = {tuple(read_labels(snapshot / "train.txt")) for snapshot in snapshots}
    assert results == {tuple(LABELS), tuple(-LABELS)}
    for snapshot in snapshots:
        paths = storeShards(snapshot / "train.txt", (DATA, 2 * LABELS), 10)
        assert [path.name for path in paths] == ["train-00000.h5"]
        assert read_labels(snapshot / "train.txt") == list(2 * LABELS)
        assert not [name for name in list_names(snapshot) if "staging" in name]


@pytest.mark.parametrize("interrupted_call", range(1, 5))
def test_keyboard_interrupt_leaves_a_complete_set(tmp_path, monkeypatch, interrupted_call):
    list_path = tmp_path / "train.txt"
    storeShards(list_path, (DATA, LABELS), 2)
    call_numbers = itertools.count(1)
    replace = os.replace

    def replace_and_interrupt(*arguments):
        replace(*arguments)
        if next(call_numbers) == interrupted_call:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        storeShards(list_path, list_path, 5)
    assert read_labels(list_path) == list(LABELS)


def test_file_system_without_hard_links(tmp_path, monkeypatch):
    def reject_link(source, destination):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", reject_link)
    storeShards(tmp_path / "train.txt", (DATA, LABELS), 5)
    assert list_names(tmp_path) == ["train-00000.h5", "train-00001.h5", "train.txt"]
    assert read_labels(tmp_path / "train.txt") == list(LABELS)


def test_concurrent_writers_leave_one_complete_set(tmp_path):
    def write_shards(offset):
        storeShards(tmp_path / "train.txt", (DATA, LABELS + offset), 5)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(write_shards, range(3)))
    labels = read_labels(tmp_path / "train.txt")
    assert labels == list(LABELS + labels[0])
    assert list_names(tmp_path) == ["train-00000.h5", "train-00001.h5", "train.txt"]


def test_binary_file_is_not_replaced_by_a_list(tmp_path):
    np.save(tmp_path / "data.npy", DATA)
    with pytest.raises(ValueError, match=r"data\.npy.*UTF-8"):
        storeShards(tmp_path / "data.npy", (DATA, LABELS), 5)
    assert_array_equal(np.load(tmp_path / "data.npy"), DATA)
