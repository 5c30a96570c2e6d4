"""Validation of config and state."""

import numpy as np
import pytest

import optim

CURVATURE = np.array([1.0, 3.0, 0.5, 2.0])


def create_point(dtype=np.float64):
    return np.array([1.0, -2.0, 0.75, 3.0], dtype)


def evaluate_quadratic(x):
    return float(CURVATURE @ x**2) / 2, (CURVATURE * x).astype(x.dtype)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"learningrate": 0.1}, "Did you mean 'learningRate'"),
        ({"lr": 0.1}, "Did you mean 'learningRate'"),
        ({"weight_decay": 0.1}, "Did you mean 'weightDecay'"),
        ({"learningRate": "0.1"}, "learningRate must be a finite number"),
        ({"learningRate": np.nan}, "learningRate must be a finite number"),
        ({"learningRate": np.ones(4)}, "learningRate must be a finite number"),
        ({"learningRate": lambda i: -1}, r"learningRate\(0\) must be"),
        ({"learningRates": np.ones(1)}, r"learningRates has shape \(1,\), but x has shape \(4,\)"),
        ({"momentum": 0.9, "nesterov": True}, "dampening defaults to the momentum"),
        ({"momentum": 0.9, "dfdx": np.ones(3)}, "left by an earlier call"),
        ({"nesterov": "no"}, "True or False"),
        (0.1, "config must be a dict"),
    ],
)
def test_invalid_config_leaves_x_unchanged(config, message):
    x = create_point()
    with pytest.raises((TypeError, ValueError), match=message):
        optim.sgd(evaluate_quadratic, x, config)
    np.testing.assert_array_equal(x, create_point())


def test_options_in_the_state_table_are_rejected():
    with pytest.raises(ValueError, match="Options belong in config"):
        optim.sgd(evaluate_quadratic, create_point(), None, {"learningRate": 0.1})
