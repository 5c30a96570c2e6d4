"""Training under mpiexec."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import nnmod as nn

# Every rank checks the shared result against a single-process run on all the data.
TRAINING_SCRIPT = """
import sys
import numpy as np
from mpi4py import MPI
import nnmod as nn
import optim
from nnmod import train

x = np.random.default_rng(0).normal(size=(23, 4))
data = x, x[:, :3].argmax(axis=1)

def build_network(seed, *middle):
    nn.manualSeed(seed)
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).reset().double()

def get_weights(model):
    return model.getParameters()[0]

def fit(model, criterion, numEpochs=3, **options):  # the last batch leaves rank 1 no sample
    return train.fit(model, criterion, data, data, numEpochs=numEpochs, batchSize=11, verbose=0,
                     learningRate=0.1, plotStatistics=False, randomSeed=0, **options)

plain, weighted = nn.CrossEntropyCriterion(), nn.CrossEntropyCriterion([1, 5, 2], ignoreIndex=2)
for criterion, parts in (plain, 1), (weighted, 2):
    single, shared = build_network(0), build_network(train.rank())
    expected = fit(single, criterion, comm=MPI.COMM_SELF)
    actual = fit(shared, criterion, numSubBatches=parts)
    np.testing.assert_allclose(get_weights(shared), get_weights(single), atol=1e-12)
    for phase in "train", "val":
        for name in "objective", "top1err", "num":
            np.testing.assert_allclose(actual[phase][-1][name], expected[phase][-1][name])

uninterrupted, stopped, resumed = (
    build_network(0, nn.BatchNormalization(5), nn.Dropout()) for _ in range(3)
)
fit(uninterrupted, plain)
fit(stopped, plain, 2, expDir=sys.argv[1])
fit(resumed, plain, expDir=sys.argv[1])
states = [(get_weights(m).tobytes(), m[1].running_var.tobytes()) for m in (uninterrupted, resumed)]
assert len(set(MPI.COMM_WORLD.allreduce(states))) == 1

single, shared, local = build_network(0), build_network(train.rank()), train.myShare(data)
feval = train.allReduced(nn.closure(shared, plain, *local), len(local[0]))
try:
    feval(get_weights(shared))
    sys.exit("different weights went unnoticed")
except ValueError:
    train.synchronize(shared)
for model, closure in (single, nn.closure(single, plain, *data)), (shared, feval):
    optim.lbfgs(closure, get_weights(model), {"maxIter": 5, "lineSearch": optim.lswolfe})
np.testing.assert_allclose(get_weights(shared), get_weights(single), atol=1e-9)

squares, regression = nn.MSECriterion(), (x, np.sin(x[:, :3]))
for solver in optim.newtonCG, optim.levenbergMarquardt:
    single, shared, local = build_network(0), build_network(0), train.myShare(regression)
    feval = train.allReduced(nn.closure(shared, squares, *local), len(local[0]))
    for model, closure in (single, nn.closure(single, squares, *regression)), (shared, feval):
        solver(closure, get_weights(model), {"maxIter": 2})
    np.testing.assert_allclose(get_weights(shared), get_weights(single), atol=1e-8)
    for model, comm in (single, MPI.COMM_SELF), (shared, None):
        train.fit(model, squares, regression, solver=solver, solverOpts={"maxIter": 1}, comm=comm,
                  numEpochs=1, batchSize=11, verbose=0, plotStatistics=False, randomSeed=0)
    np.testing.assert_allclose(get_weights(shared), get_weights(single), atol=1e-7)
"""

EARLY_EXIT_SCRIPT = """
import os, sys, time
import numpy as np
from nnmod import train

feval = train.allReduced(lambda x: (0.0, x))
if train.rank() == 1:
    {}
feval(np.zeros(2))
"""


def run_mpiexec(script, *arguments):
    pytest.importorskip("mpi4py")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=path) or pytest.skip("no mpiexec")
    command = [launcher, "-n", "2", sys.executable, "-c", script, *arguments]
    root = Path(nn.__file__).parents[1]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)


def test_two_ranks_match_one_process(tmp_path):
    result = run_mpiexec(TRAINING_SCRIPT, tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(os.listdir(tmp_path)) == 4  # three checkpoints and the CSV file


@pytest.mark.parametrize(
    "exit_statement, message",
    [
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(0)", "rank 1 ended early"),
        ("print('dying', file=sys.stderr); time.sleep(0.5); os.kill(os.getpid(), 9)", "dying"),
    ],
)
def test_rank_that_exits_early_ends_the_job(exit_statement, message):
    result = run_mpiexec(EARLY_EXIT_SCRIPT.format(exit_statement))
    assert result.returncode != 0 and message in result.stderr


def test_error_before_mpi_starts_ends_the_job():
    failing_statement = "1 / (1 - int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK']))"
    result = run_mpiexec(f"import os, nnmod\n{failing_statement}\nnnmod.train.rank()")
    assert result.returncode != 0 and "ZeroDivisionError" in result.stderr


def test_wrappers_do_nothing_in_a_single_process():
    assert (nn.train.rank(), nn.train.numRanks()) == (0, 1)
    assert nn.train.allReduced(print) is print
