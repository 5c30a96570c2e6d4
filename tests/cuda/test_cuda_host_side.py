import importlib.metadata
import subprocess
import sys

import pytest


def has_redirectable_cupy():
    """Whether CuPy calls CUDA through cuda-bindings, as it does from version 14.3."""
    names = importlib.metadata.packages_distributions().get("cupy", [])
    requirements = [line for name in names for line in importlib.metadata.requires(name) or ()]
    return any(line.startswith("cuda-bindings") for line in requirements)


def test_real_cupy_on_null_driver(request):
    if not has_redirectable_cupy():
        pytest.skip('CuPy 14.3 is missing: install ".[cuda-tests]"')
    command = [sys.executable, "-m", "tests.cuda.host_side", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
