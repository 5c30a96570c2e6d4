"""Products and distances of a pair of arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3))


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3])
def test_pairwise_distance_for_any_norm(p):
    module = nn.PairwiseDistance(p).double()
    assert nn.Jacobian.testJacobian(module, list(X)) < 1e-6
    assert_allclose(module.forward([X, 0 * X]), np.linalg.norm(X, p, axis=1))
    assert_array_equal(module.forward([X, X]), [0, 0])
    assert_array_equal(module.backward([X, X], np.ones(2)), np.zeros((2, 2, 3)))


@pytest.mark.parametrize("layer_class", [nn.DotProduct, nn.CosineDistance, nn.PairwiseDistance])
def test_single_pair_matches_its_batch_row(layer_class):
    assert_allclose(
        layer_class().forward([X[1], X[0]]), layer_class().forward([X, X[::-1]])[1:], 1e-6
    )
