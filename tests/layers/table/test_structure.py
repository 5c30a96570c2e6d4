"""Layers that rearrange tables."""

import numpy as np
from numpy.testing import assert_array_equal

import nnmod as nn


def test_joining_integers_with_floats_returns_floats():
    model = nn.ConcatTable(nn.JoinTable(0), nn.Sequential(nn.SelectTable(0), nn.OneHot(3)))
    assert_array_equal(model.forward([np.array([1, 2]), np.array([0.5])])[0], [1, 2, 0.5])
