"""mypy rejects common mistakes in a user's program, and accepts the documented usage."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PREAMBLE = """\
import numpy as np
import nnmod as nn

layer = nn.Linear(4, 2)
model = nn.Sequential(layer)
dataset = np.ones((8, 4)), np.ones((8, 2))
"""
# File name -> (statement, mypy's error code).
MISTAKES = {
    "misspelt_attribute": ("layer.wieght", "attr-defined"),
    "misspelt_child_attribute": ("model[0].wieght", "attr-defined"),
    "misspelt_class": ("nn.Linaer(4, 2)", "attr-defined"),
    "misspelt_option": ("nn.train.fit(model, nn.MSECriterion(), dataset, numEpoch=1)", "call-arg"),
    "string_as_array": ('model.forward("image.png")', "arg-type"),
}
VALID_STATEMENTS = """\
model[0].weight[...] = 0
model.forward(dataset[0])
nn.train.fit(model, nn.MSECriterion(), dataset, numEpochs=1)
"""


@pytest.fixture(scope="module")
def error_codes(tmp_path_factory):
    """The error codes by program name. One mypy run checks all programs."""
    directory = tmp_path_factory.mktemp("programs")
    readme = (ROOT / "README.md").read_text("utf-8")
    programs = {name: PREAMBLE + statement for name, (statement, _) in MISTAKES.items()}
    programs["valid_statements"] = PREAMBLE + VALID_STATEMENTS
    programs["readme_example"] = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    paths = [directory / f"{name}.py" for name in programs]
    for path in paths:
        path.write_text(programs[path.stem], "utf-8")
    # The project's configuration and cache make this incremental after a plain `mypy`.
    command = [sys.executable, "-m", "mypy", "--no-error-summary", *map(str, paths)]
    environment = {**os.environ, "MYPYPATH": str(ROOT)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and not result.stderr, result.stdout + result.stderr
    return {
        name: re.findall(rf"\b{name}\.py:\d+: error: .*\[([\w-]+)\]$", result.stdout, re.MULTILINE)
        for name in programs
    }


@pytest.mark.parametrize("name", MISTAKES)
def test_mypy_rejects_mistake(name, error_codes):
    assert error_codes[name] == [MISTAKES[name][1]]


@pytest.mark.parametrize("name", ["valid_statements", "readme_example"])
def test_mypy_accepts_documented_usage(name, error_codes):
    assert error_codes[name] == []
