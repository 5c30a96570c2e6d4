import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnmod as nn


def test_bce_input_outside_unit_interval_raises():
    with pytest.raises(ValueError, match=r"BCECriterion: got the input 1\.5.*Sigmoid"):
        nn.BCECriterion().forward(np.array([0.5, 1.5]), np.array([0, 1]))
    assert np.isnan(nn.BCECriterion().backward(np.array([1.5]), 1)).all()


def test_extreme_scores_give_exact_losses():
    x = np.array([200, -200], np.float32)
    ones = np.ones(2)
    for criterion, input, expected_gradient in [
        (nn.SoftMarginCriterion(), x, [0, -0.5]),
        (nn.MultiLabelSoftMarginCriterion(), x, [0, -0.5]),
        (nn.DistanceRatioCriterion(), [x, 0 * x], [[0.5, 0], [-0.5, 0]]),
    ]:
        loss, gradient = criterion(input, ones)
        assert loss == pytest.approx(100)
        assert_allclose(gradient, expected_gradient, atol=1e-30)
    assert nn.DistKLDivCriterion().forward(np.array([-np.inf, 0]), np.array([0, 1])) == 0
    assert np.isfinite(nn.BCECriterion()(np.float32([0, 1]), np.array([1, 0]))[1]).all()
