"""Progress bars, plots, the CSV file and the returned statistics."""

import csv
import os
import types
from pathlib import Path

import numpy as np
import pytest

import nnmod as nn

NLL = nn.ClassNLLCriterion


def test_reports_are_written_only_on_request(
    fit, samples, build_network, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    fit(build_network(), NLL(), samples, plotStatistics=None)
    assert not os.listdir() and capsys.readouterr() == ("", "")
    all_reports = {"plotStatistics": None, "plotDiagnostics": True, "profile": True, "verbose": 1}
    model = build_network()
    labels = ["=1+1", r"$\bad$"]
    before = model[0].weight.copy()
    stats = fit(
        model, NLL(), samples, samples, expDir="run", errorLabels=labels, numEpochs=1, **all_reports
    )
    assert "samples/s, objective" in capsys.readouterr().err
    with open("run/net-train.csv", newline="") as file:
        train, val = csv.DictReader(file)
    assert (train["phase"], float(val["'=1+1"])) == ("train", stats["val"][0]["=1+1"])
    for name in ("net-train.pdf", "net-diagnostics.pdf"):
        assert Path("run", name).read_bytes().startswith(b"%PDF")
    change = np.sqrt(np.mean((model[0].weight - before) ** 2))
    assert stats["diagnostics"][0][0]["change"] == pytest.approx(change)
    assert "_train_epoch" in stats["profile"][0]


def test_notebook_displays_one_updated_plot(fit, samples, build_network, monkeypatch):
    display = pytest.importorskip("IPython.display")
    shown = []
    updates = []
    handle = types.SimpleNamespace(update=updates.append)
    monkeypatch.setattr("IPython.get_ipython", lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setattr(display, "display", lambda image, **_: shown.append(image) or handle)
    fit(build_network(), NLL(), samples, plotStatistics=None, verbose=1, numEpochs=2)
    assert len(shown) == 1 and updates[-1].data.startswith(b"\x89PNG")
    assert updates[-1].data != shown[0].data


def test_notebook_output_ends_as_one_line(fit, samples, build_network, monkeypatch, capsys):
    pytest.importorskip("IPython")
    monkeypatch.setattr("IPython.get_ipython", lambda: types.SimpleNamespace(kernel=None))
    stats = fit(build_network(), NLL(), samples, samples, verbose=1, numEpochs=4)
    text = capsys.readouterr().err
    assert "train 2/4" in text and text.count("\n") == 1
    last = text.rpartition("\r")[2]
    assert last.startswith(f"Epoch 4: train objective {stats['train'][3]['objective']:.3g}, top1")
    assert f"; val objective {stats['val'][3]['objective']:.3g}" in last


def test_statistics_print_in_one_line_and_save_as_a_dict(fit, samples, build_network, tmp_path):
    pretty = pytest.importorskip("IPython.lib.pretty").pretty
    stats = fit(build_network(), NLL(), samples)
    keys = "train, val, batchLoss, bestEpoch, stopReason"
    assert pretty(stats) == repr(stats) == f"<statistics of 3 epochs, with the keys {keys}>"
    assert stats == dict(stats)
    nn.save(tmp_path / "stats.h5", stats)
    np.testing.assert_equal(nn.load(tmp_path / "stats.h5"), dict(stats))
