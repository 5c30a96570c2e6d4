"""Which statistics batch normalization uses, and when it updates the running ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnmod as nn
from nnmod.caffe.layers.normalization import BatchNorm
from nnmod.formats.matconvnet.modules import BatchOnlyNormalization
from nnmod.train import fit

IMAGES = np.random.default_rng(0).normal(5, 3, (2, 2, 3, 4)).astype(np.float32)
STATISTICS_AXES = (0, 2, 3)

BUILDERS = {
    "affine": lambda: nn.SpatialBatchNormalization(2),
    "no_parameters": lambda: nn.SpatialBatchNormalization(2, affine=False),
    "caffe": lambda: BatchNorm(2, 1e-5, 0.9, None),
    "caffe_batch_statistics": lambda: BatchNorm(2, 1e-5, 0.9, False),
}
parametrize_variants = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def standardize_channels(images):
    mean = images.mean(STATISTICS_AXES, keepdims=True)
    return (images - mean) / np.sqrt(images.var(STATISTICS_AXES, keepdims=True) + 1e-5)


def copy_buffers(layer):
    return np.concatenate([getattr(layer, name) for name in layer.bufferNames])


def apply_running_statistics(layer, images):
    mean = layer.running_mean[:, None, None]
    output = (images - mean) / np.sqrt(layer.running_var[:, None, None] + layer.eps)
    return output if layer.weight is None else output * layer.weight[:, None, None]


def test_one_image_uses_its_statistics_and_updates_running_statistics():
    image = IMAGES[:1]
    layer = nn.SpatialBatchNormalization(2, affine=False)
    assert_allclose(layer.forward(image), standardize_channels(image), atol=1e-5)
    assert_allclose(layer.running_mean, 0.1 * image.mean(STATISTICS_AXES), rtol=1e-5)
    assert_allclose(layer.running_var, 0.9 + 0.1 * image.var(STATISTICS_AXES, ddof=1), rtol=1e-5)
    assert_allclose(layer.backward(image, np.ones_like(image)), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("layer_class", "shape"),
    [(nn.BatchNormalization, (1, 2)), (nn.SpatialBatchNormalization, (1, 2, 1, 1))],
)
def test_one_value_per_feature_uses_and_keeps_running_statistics(layer_class, shape):
    layer = layer_class(2, eps=0, affine=False)
    layer.running_mean[:] = 1
    layer.running_var[:] = 4
    assert_array_equal(layer.forward(np.full(shape, 7.0)), np.full(shape, 3))
    assert_array_equal(copy_buffers(layer), [1, 1, 4, 4])


def test_empty_input_keeps_running_statistics():
    layer = nn.SpatialBatchNormalization(3)
    input = np.zeros((2, 3, 4, 0))
    assert layer.forward(input).shape == layer.backward(input, input).shape == input.shape
    assert_array_equal(copy_buffers(layer), [0, 0, 0, 1, 1, 1])
    assert not layer.gradWeight.any()


@parametrize_variants
@pytest.mark.parametrize("selector", ["model", "container", "layer"])
def test_frozen_layer_uses_and_keeps_running_statistics_until_unfrozen(build, selector):
    layer = build()
    model = nn.Sequential(nn.Sequential(layer), nn.Mul())
    layers = {"model": None, "container": model[0], "layer": layer}[selector]
    model.forward(IMAGES)
    buffers = copy_buffers(layer)

    nn.freeze(model, layers).training()
    model.forward(2 * IMAGES)
    assert_allclose(layer.output, apply_running_statistics(layer, 2 * IMAGES), atol=1e-4)
    assert_array_equal(copy_buffers(layer), buffers)

    nn.unfreeze(model, layers)
    model.forward(2 * IMAGES)
    assert (copy_buffers(layer) != buffers).all()


@parametrize_variants
def test_frozen_state_is_saved(build, tmp_path):
    nn.save(tmp_path / "layer.h5", nn.freeze(build()))
    layer = nn.load(tmp_path / "layer.h5")
    buffers = copy_buffers(layer)
    layer.training().forward(IMAGES)
    assert_array_equal(copy_buffers(layer), buffers)


def test_freezing_only_biases_keeps_batch_statistics():
    model = nn.Sequential(BUILDERS["no_parameters"](), BUILDERS["affine"]())
    nn.freeze(model, parameters="bias").forward(IMAGES)
    assert all((layer.running_var != 1).all() for layer in model)


def test_layer_without_stored_moments_always_uses_batch_statistics():
    layer = BatchOnlyNormalization(2)
    layer.weight[:] = 1
    nn.freeze(layer).evaluate()
    assert_allclose(layer.forward(IMAGES), standardize_channels(IMAGES), atol=1e-5)


def test_fit_computes_same_loss_in_training_and_validation_when_frozen():
    model = nn.Sequential(nn.BatchNormalization(4), nn.Linear(4, 3))
    nn.freeze(model, model[0])
    data = np.random.default_rng(0).normal(9, 5, (8, 4)), np.arange(8) % 3
    criterion = nn.CrossEntropyCriterion()
    history = fit(model, criterion, data, data, numEpochs=1, learningRate=0, verbose=0)
    assert history["train"][0]["objective"] == pytest.approx(history["val"][0]["objective"], 1e-5)
    assert not model[0].running_mean.any()
