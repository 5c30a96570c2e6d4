"""Validation of x and of the results of feval."""

import numpy as np
import pytest

import optim
from optim.runtime import retire

METHODS = {
    "sgd": (optim.sgd, {}),
    "sgd with momentum": (optim.sgd, {"momentum": 0.9}),
    "sgd with the rate inside": (optim.sgd, {"momentum": 0.9, "rateInMomentum": True}),
    **{
        name: (getattr(optim, name), {})
        for name in [
            "asgd",
            "adagrad",
            "adadelta",
            "adam",
            "adamw",
            "adamax",
            "rmsprop",
            "rprop",
            "nag",
        ]
    },
}
CURVATURE = np.array([1.0, 3.0, 0.5, 2.0])


def create_point(dtype=np.float64):
    return np.array([1.0, -2.0, 0.75, 3.0], dtype)


def evaluate_quadratic(x):
    return float(CURVATURE @ x**2) / 2, (CURVATURE * x).astype(x.dtype)


def run_steps(method, config, steps=5, feval=evaluate_quadratic, x=None, state=None):
    x = create_point() if x is None else x
    for _ in range(steps):
        method(feval, x, config, state)
    return x


ALL_METHODS = [
    *{method for method, _ in METHODS.values()},
    optim.cg,
    optim.lbfgs,
    optim.levenbergMarquardt,
    optim.lion,
    optim.muon,
    optim.newtonCG,
    optim.scipy,
    optim.cmaes,
    optim.de,
]


@pytest.mark.parametrize("method", sorted(ALL_METHODS, key=lambda method: method.__name__))
def test_invalid_x_and_unknown_keys_are_rejected(method):
    with pytest.raises(ValueError, match=f"optim.{method.__name__}: unknown option 'oops'"):
        method(evaluate_quadratic, create_point(), {"oops": 1})
    with pytest.raises(TypeError, match="NumPy or CuPy array"):
        method(evaluate_quadratic, [1.0, 2.0])
    with pytest.raises(TypeError, match="float32 or float64"):
        method(evaluate_quadratic, np.arange(4))
    with pytest.raises(ValueError, match="read-only"):
        method(evaluate_quadratic, np.broadcast_to(1.0, 4))
    retire(x := create_point(), "the model was cast")
    with pytest.raises(ValueError, match="the model was cast"):
        method(evaluate_quadratic, x)


@pytest.mark.parametrize(
    ("result", "message"),
    [(1.0, "must return"), ((1.0, None), "must return"), ((1.0, np.ones((4, 1))), "has shape")],
)
def test_invalid_feval_result_is_rejected(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.sgd(lambda x: result, create_point())


def test_other_dtypes_are_converted_to_that_of_x():
    config = {"learningRate": np.float64(0.5), "momentum": 0.5, "learningRates": [1, 0, 1, 1]}
    config["dfdx"] = np.zeros(4)
    x = run_steps(optim.sgd, config, 1, lambda x: (0, np.full(4, 4)), create_point(np.float32))
    np.testing.assert_array_equal(x, [0, -2, -0.25, 2])
    assert config["dfdx"].dtype == np.float32


def test_error_suggests_unpacking_a_tuple_passed_as_x():
    with pytest.raises(TypeError, match=r"got tuple\. Unpack it: x, gradient ="):
        optim.sgd(lambda x: (0.0, x), (np.zeros(3), np.zeros(3)))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (optim.sgd, {}),
        (optim.lbfgs, {}),
        (optim.lbfgs, {"lineSearch": optim.lswolfe}),
        (optim.cg, {}),
        (optim.newtonCG, {}),
        (optim.scipy, {}),
    ],
)
def test_flat_gradient_is_accepted_for_a_matrix(method, options):
    flat = create_point()
    matrix = create_point().reshape(2, 2)
    method(evaluate_quadratic, flat, dict(options))
    method(lambda x: evaluate_quadratic(x.ravel()), matrix, dict(options))
    np.testing.assert_allclose(matrix.ravel(), flat, atol=1e-12)
