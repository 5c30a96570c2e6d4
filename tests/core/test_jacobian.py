import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import nnmod as nn

INPUT = np.random.default_rng(0).normal(size=(4, 3))
GLOBAL_RNG = np.random.default_rng(1)


class MultiplicativeNoise(nn.Module):
    def __init__(self, source, gradient_factor=1):
        super().__init__()
        self.source = source
        self.gradient_factor = gradient_factor
        self.generator = np.random.default_rng(2)
        self.legacy_generator = np.random.RandomState(3)
        self.python_generator = random.Random(4)

    def updateOutput(self, input):
        samplers = {
            "np.random": np.random.randn,
            "random": random.gauss,
            "global Generator": GLOBAL_RNG.normal,
            "Generator": self.generator.normal,
            "RandomState": self.legacy_generator.randn,
            "Random": self.python_generator.gauss,
        }
        self.noise = samplers[self.source]()
        return input * self.noise

    def updateGradInput(self, input, gradOutput):
        return self.gradient_factor * gradOutput * self.noise


def get_global_states():
    return [np.random.get_state(), random.getstate(), GLOBAL_RNG.bit_generator.state]


@pytest.mark.parametrize(
    "source", ["np.random", "random", "global Generator", "Generator", "RandomState", "Random"]
)
def test_noisy_module_passes_and_random_state_is_unchanged(source):
    expected_states = get_global_states()
    assert nn.Jacobian.testJacobian(MultiplicativeNoise(source), INPUT) < 1e-6
    assert_equal(get_global_states(), expected_states)


def test_noisy_module_with_wrong_gradient_fails():
    assert nn.Jacobian.testJacobian(MultiplicativeNoise("Generator", 2), INPUT) > 0.1


def test_noisy_criterion_passes_and_random_state_is_unchanged():
    criterion = nn.ModuleCriterion(nn.MSECriterion(), MultiplicativeNoise("np.random"))
    expected_states = get_global_states()
    assert nn.Jacobian.testCriterion(criterion, INPUT, -INPUT) < 1e-6
    assert_equal(get_global_states(), expected_states)


def test_frozen_parameters_are_checked():
    layer = nn.Linear(3, 2)
    expected = nn.Jacobian.backward(layer, INPUT, parameters=True)
    nn.freeze(layer)
    assert_allclose(nn.Jacobian.backward(layer, INPUT, parameters=True), expected)
    assert nn.Jacobian.testJacobianParameters(layer, INPUT) < 1e-6
    assert layer.learningRateMultipliers == {"weight": 0, "bias": 0}


def test_frozen_batch_normalization_is_checked_with_running_statistics():
    layer = nn.BatchNormalization(3)
    expected = nn.Jacobian.forward(layer.clone().evaluate(), INPUT)
    nn.freeze(layer)
    assert_allclose(nn.Jacobian.backward(layer, INPUT), expected, atol=1e-6)
    assert nn.Jacobian.testJacobianParameters(layer, INPUT) < 1e-6
