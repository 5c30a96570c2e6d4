"""Local contrast and response normalization."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(
    "layer_type", [nn.SpatialDivisiveNormalization, nn.SpatialContrastiveNormalization]
)
def test_zero_image_has_finite_output_and_gradient(layer_type):
    layer = layer_type(2)
    x = np.zeros((2, 4, 5))
    assert not layer.forward(x).any()
    assert np.isfinite(layer.backward(x, draw_normal(2, 4, 5))).all()


def test_kernel_argument_is_unchanged_and_nan_stays_local():
    kernel = np.array([1.0, 2, 1])
    x = draw_normal(2, 6, 6)
    x[0, 0, 0] = np.nan
    output = nn.SpatialSubtractiveNormalization(2, kernel).forward(x)
    assert np.isnan(output[:, :2, :2]).all() and np.isnan(output).sum() == 8
    assert kernel.tolist() == [1, 2, 1]


@pytest.mark.parametrize(("size", "beta"), [(1, 0.75), (2, 0.75), (4, 0.6), (5, 0.75), (21, 1)])
def test_lrn_matches_formula(size, beta):
    x = draw_normal(2, 3, 2, 7).transpose(0, 3, 1, 2)
    sums = [(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(7)]
    expected = x / (2 + 0.5 / size * np.stack(sums, 1)) ** beta
    assert_close(nn.SpatialCrossMapLRN(size, 0.5, beta, 2).double().forward(x), expected, 1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.SpatialSubtractiveNormalization(1, np.ones(4)), "odd length"),
        (lambda: nn.SpatialDivisiveNormalization(1, np.zeros(3)), "sum other than 0"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.SpatialContrastiveNormalization(3), r"expected \(N, 3, H, W\)"),
    ],
    ids=repr,
)
def test_shape_error_names_the_layer(layer, message):
    with pytest.raises(ValueError, match=rf"Sequential\[0\] {type(layer).__name__}: .*{message}"):
        nn.Sequential(layer).forward(np.zeros((2, 4, 4)))
