"""Replacing a file atomically."""

import os

import pytest

from optim.files import atomic_write


def test_file_is_replaced_only_on_exit(tmp_path):
    path = tmp_path / "model.h5"
    path.write_text("old")
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert (temporary.suffix, path.read_text()) == (".h5", "old")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])


def test_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.h5"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic_write(path) as temporary:
        temporary.write_text("half")
        raise OSError("disk full")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and links")
def test_symlink_and_file_mode_are_preserved(tmp_path):
    target, link = tmp_path / "private", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with atomic_write(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_error_names_the_missing_directory(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="nowhere does not exist"),
        atomic_write(tmp_path / "nowhere" / "a"),
    ):
        pass
