import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnmod as nn


def test_target_is_center_cropped():
    target = np.arange(20.0).reshape(1, 4, 5)
    gradient = nn.SpatialAutoCropMSECriterion(False).backward(np.zeros((1, 1, 2)), target)
    assert_array_equal(gradient, [[[-12, -14]]])


@pytest.mark.parametrize("classes", [2, 7])
def test_simplex_is_regular(classes):
    criterion = nn.ClassSimplexCriterion(classes)
    expected = np.where(np.eye(classes), 1, -1 / (classes - 1))
    assert_allclose(criterion.getPredictions(criterion.simplex), expected, atol=1e-12)
    assert_array_equal(criterion.getTopPrediction(criterion.simplex[1]), [1])
