"""optim.scipy."""

import numpy as np
import pytest
from scipy.optimize import Bounds

import optim

TARGET = np.array([0.5, -2.0, 3.0])


def evaluate_quadratic(x):
    return float(((x - TARGET) ** 2).sum()), (2 * (x - TARGET)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "method",
    [
        "Nelder-Mead",
        "Powell",
        "CG",
        "BFGS",
        "Newton-CG",
        "L-BFGS-B",
        "TNC",
        "COBYLA",
        "SLSQP",
        "trust-constr",
        "dogleg",
        "trust-ncg",
        "trust-exact",
        "trust-krylov",
    ],
)
def test_every_scipy_method_converges(method, dtype):
    x = np.ones(3, dtype)
    calls = []
    _, losses, count = optim.scipy(
        lambda at: calls.append(at is x) or evaluate_quadratic(at),
        x,
        {"method": method, "maxIter": 500},
    )
    np.testing.assert_allclose(x, TARGET, atol=2e-3)
    assert (losses[0], losses[-1]) == (13.25, evaluate_quadratic(x)[0])
    assert calls == [True] * count


@pytest.mark.parametrize("bounds", [(-1, 1), [(-1, 1)] * 3, Bounds(-np.ones(3), np.ones(3))])
def test_bounds_apply(bounds):
    x = np.zeros(3, np.float32)
    config = {"bounds": bounds}
    np.testing.assert_allclose(
        optim.scipy(evaluate_quadratic, x, config)[0], [0.5, -1, 1], atol=1e-5
    )
    assert config["success"] is True


def test_constraints_apply():
    x = optim.scipy(
        evaluate_quadratic, np.zeros(3), {"constraints": {"type": "eq", "fun": np.sum}}
    )[0]
    np.testing.assert_allclose(x, TARGET - 0.5, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "BFGS", "bounds": (0, None)}, "cannot handle bounds"),
        ({"options": {"maxitre": 3}}, "maxitre"),
        ({"method": "best"}, "Unknown solver"),
    ],
)
def test_ignored_setting_raises(config, message):
    x = np.zeros(3)
    with pytest.raises(ValueError, match=message):
        optim.scipy(evaluate_quadratic, x, config)
    np.testing.assert_array_equal(x, 0)


def test_ends_at_a_finite_point():
    def evaluate_with_nan(x):
        return evaluate_quadratic(x) if x[2] < 2 else (np.nan, x * np.nan)

    x = np.zeros(3)
    config = {}
    assert optim.scipy(evaluate_with_nan, x, config)[1][-1] == evaluate_with_nan(x)[0] <= 13.25
    assert not config["success"]
