"""Pooling variants, in cases that Torch7's reference data does not cover."""

import numpy as np
import pytest
from graphs import count_callbacks, get_latest_graph
from torch7_cases import assert_close

import nnmod as nn


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3])
def test_lp_pooling_of_zeros_is_finite(p):
    pooling = nn.SpatialLPPooling(1, p, 2, 1)
    x = np.array([[[0, 0, 0, 2.0]]])
    assert_close(pooling.forward(x), np.array([[[0, 2]]]), 1e-6)
    expected = [1, 1, 1, 1] if p == 1 else [0, 0, 0, 1]
    assert_close(pooling.backward(x, np.ones((1, 1, 2))), np.array([[expected]]), 1e-6)


def test_dilated_volumetric_pooling_with_padding_and_ceil_mode():
    x = draw_normal(1, 6, 5, 8)
    layer = nn.VolumetricDilatedMaxPooling(*[2] * 6, *[1] * 3, *[2] * 3)
    padded = np.pad(x[0], (1, 2), constant_values=-np.inf)
    expected = np.zeros((4, 3, 5))
    for t, i, j in np.ndindex(expected.shape):
        expected[t, i, j] = padded[2 * t :: 2, 2 * i :: 2, 2 * j :: 2][:2, :2, :2].max()
    assert_close(layer.ceil().double().forward(x), expected[None], 0)


def test_fractional_pooling_axis_order_is_time_height_width():
    x = np.arange(4 * 6 * 10.0).reshape(1, 4, 6, 10)
    output = nn.VolumetricFractionalMaxPooling(2, 4, 3, 0.5, 0.5, 0.5).forward(x)
    assert output.shape == (1, 2, 3, 5)
    assert (output[0, 0, 0, 0], output[0, -1, -1, -1]) == (x[0, 1, 2, 3], x.max())


def test_fractional_windows_vary_by_channel_and_call_until_fixed():
    nn.manualSeed(0)
    layer = nn.SpatialFractionalMaxPooling(2, 2, 7, 7)
    x = np.tile(draw_normal(11, 11), (8, 1, 1))
    first = layer.forward(x)
    second = layer.forward(x)
    assert (first != first[0]).any() and (first != second).any()
    assert (layer.fixPoolingRegions().forward(x) == second).all()


def test_k_max_pooling_keeps_nan_and_temporal_order():
    output = nn.TemporalDynamicKMaxPooling(3).forward(np.array([[2, 1, np.nan, 0, 5, 2]]).T)
    np.testing.assert_array_equal(output[:, 0], [2, np.nan, 5])


def test_unpooling_reads_indices_of_pooling_in_another_model():
    pooling = nn.SpatialMaxPooling(2, 2)
    encoder = nn.Sequential(pooling)
    decoder = nn.Sequential(nn.SpatialMaxUnpooling(pooling))
    for shape, corner in [((1, 2, 2), 0), ((1, 3, 3), 1), ((1, 2, 2), 1), ((1, 3, 3), 0)]:
        x = np.zeros(shape)
        x[0, corner, corner] = 3
        assert_close(decoder.forward(encoder.forward(x)), x, 0)


def test_unpooling_after_its_pooling_is_traced_without_callbacks():
    pooling = nn.SpatialMaxPooling(2, 2)
    model = nn.Sequential(nn.ReLU(), pooling, nn.SpatialMaxUnpooling(pooling))
    for corner in (0, 1, 0, 1):
        x = np.zeros((1, 2, 2))
        x[0, corner, corner] = 3
        assert_close(model.forward(x), x, 0)
    assert count_callbacks(get_latest_graph(model)) == 0


def test_closure_through_unpooling_matches_forward_and_backward():
    pooling = nn.SpatialMaxPooling(2, 2)
    model = nn.Sequential(nn.SpatialConvolution(1, 2, 3, 3), nn.ReLU(), pooling)
    model.add(nn.SpatialMaxUnpooling(pooling)).add(nn.SpatialFullConvolution(2, 1, 3, 3)).double()
    parameters, gradient = model.getParameters()
    criterion = nn.MSECriterion()
    for x in draw_normal(2, 3, 1, 6, 6):
        actual = nn.closure(model, criterion, x, x)(parameters)[1].copy()
        gradient.fill(0)
        model.backward(x, criterion.backward(model.forward(x), x))
        assert_close(actual, gradient, 1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.SpatialLPPooling(1, 0, 2, 2), "pnorm must be positive"),
        (lambda: nn.SpatialFractionalMaxPooling(2, 2, 0.5, 3), "all as ratios"),
        (lambda: nn.SpatialMaxUnpooling(nn.SpatialMaxPooling(3, 3, 2, 2)), "must equal its window"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.SpatialLPPooling(3, 2, 2, 2), r"expected \(N, 3, H, W\)"),
        (nn.SpatialFractionalMaxPooling(2, 2, 4, 2), "along W must be from 1 to 3"),
        (nn.TemporalDynamicKMaxPooling(5), "at least minK=5 frames, got 4"),
    ],
    ids=repr,
)
def test_shape_error_names_the_layer(layer, message):
    with pytest.raises(ValueError, match=rf"Sequential\[0\] {type(layer).__name__}: .*{message}"):
        nn.Sequential(layer).forward(np.zeros((2, 4, 4)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.SpatialMaxPooling(2, 2, 2, 2, 1, 1),
        lambda: nn.SpatialAveragePooling(2, 2, 2, 2, 1, 1),
    ],
)
def test_image_of_zero_width_is_rejected(build):
    with pytest.raises(ValueError, match="empty image"):
        build().forward(np.zeros((2, 3, 4, 0)))
