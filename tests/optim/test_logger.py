"""optim.Logger."""

import numpy as np
import pytest

import optim

SPECIAL_NAMES = ["$\\oops{$", "_hidden", "=1+1"]


def test_rows_are_written_immediately_with_strings_escaped(tmp_path):
    path = tmp_path / "new directory" / "train.log"
    logger = optim.Logger(path).setNames(["loss", "=note"])
    logger.add([np.array(-0.5, np.float32), "@a\tb\nc"])
    logger.add({"loss": 2})
    assert path.read_text() == "loss\t'=note\n-0.5\t'@a\\tb\\nc\n2\t\n"


def test_append_continues_after_a_crash(tmp_path):
    path = tmp_path / "train.log"
    optim.Logger(path).add({"loss": 0.25, "note": "-x"})
    with path.open("a") as file:
        file.write("0.1")
    with pytest.warns(UserWarning, match="incomplete last row"):
        logger = optim.Logger(path, append=True).setNames(["loss", "note"]).add([0.5, "ok"])
    assert logger.symbols == {"loss": [0.25, 0.5], "note": ["-x", "ok"]}
    assert path.read_text() == "loss\tnote\n0.25\t'-x\n0.5\tok\n"


def test_append_reads_a_log_saved_by_an_editor(tmp_path):
    path = tmp_path / "train.log"
    path.write_bytes(b"\xef\xbb\xbfa\tb\r\n\r\n1\t2\r\n3\t4")
    optim.Logger(path, append=True).add({"a": 5, "b": 6})
    assert optim.Logger(path, append=True).symbols == {"a": [1, 3, 5], "b": [2, 4, 6]}


def test_existing_log_is_kept_until_the_first_write(tmp_path):
    path = tmp_path / "train.log"
    path.write_text("old\n")
    logger = optim.Logger(path)
    assert path.read_text() == "old\n"
    logger.add({"new": 1})
    assert path.read_text() == "new\n1\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [({"los": 1}, "Did you mean 'loss'"), ([1, 2], "got 2 values"), ([np.ones(2)], "one number")],
)
def test_invalid_rows_write_nothing(row, message, capsys):
    logger = optim.Logger().setNames(["loss"])
    with pytest.raises((TypeError, ValueError), match=message):
        logger.add(row)
    assert (capsys.readouterr().out, logger.symbols) == ("loss\n", {"loss": []})


def test_plot_shows_column_names_verbatim(tmp_path):
    logger = optim.Logger(tmp_path / "$a^$.log").setNames([*SPECIAL_NAMES, "note"])
    logger.add([1, 2, 3, "start"]).add([2, None, 4, "end"]).style(["-", "+", "+-", "~"])
    (axes,) = logger.setlogscale().plot().axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == SPECIAL_NAMES
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 2], [2], [3, 4]]
    assert (axes.lines[1].get_marker(), axes.get_yscale()) == ("+", "log")
    assert (tmp_path / "$a^$.log.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("fragment", [b"2", b"2\t", b"2\t1.25", "2\t\u00e9".encode()[:-1]])
def test_append_drops_a_truncated_last_row(tmp_path, fragment):
    path = tmp_path / "train.log"
    path.write_bytes(b"epoch\tloss\n1\t0.5\n" + fragment)
    with pytest.warns(UserWarning, match="incomplete last row"):
        logger = optim.Logger(path, append=True).add([2, 0.25])
    assert logger.symbols == {"epoch": [1, 2], "loss": [0.5, 0.25]}
    assert path.read_text() == "epoch\tloss\n1\t0.5\n2\t0.25\n"


def test_failed_write_leaves_no_partial_row(tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "train.log"
    logger = optim.Logger(path).add({"loss": 0.5})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 4, limits[1]))
    try:
        with pytest.raises(OSError):  # Python ignores SIGXFSZ
            logger.add([1.25e-7])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    logger.add([0.25])
    assert path.read_text() == "loss\n0.5\n0.25\n"
