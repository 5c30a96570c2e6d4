"""These tests run on a GPU if there is one, and otherwise on a stand-in for CuPy.

On the stand-in, NumPy computes the formulas, unless the test takes the fixture `generated_kernels`
or the environment has NNMOD_TEST_ALL_KERNELS=1.
"""

import functools
import importlib
import importlib.util
import os
import shutil
import sys
import types
import warnings

import pytest

import nnmod as nn
from nnmod.kernels import random
from nnmod.kernels.cuda import convolution
from nnmod.kernels.cuda import libraries as bindings
from optim.runtime import caches
from optim.runtime.cuda import plans
from optim.runtime.cuda.capture import CapturedGraph
from optim.runtime.cuda.fused_rows import RowKernel
from tests.cuda import nvrtc, stand_in
from tests.cuda.stand_in import emulator, interpreter, libraries
from tests.cuda.stand_in.runtime import State

ALL_KERNELS_VARIABLE = "NNMOD_TEST_ALL_KERNELS"

_checked_sources = set()


@functools.cache
def find_real_cupy():
    cupy = importlib.util.find_spec("cupy") and importlib.import_module("cupy")
    return cupy if cupy and cupy.is_available() else None


@pytest.fixture
def simulated(monkeypatch, request, tmp_path_factory):
    """Installs the stand-in. NVRTC, if installed, compiles each kernel that the test launches."""
    if find_real_cupy():
        pytest.skip("the stand-in cannot share a process with a real GPU")
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("running CUDA C on the CPU needs Linux and g++")
    cache = getattr(request.config, "cache", None)
    emulator.cache_directory = cache.mkdir("cuda") if cache else tmp_path_factory.getbasetemp()
    monkeypatch.setitem(sys.modules, "cupy", stand_in.cupy)
    monkeypatch.setattr(bindings, "load", lambda name: libraries.library)
    monkeypatch.setattr(random, "_states", {None: random._states[None]})
    if not ("generated_kernels" in request.fixturenames or os.environ.get(ALL_KERNELS_VARIABLE)):
        monkeypatch.setattr(plans, "plan_formula", interpreter.plan_formula)
        monkeypatch.setattr(RowKernel, "launch", interpreter.launch_rows)
    State.device = 0
    State.overrun_count = 0
    yield
    assert not State.overrun_count
    new_sources = [source for source in State.sources if source not in _checked_sources]
    _checked_sources.update(new_sources)
    if new_sources and nvrtc.load_library():
        assert not nvrtc.collect_diagnostics(new_sources)


class ForbiddenBackend:
    def __getattr__(self, name):
        pytest.fail(f"{name} fell back from cuDNN to the reference backend")


@pytest.fixture
def cupy(request, monkeypatch):
    """CuPy or its stand-in. The test fails if graph capture or cuDNN falls back to a slow path."""
    if not find_real_cupy():
        request.getfixturevalue("simulated")
    monkeypatch.setattr(convolution, "reference", ForbiddenBackend())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CUDA graph capture failed")
        yield find_real_cupy() or stand_in.cupy
    nn.setPrecision("float32")


@pytest.fixture
def generated_kernels(cupy):
    """Formulas run as their CUDA C. Plans are cached, so those of other tests are dropped."""
    for clear_cache in list(caches.clear_callbacks.values()):
        clear_cache()


@pytest.fixture
def graph_counts(monkeypatch):
    """The numbers of CUDA graphs captured and launched during the test, on either CuPy."""
    counts = types.SimpleNamespace(captured=0, launched=0)
    capture_launches = CapturedGraph._capture_launches

    def capture_and_count(self):
        launch_graph = capture_launches(self)
        counts.captured += 1

        def launch_and_count():
            launch_graph()
            counts.launched += 1

        return launch_and_count

    monkeypatch.setattr(CapturedGraph, "_capture_launches", capture_and_count)
    return counts
