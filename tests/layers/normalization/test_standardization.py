"""LayerNorm, RMSNorm, GroupNorm and InstanceNorm against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnmod as nn

IMAGES = np.random.default_rng(0).normal(size=(3, 4, 4, 5))


def standardize_groups(batch, group_count):
    groups = batch.astype(np.float64).reshape(len(batch), group_count, -1)
    deviations = groups - groups.mean(2, keepdims=True)
    return (deviations / np.sqrt(groups.var(2, keepdims=True) + 1e-5)).reshape(batch.shape)


@pytest.mark.parametrize(
    ("module", "group_count"),
    [(nn.GroupNorm(2, 4), 2), (nn.InstanceNorm(4), 4), (nn.LayerNorm((4, 4, 5)), 1)],
    ids=repr,
)
@pytest.mark.parametrize(("offset", "tolerance"), [(0, 1e-5), (1e4, 2e-3)])
def test_variance_is_accurate_for_any_mean(module, group_count, offset, tolerance):
    images = (IMAGES + offset).astype(np.float32)
    assert_allclose(module.forward(images), standardize_groups(images, group_count), 0, tolerance)


def test_rms_norm_keeps_the_mean():
    expected = IMAGES / np.sqrt((IMAGES**2).mean(-1, keepdims=True) + 1e-6)
    assert_allclose(nn.RMSNorm(5).forward(IMAGES), expected, 0, 1e-5)


def test_group_norm_takes_vectors():
    vectors = IMAGES[:, :, 0, 0]
    module = nn.GroupNorm(1, 4).double()
    assert_allclose(module.forward(vectors), standardize_groups(vectors, 1))
    assert_allclose(module.forward(vectors[0]), standardize_groups(vectors, 1)[0])
    assert nn.Jacobian.testJacobianParameters(module, vectors[0]) < 1e-6


def test_single_image_as_high_as_its_channel_count_follows_the_convolution():
    model = nn.Sequential(nn.SpatialConvolution(4, 4, 1, 1), nn.ReLU(), nn.GroupNorm(2, 4))
    assert_allclose(model.forward(IMAGES[1]), model.forward(IMAGES)[1], 0, 1e-5)


@pytest.mark.parametrize("group_count", [2, 4])
def test_channels_last_input_gives_the_same_results_in_its_order(group_count):
    images = np.ascontiguousarray(IMAGES.transpose(0, 2, 3, 1), np.float32).transpose(0, 3, 1, 2)
    module = nn.GroupNorm(group_count, 4)
    module.forward(IMAGES)
    expected_gradient = module.backward(IMAGES, np.cos(IMAGES))
    output = module.updateOutput(images)
    assert output.strides == images.strides
    assert_allclose(output, standardize_groups(images, group_count), 0, 1e-5)
    assert_allclose(module.updateGradInput(images, np.cos(images)), expected_gradient, 0, 1e-5)


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda: nn.GroupNorm(3, 4), (), "numChannels=4 must be divisible by numGroups=3"),
        (lambda: nn.LayerNorm(0), (), "size"),
        (lambda: nn.LayerNorm((2, 3)), (3, 2), r"expected \(..., 2, 3\), got \(3, 2\)"),
        (lambda: nn.GroupNorm(2, 4), (2, 3, 4), r"expected \(N, 4, ...\) or \(4, ...\)"),
        (lambda: nn.InstanceNorm(4), (2, 4), r"expected \(N, 4, L, ...\)"),
    ],
)
def test_error_names_the_invalid_value(build, shape, message):
    with pytest.raises(ValueError, match=message):
        build().forward(np.zeros(shape))
