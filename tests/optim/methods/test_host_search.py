"""The gradient-free methods, cmaes and de."""

import numpy as np
import pytest
from scipy.optimize import rosen

import optim

TARGET = np.array([0.5, -2.0, 3.0])


def evaluate_quadratic(x):
    return float(((x - TARGET) ** 2).sum()), (2 * (x - TARGET)).astype(x.dtype)


for_each_method = pytest.mark.parametrize(
    ("method", "budget_key"), [(optim.cmaes, "maxEval"), (optim.de, "maxFEs")]
)


@for_each_method
def test_finds_the_rosenbrock_minimum(method, budget_key):
    x = np.zeros(3)
    returned, losses, *_ = method(rosen, x, {budget_key: 5000})
    assert returned is x
    np.testing.assert_allclose(x, 1, atol=1e-4)
    assert (losses[0], losses[-1]) == (2, rosen(x))


@for_each_method
def test_avoids_nan_and_depends_on_the_seed(method, budget_key):
    def evaluate_with_nan(x):
        return np.nan if x[0] > 0.6 else evaluate_quadratic(x)

    runs = [
        method(evaluate_with_nan, np.zeros(3, np.float32), {budget_key: 1500, "seed": seed})
        for seed in (1, 1, 2)
    ]
    np.testing.assert_allclose(runs[0][0], TARGET, atol=1e-2)
    assert runs[0][1] == runs[1][1] != runs[2][1]


@for_each_method
def test_never_ends_above_the_initial_loss(method, budget_key):
    np.testing.assert_array_equal(
        method(evaluate_quadratic, TARGET.copy(), {budget_key: 20})[0], TARGET
    )
    np.testing.assert_array_equal(
        method(lambda x: np.nan, TARGET.copy(), {budget_key: 20})[0], TARGET
    )


@for_each_method
def test_rejects_a_large_vector(method, budget_key):
    with pytest.raises(ValueError, match="100000"):
        method(evaluate_quadratic, np.zeros(100_000))


def test_cmaes_stops_at_ftarget():
    config = {"ftarget": 0.01}
    assert 1e-6 < optim.cmaes(evaluate_quadratic, np.zeros(3), config)[1][-1] <= 0.01
    assert config["stopReason"] == "reached ftarget"
