import os
import subprocess
import sys
from pathlib import Path

import pytest

import optim


@pytest.fixture
def run_python():
    """A function that runs `code` in a new interpreter and returns its standard output."""

    def run(code, **variables):
        environment = {
            **os.environ,
            "PYTHONPATH": str(Path(optim.__file__).parents[1]),
            **variables,
        }
        command = [sys.executable, "-c", code]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
