"""Convolution variants, in cases that Torch7's reference data does not cover."""

import numpy as np
import pytest
from scipy import signal
from torch7_cases import assert_close

import nnmod as nn


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_grouped_dilated_full_convolution_matches_formula():
    layer = nn.SpatialFullConvolution(4, 6, 2, 3, 2, 1, 1, 0, 1, groups=2, dilationW=3).double()
    x = draw_normal(4, 2, 3)
    expected = np.zeros((6, 4, 9))
    for c, f, u, v, i, j in np.ndindex(4, 3, 3, 2, 2, 3):
        expected[c // 2 * 3 + f, i + u, 2 * j + 3 * v] += layer.weight[c, f, u, v] * x[c, i, j]
    assert_close(layer.forward(x), expected[..., 1:-1] + layer.bias[:, None, None], 1e-12)


def test_depthwise_convolution_with_rectangular_kernel_matches_scipy():
    layer = nn.SpatialDepthWiseConvolution(3, 2, 3, 2).double()
    x = draw_normal(3, 4, 7)
    expected = [
        signal.correlate2d(x[c], layer.weight[m, c], "valid") + layer.bias[m, c]
        for c, m in np.ndindex(3, 2)
    ]
    assert_close(layer.forward(x), np.array(expected), 1e-12)


def test_random_table_uses_channels_evenly_and_sets_initial_range():
    nn.manualSeed(0)
    table = nn.tables.random(8, 6, 4)
    assert len({*map(tuple, table)}) == 24
    assert np.bincount(table[:, 0]).tolist() == [3] * 8
    assert np.bincount(table[:, 1]).tolist() == [4] * 6
    assert 0.09 < abs(nn.SpatialConvolutionMap(table, 5, 5).weight).max() <= 0.1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.SpatialFullConvolution(1, 1, 3, 3, adjH=1), "adjH must be less than"),
        (lambda: nn.SpatialConvolutionMap([[0, -1]], 3, 3), "counted from 0"),
        (lambda: nn.SpatialConvolutionMap([0, 1], 3, 3), "one row"),
        (lambda: nn.SpatialConvolutionLocal(1, 1, 2, 2, 3, 3), "the kernel spans"),
        (lambda: nn.tables.random(2, 4, 3), "nto must be at most nin=2, got 3"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.SpatialConvolutionLocal(2, 1, 5, 4, 3, 3), r"expected \(N, 2, 4, 5\)"),
        (nn.SpatialFullConvolution(2, 1, 1, 1, padW=2), "leaves no output"),
    ],
    ids=repr,
)
def test_shape_error_names_the_layer(layer, message):
    with pytest.raises(ValueError, match=rf"Sequential\[0\] {type(layer).__name__}: .*{message}"):
        nn.Sequential(layer).forward(np.zeros((2, 4, 4)))
