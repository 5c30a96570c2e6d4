"""Small vectors without the compiler; replayed updates; skipped frozen elements."""

import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import optim
from optim.formulas import MAX_UNCOMPILED_SIZE
from optim.runtime.registry import (
    MIN_SKIPPED_SIZE,
    NO_MULTIPLIERS,
    Multipliers,
    get_trainable_slices,
    register_multipliers,
)

METHODS = ["sgd", "nag", "adam", "adamw", "adamax", "adagrad", "adadelta", "asgd", "rmsprop"]
METHODS += ["rprop", "lion", "lbfgs", "cg"]

MINIMIZE_SMALL_VECTOR = f"""
import sys, numpy as np, optim
for name in {METHODS}:
    feval = optim.clipped(lambda x: (x @ x, 2 * x), maxNorm=100)
    getattr(optim, name)(feval, np.ones({MAX_UNCOMPILED_SIZE}))
optim.muon(feval, np.ones((4, 4)))
print(*sys.modules)
"""


def create_model_vector(size, multipliers=NO_MULTIPLIERS):
    x = np.linspace(1, 2, size)
    register_multipliers(x, lambda: multipliers)
    return x


def test_small_vector_does_not_load_the_compiler():
    command = [sys.executable, "-c", MINIMIZE_SMALL_VECTOR]
    modules = subprocess.check_output(command, cwd=Path(optim.__file__).parents[1], text=True)
    assert not {"numba", "llvmlite"} & set(modules.split())


@pytest.mark.parametrize("name", METHODS)
def test_compiled_and_uncompiled_steps_agree(name):
    points = create_model_vector(7), np.linspace(1, 2, 7)
    for x in points:
        config = {}
        for _ in range(3):
            getattr(optim, name)(lambda x: (np.cosh(x).sum(), np.sinh(x)), x, config)
    np.testing.assert_allclose(*points, rtol=1e-9, atol=1e-9)


def test_replayed_update_follows_new_numbers_arrays_and_options():
    x = create_model_vector(5)
    expected = x.copy()
    gradients = np.ones(5), np.full(5, 3.0)
    for index, rate, decay in [(0, 0.1, 0), (0, 0.2, 0), (1, 0.2, 0), (1, 0.2, 0.5), (1, 1, 0)]:
        gradient = gradients[index]
        expected -= rate * (gradient + decay * expected)
        optim.sgd(lambda _, g=gradient: (0, g), x, {"learningRate": rate, "weightDecay": decay})
        np.testing.assert_allclose(x, expected)


def test_replayed_update_neither_keeps_nor_confuses_freed_arrays():
    x = create_model_vector(5)
    matrix = np.arange(20.0).reshape(4, 5)
    expected = x - matrix.sum(0)
    for index in range(4):  # each view is likely to get the id of the previous one
        optim.sgd(lambda _, row=index: (0, matrix[row]), x, {"learningRate": 1})
    np.testing.assert_allclose(x, expected)
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_update_skips_only_blocks_that_are_entirely_frozen():
    block = MIN_SKIPPED_SIZE
    rates = np.zeros(4 * block + 3)
    rates[[block - 1, 3 * block, -1]] = 1
    x = create_model_vector(rates.size, Multipliers(rates))
    assert get_trainable_slices(x) == [slice(0, block), slice(3 * block, 5 * block)]
    expected = x - (0.5 + 0.75) * rates
    gradient = np.ones_like(x)
    config = {"learningRate": 0.5, "momentum": 0.5, "dampening": 0}
    for _ in range(2):
        optim.sgd(lambda _: (0, gradient), x, config)
    np.testing.assert_allclose(x, expected)
    assert not config["dfdx"][block : 3 * block].any()
