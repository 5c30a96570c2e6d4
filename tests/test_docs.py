"""The Python blocks of the README and the manual run, and the manual builds."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import nnmod as nn

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS_BY_PAGE = {
    page.name: blocks for page in PAGES if (blocks := PYTHON_BLOCK.findall(page.read_text("utf-8")))
}
REGENERATE_HINT = "docs/layers.md is out of date; run: python docs/generate_layer_list.py"


def run_python(*arguments, cwd):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", BLOCKS_BY_PAGE)
def test_python_blocks_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(BLOCKS_BY_PAGE[page]), "utf-8")
    run_python("page.py", cwd=tmp_path)


def test_manual_builds_without_warnings(tmp_path):
    run_python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert "SpatialConvolution" in (tmp_path / "reference/layers/index.html").read_text("utf-8")


def test_layer_list_has_every_public_class_once():
    page = (ROOT / "docs/layers.md").read_text("utf-8")
    classes = {name: value for name in dir(nn) if isinstance(value := getattr(nn, name), type)}
    expected = [name for name, cls in classes.items() if issubclass(cls, nn.Module | nn.Criterion)]
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == expected, REGENERATE_HINT


def test_layer_list_matches_docstrings():
    render_page = runpy.run_path(str(ROOT / "docs/generate_layer_list.py"))["render_page"]
    assert (ROOT / "docs/layers.md").read_text("utf-8") == render_page(), REGENERATE_HINT
