"""Constructors, called as ported scripts call them."""

import numpy as np
import pytest

import nnmod as nn


def test_none_stands_for_the_default():
    assert nn.Linear(4, 3, None).bias.shape == (3,)
    norm = nn.SpatialBatchNormalization(2, None, None, False)
    assert (norm.eps, norm.momentum, norm.weight) == (1e-5, 0.1, None)
    assert nn.SpatialConvolution(1, 1, 3, 3, None, dH=None, padW=1).padH == 1
    assert nn.Sum(0, None, None, None).forward(np.ones((2, 3))).shape == (3,)
    assert nn.MultiMarginCriterion(None, None, 0.5).p == 1


def test_a_flag_is_not_taken_for_a_number():
    assert nn.LeakyReLU(True).forward(np.array([-100.0])) == pytest.approx(-1)
    with pytest.raises(ValueError, match="ELU: alpha must be a number"):
        nn.ELU(False)


def test_an_argument_is_rejected_where_there_is_none():
    with pytest.raises(TypeError, match=r"CMulTable\(\) takes no arguments"):
        nn.CMulTable(nn.Tanh(True))
