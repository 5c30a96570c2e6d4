"""Elementwise table layers and MixtureTable."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3))


def test_product_gradient_at_zero():
    module = nn.CMulTable()
    input = [np.array([0.0, 0]), np.array([2.0, 0]), np.array([3.0, 5])]
    module.forward(input)
    assert_array_equal(module.backward(input, np.ones(2)), [[6, 0], [0, 0], [0, 0]])


@pytest.mark.parametrize("layer_class", [nn.CMaxTable, nn.CMinTable])
def test_extremum_selects_first_tie_and_propagates_nan(layer_class):
    module = layer_class()
    input = [np.array([1, 1, np.nan]), np.array([1, np.nan, 1])]
    assert_array_equal(module.forward(input), [1, np.nan, np.nan])
    assert_array_equal(module.backward(input, np.ones(3)), [[1, 0, 1], [0, 1, 0]])


@pytest.mark.parametrize("layer_class", [nn.CMulTable, nn.CMaxTable, nn.CMinTable])
@pytest.mark.parametrize("count", [1, 40])
def test_gradient_for_short_and_long_tables(layer_class, count):
    input = list(np.random.default_rng(0).uniform(0.8, 1.2, (count, 2)))
    assert nn.Jacobian.testJacobian(layer_class(), input) < 1e-6


def test_mixture_of_scalar_experts():
    assert nn.Jacobian.testJacobian(nn.MixtureTable(), [X, X**2]) < 1e-6
    assert_allclose(nn.MixtureTable().forward([X, list(X.T)]), (X**2).sum(1), 1e-6)
