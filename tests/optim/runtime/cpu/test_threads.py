from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nnmod as nn


def test_several_threads_can_use_one_model():
    model = nn.Sequential(nn.Linear(200, 300), nn.Tanh())

    def measure_error(seed):
        x = np.random.default_rng(seed).normal(size=(100, 200))
        expected = np.tanh(x @ model[0].weight.T + model[0].bias)
        return max(np.abs(model.forward(x) - expected).max() for _ in range(20))

    with ThreadPoolExecutor(4) as executor:
        assert max(executor.map(measure_error, range(8))) < 1e-5


def test_omp_num_threads_of_one_starts_no_workers(run_python):
    code = """
import threading, numpy as np, nnmod as nn
nn.Linear(256, 512).forward(np.ones((256, 256)))
print(nn.getNumThreads(), threading.active_count())
"""
    assert run_python(code, OMP_NUM_THREADS="1").split() == ["1", "1"]
