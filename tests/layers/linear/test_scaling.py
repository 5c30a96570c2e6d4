"""CMul, CAdd and Add."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn


@pytest.mark.parametrize(
    "size, shape, aligned_shape",
    [
        ((3, 1, 1), (2, 3, 2, 2), (3, 1, 1)),
        ((6,), (2, 3), (2, 3)),
        ((6,), (4, 2, 3), (2, 3)),
        ((3, 2), (4, 6), (6,)),
        ((1, 3), (3,), (3,)),
    ],
)
def test_parameter_is_broadcast_or_reshaped_to_input(size, shape, aligned_shape):
    x = np.random.default_rng(0).normal(size=shape)
    gain = nn.CMul(size).double()
    offset = nn.CAdd(size=size).double()
    assert_close(gain.forward(x), x * gain.weight.reshape(aligned_shape), 1e-15)
    assert_close(offset.forward(x), x + offset.bias.reshape(aligned_shape), 1e-15)
    assert max(nn.Jacobian.testJacobianParameters(m, x) for m in (gain, offset)) < 1e-6


def test_initial_parameter_ranges():
    nn.manualSeed(0)
    assert 0.09 < abs(nn.CMul(4, 25).weight).max() <= 0.1
    assert 0.09 < abs(nn.CAdd(4, 25).bias).max() <= 0.1
    assert 0.45 < abs(nn.Add((4, 25)).bias).max() <= 0.5
    assert nn.PReLU(2).weight.tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.CMul(), "at least one size"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        (nn.CMul(4), (2, 1), r"samples of 4 elements, got \(2, 1\)"),
        (nn.Add(4), (2, 3), r"samples of 4 elements, got \(2, 3\)"),
    ],
)
def test_shape_error_names_the_shape(module, shape, message):
    with pytest.raises(ValueError, match=message):
        module.forward(np.ones(shape))
