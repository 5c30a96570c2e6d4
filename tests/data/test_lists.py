import os
import subprocess
import sys

import numpy as np
import pytest

from nnmod.data import HDF5Dataset, readLabelledList, readList, store2hdf5


def test_windows_list_file_is_accepted(tmp_path):
    (tmp_path / "my data").mkdir()
    path = tmp_path / "my data" / "größe 1.h5"
    store2hdf5(path, np.ones((23, 2)), np.ones(23))
    text = f'\ufeffmy data\\größe 1.h5  \r\n\r\n \t\r\n"{path}"'
    (tmp_path / "list.txt").write_bytes(text.encode())
    dataset = HDF5Dataset(tmp_path / "list.txt")
    assert (dataset.files, len(dataset)) == ([path, path], 46)


def test_list_directory_precedes_working_directory(tmp_path, monkeypatch):
    (tmp_path / "lists").mkdir()
    for name in ("lists/both", "both", "here"):
        (tmp_path / name).touch()
    (tmp_path / "lists/list").write_text("both\nhere\n")
    monkeypatch.chdir(tmp_path)
    assert readList("lists/list") == [tmp_path / "lists/both", tmp_path / "here"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.h5\n\nb.h5", "line 1: 'a.h5', line 3: 'b.h5'"),
        (b"\r\n", "lists no files"),
        ("a.h5".encode("utf-16"), "not UTF-8"),
        (b"a" * 9000, "line 1 is not a path"),
    ],
    ids=range(4),
)
def test_invalid_lists_raise(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        readList(tmp_path / "list")


def test_labelled_list(tmp_path):
    image = tmp_path / "images" / "cat 2.jpg"
    image.parent.mkdir()
    image.touch()
    (tmp_path / "list").write_bytes(b"cat 2.jpg 7 \r\ncat 2.jpg\t-1\r\n")
    assert readLabelledList(tmp_path / "list", image.parent) == ([image, image], [7, -1])
    (tmp_path / "list").write_text("\ncat 2.jpg\n")
    with pytest.raises(ValueError, match="line 2: expected a path, a space and an integer"):
        readLabelledList(tmp_path / "list")


@pytest.mark.parametrize(
    ("root", "entry"),
    [
        ("voc/", "/images/a.png"),
        ("voc/", "images/a.png"),
        ("voc", "/images/a.png"),
        ("voc", "images/a.png"),
        ("voc/images/a", ".png"),
    ],
)
def test_entries_are_appended_to_root(tmp_path, monkeypatch, root, entry):
    monkeypatch.chdir(tmp_path)
    image = tmp_path / "voc/images/a.png"
    image.parent.mkdir(parents=True)
    image.touch()
    (tmp_path / "list").write_text(f"{entry} 1")
    assert readLabelledList("list", root) == ([image], [1])


def test_file_outside_root_is_not_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "voc").mkdir()
    (tmp_path / "b.png").touch()
    (tmp_path / "list").write_text(f"b.png\n{tmp_path / 'b.png'}")
    with pytest.raises(FileNotFoundError, match=r"under the root 'voc/': line 1: 'b.png', line 2"):
        readList("list", "voc/")


def test_non_ascii_name_is_found_in_ascii_locale(tmp_path):
    (tmp_path / "café.png").touch()
    (tmp_path / "list").write_text("café.png", "utf-8")
    code = f"import sys; sys.path[:] = {sys.path!a}; import nnmod; nnmod.data.readList('list')"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
