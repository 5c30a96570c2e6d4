"""atomic_write beside special files, concurrent writers and killed writers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import optim
from optim.files import atomic_write

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs FIFOs and symbolic links")

KILLED_WRITER = """
import os, sys
from optim.files import atomic_write
with atomic_write(sys.argv[1]) as temporary:
    temporary.write_text("partial")
    os._exit(0)
"""


@posix_only
@pytest.mark.parametrize("name", ["fifo", "link"])
def test_fifo_is_not_replaced(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to("fifo")
    with pytest.raises(OSError, match=f"{name}.*not a regular file"), atomic_write(tmp_path / name):
        pass
    assert (tmp_path / "fifo").is_fifo()
    assert sorted(os.listdir(tmp_path)) == ["fifo", "link"]


def test_directory_is_rejected_before_the_block_runs(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a directory"), atomic_write(tmp_path):
        pytest.fail("the block ran")


@posix_only
def test_dangling_link_gets_its_target_and_keeps_its_suffix(tmp_path):
    link = tmp_path / "plot.png"
    link.symlink_to("blob")
    with atomic_write(link) as temporary:
        assert temporary.suffix == ".png"
        temporary.write_text("new")
    assert link.is_symlink()
    assert (tmp_path / "blob").read_text() == "new"


def test_only_abandoned_temporary_files_are_removed(tmp_path):
    command = [sys.executable, "-c", KILLED_WRITER, tmp_path / "epoch-1.h5"]
    subprocess.run(command, cwd=Path(optim.__file__).parents[1], check=True)
    assert list(tmp_path.glob(".epoch-1.*.part.h5"))
    unrelated = tmp_path / ".notes.0123abcd.part.txt"
    unrelated.touch()
    path = tmp_path / "epoch-2.h5"
    with atomic_write(path) as first:
        first.write_text("first")
        with atomic_write(path) as second:
            second.write_text("second")
    assert path.read_text() == "first"
    assert sorted(tmp_path.iterdir()) == [unrelated, path]
