"""Modules that wrap a module or a criterion."""

import numpy as np
from numpy.testing import assert_allclose

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3))


def test_criterion_table_inside_a_model():
    model = nn.Sequential(nn.CriterionTable(nn.MSECriterion(False)), nn.MulConstant(3))
    assert_allclose(model.forward([X, 0 * X]), 3 * (X**2).sum(), 1e-6)
    assert_allclose(model.backward([X, 0 * X], 1), [6 * X, 0 * X], 1e-6)
