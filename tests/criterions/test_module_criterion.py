import numpy as np
import pytest

import nnmod as nn

SCORES = np.array([[0.5, -1.0, 2.0], [0.25, 1.5, -0.5]])


def test_backward_reuses_noise_and_instance_may_be_shared():
    loss, gradient = nn.ModuleCriterion(nn.L1Cost(), nn.Dropout())(np.ones(200))
    assert loss == gradient.sum()
    inner = nn.ModuleCriterion(nn.MSECriterion(), nn.Tanh())
    twice = nn.ParallelCriterion(True).add(inner).add(inner)
    assert nn.Jacobian.testCriterion(twice, [SCORES, -SCORES], SCORES) < 1e-6


@pytest.mark.parametrize(("castTarget", "dtype"), [(True, np.float64), (False, np.float32)])
def test_cast_target_controls_cast_of_target_module(castTarget, dtype):
    layer = nn.Linear(3, 3)
    nn.MultiCriterion().add(nn.ModuleCriterion(nn.MSECriterion(), None, layer, castTarget)).double()
    assert layer.weight.dtype == dtype
