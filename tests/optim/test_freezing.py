"""Every method applies the multipliers that are registered for its vector."""

import numpy as np
import pytest

import optim
from optim.runtime.registry import Multipliers, register_multipliers

RATES = np.array([0.0, 0.0, 1.0, 2.0])
DECAY_FACTORS = np.array([1.0, 1.0, 0.0, 3.0])
INITIAL = np.array([-0.0, 0.3, 0.75, 3.0])
FIRST_ORDER = [
    "sgd",
    "asgd",
    "nag",
    "adagrad",
    "adadelta",
    "rmsprop",
    "adam",
    "adamw",
    "adamax",
    "rprop",
    "lion",
]


def create_point():
    x = INITIAL.copy()
    register_multipliers(x, lambda: Multipliers(RATES, DECAY_FACTORS))
    return x


def evaluate_coupled(x):
    """With x[:2] frozen at its initial value, the minimum is at x[2:] = (0.9, 0.9)."""
    return float(((x - 1) ** 2).sum() + (x.sum() - 2) ** 2), 2 * (x - 1) + 2 * (x.sum() - 2)


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_registered_multipliers_match_explicit_vectors(name):
    actual = create_point()
    expected = INITIAL.copy()
    implicit = {"weightDecay": 0.1}
    explicit = {"learningRates": RATES, "weightDecays": 0.1 * DECAY_FACTORS}
    for _ in range(3):
        getattr(optim, name)(evaluate_coupled, actual, implicit)
        getattr(optim, name)(evaluate_coupled, expected, explicit)
    np.testing.assert_allclose(actual, expected, rtol=1e-14)
    assert actual[:2].tobytes() == INITIAL[:2].tobytes()


def test_config_vectors_replace_the_multipliers_but_do_not_unfreeze():
    x = create_point()
    config = {"learningRate": 1, "learningRates": np.full(4, 0.5), "weightDecays": np.ones(4)}
    optim.sgd(lambda x: (0.0, np.ones(4)), x, config)
    assert x.tolist() == [0, 0.3, 0.75 - 1.75 / 2, 3 - 4 / 2]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("lbfgs", {}),
        ("newtonCG", {}),
        ("lbfgs", {"lineSearch": optim.lswolfe}),
        ("cg", {}),
        ("cmaes", {}),
        ("de", {"maxFEs": 1500}),
        ("scipy", {}),
        ("scipy", {"method": "dogleg"}),
        ("scipy", {"method": "Powell"}),
        ("scipy", {"bounds": [(0.5, None)] * 4}),
    ],
)
def test_search_finds_the_minimum_over_the_trainable_elements(name, config):
    x = create_point()
    getattr(optim, name)(evaluate_coupled, x, dict(config))
    assert x[:2].tobytes() == INITIAL[:2].tobytes()
    np.testing.assert_allclose(x[2:], 0.9, atol=1e-3)


def test_scipy_satisfies_a_constraint_without_moving_frozen_elements():
    x = create_point()
    optim.scipy(evaluate_coupled, x, {"constraints": {"type": "eq", "fun": np.sum}})
    assert x[:2].tobytes() == INITIAL[:2].tobytes()
    np.testing.assert_allclose(x[2:], -0.15, atol=1e-5)


def test_lbfgs_history_from_before_freezing_moves_no_frozen_element():
    x = INITIAL.copy()
    config = {"maxIter": 2}
    optim.lbfgs(evaluate_coupled, x, config)
    frozen_values = x[:2].copy()
    register_multipliers(x, lambda: Multipliers(RATES))
    optim.lbfgs(evaluate_coupled, x, config | {"maxIter": 30})
    assert x[:2].tobytes() == frozen_values.tobytes()
    np.testing.assert_allclose(x[2:], (3 - frozen_values.sum()) / 3, atol=1e-3)


def test_fista_keeps_frozen_elements():
    x = create_point()
    params = {"doFistaUpdate": True, "errthres": -1}
    optim.FistaLS(lambda x, mode=None: evaluate_coupled(x), lambda x: 0, lambda x, L: x, x, params)
    assert x[:2].tobytes() == INITIAL[:2].tobytes()
    np.testing.assert_allclose(x[2:], 0.9, atol=1e-3)


def test_clipping_and_checkgrad_omit_frozen_elements():
    gradient = optim.clipped(lambda x: (0.0, np.array([50, 50, 3, 4.0])), 1)(create_point())[1]
    np.testing.assert_allclose(gradient, [0, 0, 0.6, 0.8])
    assert optim.checkgrad(lambda x: (x @ x, 2 * x * (RATES != 0)), create_point())[0] < 1e-7
