"""The kernel cache: its keys, and its recovery from damaged or unwritable storage."""

import types

import numba
import numpy as np
import pytest

from optim.runtime.cpu import compiler, disk_cache
from optim.runtime.cpu.fingerprint import Fingerprint
from optim.runtime.cpu.launch import kernel
from optim.runtime.cpu.target import ObjectCode

FILL = "def fill(start, stop, out): out[0] = "

# Each defines a kernel `fill` that writes {value}, and differs in where the value comes from.
DEFINITIONS = {
    "constant": FILL + "{value}",
    "global": "VALUE = {value}\n" + FILL + "VALUE",
    "array": "TABLE = np.zeros(2000); TABLE[1000] = {value}\n" + FILL + "TABLE[1000]",
    "default": "def fill(start, stop, out, value={value}): out[0] = value",
    "closure": f"def create(value):\n    {FILL}value\n    return fill\nfill = create({{value}})",
    "callee": "get = numba.njit(lambda: {value})\n" + FILL + "get()",
    "inline callee": "get = inline(lambda: {value})\nrelay = numba.njit(lambda: get())\n"
    + FILL
    + "(relay() + get()) / 2",
    "nested function": "def fill(start, stop, out): out[0] = (lambda: {value} + start)()",
    "module attribute": "config = types.ModuleType('config'); config.x = {value}\n"
    + FILL
    + "config.x",
    "overload": "def get(): pass\nnumba.extending.overload(get)(lambda: lambda: {value})\n"
    + FILL
    + "get()",
}

RUN_RELU = """
import numpy as np, nnmod as nn
from optim.runtime.cpu import compiler
assert nn.ReLU().forward(np.array([-1.0, 2.0])).tolist() == [0, 2]
print("compiled" if compiler._total_compile_seconds else "cached")
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    # Numba reloads its configuration when it sees that the environment has changed.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    yield tmp_path
    monkeypatch.undo()
    numba.config.reload_config()


def run_cell(source, namespace=None, filename="<stdin>"):
    """Execute `source` like a notebook cell, and return the function `fill` that it defines."""
    namespace = {} if namespace is None else namespace
    namespace.update(__name__="__main__", np=np, inline=compiler.inline, numba=numba, types=types)
    exec(compile(source, filename, "exec"), namespace)
    return namespace["fill"]


def launch_fill(function):
    out = np.zeros(1)
    kernel(function)(1, 1, out)
    return out[0]


@pytest.mark.parametrize("source", DEFINITIONS.values(), ids=DEFINITIONS)
def test_redefined_kernel_runs_its_new_code(source, cache_directory):
    for value in (1, 2):
        function = run_cell(source.format(value=value))
        assert Fingerprint(function).is_complete
        assert launch_fill(function) == value


def test_compiled_callee_sees_a_changed_global(cache_directory):
    namespace = {}
    source = "VALUE = 3\ninner = numba.njit(lambda: VALUE)\nouter = inline(lambda: inner())\n"
    assert launch_fill(run_cell(source + FILL + "outer()", namespace)) == 3
    assert launch_fill(run_cell("VALUE = 4\n" + FILL + "outer()", namespace)) == 4


def test_kernel_with_an_unhashable_dependency_is_not_cached(cache_directory):
    for value in (5, 6):
        source = f"get = numba.vectorize(lambda x: x + {value})\n{FILL}get(0)"
        assert launch_fill(run_cell(source)) == value
    assert not list(cache_directory.rglob("*.nbc"))


def test_kernel_is_loaded_regardless_of_file_name_and_line(cache_directory, monkeypatch):
    source = FILL + "np.exp(out[0]) + 6"
    assert launch_fill(run_cell(source)) == 7
    monkeypatch.setattr(compiler, "_handles", {})
    monkeypatch.delattr(compiler, "translate_function")
    assert launch_fill(run_cell("\n\n" + source, filename="other.py")) == 7


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-1] + b"?",
        lambda data: 2 * data,
    ],
    ids=["empty", "truncated", "modified", "extended"],
)
def test_damaged_entry_is_a_miss(damage, cache_directory):
    code = ObjectCode("entry", b"\0machine code")
    disk_cache.write_entry("key", code)
    assert disk_cache.read_entry("key") == code
    (path,) = cache_directory.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.read_entry("key") is None


def test_empty_entries_are_compiled_again_and_replaced(run_python, tmp_path):
    assert run_python(RUN_RELU, NUMBA_CACHE_DIR=str(tmp_path)).strip() == "compiled"
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"")
    assert run_python(RUN_RELU, NUMBA_CACHE_DIR=str(tmp_path)).strip() == "compiled"
    assert run_python(RUN_RELU, NUMBA_CACHE_DIR=str(tmp_path)).strip() == "cached"


def test_kernels_run_without_a_writable_cache_directory(run_python, tmp_path):
    regular_file = tmp_path / "file"  # unlike permissions, this also stops root
    regular_file.touch()
    assert run_python(RUN_RELU, NUMBA_CACHE_DIR=str(regular_file)).strip() == "compiled"


def test_read_only_installation_uses_the_user_cache(tmp_path, monkeypatch):
    (tmp_path / "installation").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(disk_cache, "__file__", str(tmp_path / "installation" / "disk_cache.py"))
    monkeypatch.setattr(disk_cache, "user_cache_dir", lambda *arguments: tmp_path / "user")
    code = ObjectCode("entry", b"machine code")
    disk_cache.write_entry("key", code)
    assert disk_cache.read_entry("key") == code
    assert list((tmp_path / "user").rglob("key.nbc"))


def test_import_loads_no_compiler_or_large_library(run_python):
    modules = set(run_python("import sys, nnmod; print(*sys.modules)").split())
    assert not modules & {"numba", "llvmlite", "h5py", "scipy", "matplotlib", "cupy"}
    assert "nnmod" not in run_python("import sys, optim; print(*sys.modules)").split()


def test_min_and_max_in_a_kernel_agree_with_python():
    @kernel
    def compute_extrema(start, stop, x, out, count):
        out[0], out[1], out[2] = min(x[0], x[1]), max(x[0], x[1]), min(count, -2)
        out[3], out[4] = max(count, x[1]), max(count, 1, 7)

    for a, b, count in [(1.5, -2.5, -3), (np.nan, 0.5, 9), (2.0, np.nan, 0)]:
        out = np.zeros(5)
        compute_extrema(1, 1, np.array([a, b]), out, count)
        expected = min(a, b), max(a, b), min(count, -2), max(count, b), max(count, 1, 7)
        np.testing.assert_array_equal(out, expected)
