import multiprocessing
import sys

import numpy as np
import pytest

import nnmod as nn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")

MODEL = nn.Sequential(nn.Linear(200, 300), nn.Tanh())

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
from nnmod import setNumThreads
from optim.runtime import formula

setNumThreads(2)
x = np.ones(1 << 20, np.float32)

def check_forked_child():
    if not (child := os.fork()):
        signal.alarm(100)
        os._exit(int((formula(lambda x: x * 7)(x) != 7).any()))
    assert os.waitpid(child, 0)[1] == 0
"""


def measure_error(seed):
    x = np.random.default_rng(seed).normal(size=(100, 200))
    expected = np.tanh(x @ MODEL[0].weight.T + MODEL[0].bias)
    return max(np.abs(MODEL.forward(x) - expected).max() for _ in range(20))


def test_forked_workers_run_kernels():
    measure_error(0)
    with multiprocessing.get_context("fork").Pool(2) as workers:
        assert max(workers.map_async(measure_error, range(4)).get(120)) < 1e-5
    assert measure_error(0) < 1e-5


def test_fork_while_another_thread_launches_kernels(run_python):
    code = """
double = formula(lambda x: x * 2)
double(x)
finished = threading.Event()

def launch_until_finished():
    while not finished.is_set():
        double(x)

threading.Thread(target=launch_until_finished).start()
try:
    for _ in range(30):
        check_forked_child()
finally:
    finished.set()
"""
    run_python(PRELUDE + code)


def test_fork_while_another_thread_imports_the_compiler(run_python):
    code = """
threading.Thread(target=formula(lambda x: x * 2), args=[x]).start()
while "numba" not in sys.modules:
    time.sleep(0.001)
check_forked_child()
"""
    run_python(PRELUDE + code)


def test_fork_while_another_thread_holds_the_compiler_lock(run_python):
    code = """
from numba.core.compiler_lock import global_compiler_lock
formula(lambda x: x * 2)(x)
locked = threading.Event()

@global_compiler_lock
def simulate_compilation():
    locked.set()
    time.sleep(0.3)

threading.Thread(target=simulate_compilation).start()
locked.wait()
check_forked_child()
"""
    run_python(PRELUDE + code)
