"""Optional dependencies, import cost and misspelt attributes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import optim
from optim.extras import require


def test_missing_extra_error_names_the_install_command(monkeypatch):
    assert require("os.path", extra="none") is os.path
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(ImportError, match=r"needs scipy.*pip install .*\[scipy\]"):
        require("scipy.optimize", extra="scipy")


def test_import_loads_no_heavy_dependency():
    code = "import sys, optim; print(*sys.modules)"
    root = Path(optim.__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert not {"nnmod", "numba", "scipy", "matplotlib", "cupy"}.intersection(loaded)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("Adam", "adam"),
        ("SGD", "sgd"),
        ("LBFGS", "lbfgs"),
        ("AdamW", "adamw"),
        ("lr_scheduler", "schedules"),
    ],
)
def test_pytorch_name_error_gives_the_correct_spelling(name, spelling):
    with pytest.raises(AttributeError, match=rf"use optim\.{spelling}\."):
        getattr(optim, name)


def test_unknown_name_raises_a_plain_attribute_error():
    with pytest.raises(AttributeError, match=r"has no attribute 'unknown'$"):
        _ = optim.unknown
