"""Channel dropout and additive noise."""

import math

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn


def run_forward_backward(module, x, dtype=np.float64):
    """The output, and the gradient of its sum."""
    module = module.double() if dtype == np.float64 else module
    x = np.asarray(x, dtype)
    y = module.forward(x)
    return y, module.backward(x, np.ones_like(y))


@pytest.mark.parametrize(
    "layer_type, channel_shape", [(nn.SpatialDropout, (2, 3)), (nn.VolumetricDropout, (2, 1, 3))]
)
def test_channel_dropout_resamples_mask_and_does_not_scale(layer_type, channel_shape):
    nn.manualSeed(0)
    module = layer_type(0.25)
    x = np.ones((40, 50, *channel_shape), np.float32)
    first = run_forward_backward(module, x, np.float32)[0]
    y, gradient = run_forward_backward(module, x, np.float32)
    assert set(y.sum(axis=tuple(range(2, y.ndim))).flat) == {0, 6}
    assert abs(y.mean() - 0.75) < 0.04 and (y != first).any() and (gradient == y).all()
    assert_close(list(run_forward_backward(module.evaluate(), x)), [0.75 * x, 0.75 * x], 0)
    assert set(layer_type(0.25, True).evaluate().forward(x).flat) == {0, 1}


def test_white_noise_is_normal_and_resampled_at_each_call():
    nn.manualSeed(0)
    module = nn.WhiteNoise(2, 0.5)
    x = np.ones(20000)
    first, second = ((module.forward(x) - 3) / 0.5 for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    for z in (-2, -1, 0, 0.5, 2):
        assert abs((second < z).mean() - math.erfc(-z / math.sqrt(2)) / 2) < 0.012
    assert_close(list(run_forward_backward(module.evaluate(), x)), [3 * x, x], 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.WhiteNoise(0, -1), "std must be"),
        (lambda: nn.SpatialDropout(1.5), "p must be"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        (nn.SpatialDropout(), (2, 3), r"expected \(N, C, H, W\) or \(C, H, W\)"),
    ],
)
def test_shape_error_names_the_shape(module, shape, message):
    with pytest.raises(ValueError, match=message):
        module.forward(np.ones(shape))
