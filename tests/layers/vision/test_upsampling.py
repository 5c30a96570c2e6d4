"""Upsampling, in cases that Torch7's reference data does not cover."""

import numpy as np
import pytest
from scipy import ndimage
from torch7_cases import assert_close

import nnmod as nn


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(("old", "new"), [((5, 4), (3, 9)), ((1, 3), (4, 1)), ((17, 3), (34, 6))])
def test_bilinear_upsampling_matches_scipy(old, new):
    x = draw_normal(2, *old)
    layer = nn.SpatialUpSamplingBilinear({"oheight": new[0], "owidth": new[1]})
    coordinates = np.meshgrid(*map(np.linspace, (0, 0), np.subtract(old, 1), new), indexing="ij")
    expected = [ndimage.map_coordinates(channel, coordinates, order=1) for channel in x]
    assert_close(layer.double().forward(x), np.array(expected), 1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.UpSampling(2, "cubic"), "mode must be"),
        (lambda: nn.SpatialUpSamplingBilinear({"height": 2, "owidth": 2}), "expected the keys"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.UpSampling(2), r"expected \(N, C, H, W\)"),
    ],
    ids=repr,
)
def test_shape_error_names_the_layer(layer, message):
    with pytest.raises(ValueError, match=rf"Sequential\[0\] {type(layer).__name__}: .*{message}"):
        nn.Sequential(layer).forward(np.zeros((2, 4, 4)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.SpatialUpSamplingNearest(2),
        lambda: nn.SpatialUpSamplingBilinear(2),
    ],
)
def test_image_of_zero_width_is_rejected(build):
    with pytest.raises(ValueError, match="empty image"):
        build().forward(np.zeros((2, 3, 4, 0)))
