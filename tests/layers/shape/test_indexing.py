"""Index, MaskedSelect and OneHot."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3, 4))


def test_index_accumulates_repeats_and_accepts_integral_floats():
    module = nn.Index(-1).double()
    input = [X, np.array([3.0, 0, 3])]
    assert_close(module.forward(input), X[..., [3, 0, 3]], 0)
    assert (module.backward(input, np.ones((2, 3, 3)))[0] == [1, 0, 0, 2]).all()


def test_masked_select_with_empty_mask():
    module = nn.MaskedSelect()
    input = [X, X > 100]
    assert module.forward(input).shape == (0,)
    assert not module.backward(input, np.zeros(0))[0].any()


def test_one_hot_of_scalar_and_uint8():
    assert nn.OneHot(3).forward(1).tolist() == [0, 1, 0]
    assert nn.OneHot(300).forward(np.array([255], np.uint8)).argmax() == 255


@pytest.mark.parametrize("indices, expected", [([], [0, 0, 0]), ([2, 2], [0, 0, 2])])
def test_index_of_integer_array_and_empty_indices(indices, expected):
    module = nn.Index(0)
    input = [np.arange(3), np.array(indices, int)]
    assert module.forward(input).tolist() == indices
    assert module.backward(input, np.ones(len(indices)))[0].tolist() == expected
