"""The differentiable layers of Caffe's forks, against NumPy formulas and finite differences."""

import numpy as np
import pytest
from prototxt_writer import draw_normal, format_layer
from scipy.ndimage import map_coordinates

import nnmod as nn
from nnmod.caffe.files import StoredLayer, write_weights
from nnmod.caffe.graph import pack_blobs
from nnmod.core.metadata import get_metadata

X = draw_normal(2, 6, 4, 5)
GAIN = draw_normal(2, 6, 1, 1)
REFERENCE = draw_normal(2, 1, 3, 8)


def resize_bilinear(x, *size):
    axes = (np.linspace(0, old - 1, new) for old, new in zip(x.shape, (2, 6, *size), strict=True))
    return map_coordinates(x, np.meshgrid(*axes, indexing="ij"), order=1)


def normalize_channels(x, eps):
    axes = (0, 2, 3)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


SEGNET_FILLERS = "scale_filler { value: 2 } shift_filler { value: 1 }"
# The type, its options, its inputs, and the expected output.
CASES = [
    ("Permute", "permute_param { order: [0, 2, 3, 1] }", [X], X.transpose(0, 2, 3, 1)),
    ("Permute", "permute_param { order: [0, 3] }", [X], X.transpose(0, 3, 1, 2)),
    ("ShuffleChannel", "shuffle_channel_param { group: 2 }", [X], X[:, [0, 3, 1, 4, 2, 5]]),
    ("Axpy", "", [GAIN, X, X**2], GAIN * X + X**2),
    ("Axpy", "", [GAIN[..., 0, 0], X, X**2], GAIN * X + X**2),
    ("ReLU6", "", [5 * X], np.clip(5 * X, 0, 6)),
    ("Normalize", "", [X], X / np.sqrt((X**2).sum((1, 2, 3), keepdims=True))),
    (
        "Normalize",
        "norm_param { across_spatial: false channel_shared: false "
        "scale_filler { value: 3 } eps: 1 }",
        [X],
        3 * X / np.sqrt(1 + (X**2).sum(1, keepdims=True)),
    ),
    ("Interp", "interp_param { zoom_factor: 3 }", [X], resize_bilinear(X, 10, 13)),
    ("Interp", "interp_param { shrink_factor: 2 }", [X], resize_bilinear(X, 2, 3)),
    ("Interp", "interp_param { shrink_factor: 2 zoom_factor: 4 }", [X], resize_bilinear(X, 5, 9)),
    (
        "Interp",
        "interp_param { height: 5 width: 2 pad_end: -1 }",
        [X],
        resize_bilinear(X[..., :-1, :-1], 5, 2),
    ),
    ("Interp", "", [X, REFERENCE], resize_bilinear(X, 3, 8)),
    ("Upsample", "upsample_param { scale: 3 }", [X], X.repeat(3, 2).repeat(3, 3)),
    ("BN", f"bn_param {{ bn_mode: INFERENCE {SEGNET_FILLERS} }}", [X], 2 * X + 1),
    ("BN", f"bn_param {{ {SEGNET_FILLERS} }}", [X], 2 * normalize_channels(X, 1e-9) + 1),
    ("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }", [X], 0.75 * X),
    (
        "Pooling",
        "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }",
        [X],
        X[..., :4].reshape(2, 6, 2, 2, 2, 2).max((3, 5)),
    ),
    *(
        (name, "convolution_param { kernel_size: 1 weight_filler { value: 2 } }", [X], 2 * X)
        for name in ("ConvolutionDepthwise", "DepthwiseConvolution")
    ),
]


@pytest.mark.parametrize(
    ("layer_type", "options", "inputs", "expected"), CASES, ids=[case[0] for case in CASES]
)
def test_output_gradients_and_export(
    load_text, run_exported, layer_type, options, inputs, expected
):
    shapes = {name: array.shape for name, array in zip("abc", inputs, strict=False)}
    net = load_text(format_layer(layer_type, options, " ".join(shapes)), shapes)
    assert net.blobShapes["y"] == expected.shape
    assert get_metadata(net).replayable
    nn.save("net.h5", net)
    np.testing.assert_allclose(nn.load("net.h5").forward(pack_blobs(inputs)), expected, atol=1e-5)
    np.testing.assert_allclose(run_exported(net, inputs)[0], expected, atol=1e-5)
    assert_gradients_match(net.double(), [array.astype(np.float64) for array in inputs])


def assert_gradients_match(net, inputs):
    """Compare with a central difference along one direction in all inputs and parameters."""
    rng = np.random.default_rng(0)
    parameters, gradients = net.parameters()
    variables = [*inputs, *parameters]
    directions = [rng.normal(size=array.shape) for array in variables]
    grad_output = rng.normal(size=net.forward(pack_blobs(inputs)).shape)
    grad_input = net.backward(pack_blobs(inputs), grad_output)
    derivatives = [*(grad_input if len(inputs) > 1 else [grad_input]), *gradients]
    losses = []
    for step in (1e-6, -2e-6):
        for array, direction in zip(variables, directions, strict=True):
            array += step * direction
        losses.append((net.forward(pack_blobs(inputs)) * grad_output).sum())
    actual = sum(map(np.vdot, derivatives, directions))
    assert actual == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("options", ["upsample_h: 4 upsample_w: 5", "scale: 2 pad_out_w: true"])
def test_upsample_inverts_max_pooling(load_text, run_exported, options):
    text = format_layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "x", "p mask")
    text += format_layer("Upsample", f"upsample_param {{ {options} }}", "p mask")
    net = load_text(text, {"x": X.shape})
    windows = np.pad(X, [(0, 0)] * 3 + [(0, 1)], "edge").reshape(2, 6, 2, 2, 3, 2)
    maxima = windows.max((3, 5)).repeat(2, 2).repeat(2, 3)[..., :5]
    expected = np.where(maxima == X, X, 0)
    np.testing.assert_array_equal(net.forward(X), expected)
    np.testing.assert_array_equal(run_exported(net, [X])[0], expected)
    assert_gradients_match(net.double(), [X.astype(np.float64)])


def test_upsample_rejects_a_mask_outside_the_output(load_text):
    net = load_text(format_layer("Upsample", "", "x m"), {"x": (1, 1, 1, 1), "m": (1, 1, 1, 1)})
    with pytest.raises(ValueError, match=r"indices from 4.0 to 4.0, but the output has \(2, 2\)"):
        net.forward([np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 1), 4.0)])


MEAN, SCALE, BIAS = draw_normal(3, 6)
VARIANCE = np.arange(1, 7, dtype=np.float32)
RESERVED = np.full(1, 5, np.float32)


@pytest.mark.parametrize(
    ("layer_type", "options", "blobs"),
    [
        ("BN", "bn_param { frozen: true }", np.array([SCALE, BIAS, MEAN, VARIANCE])[:, None]),
        (
            "BatchNorm",
            "batch_norm_param { scale_bias: true }",
            [MEAN, VARIANCE, RESERVED, SCALE, BIAS],
        ),
        ("BatchNorm", "", [*np.reshape([SCALE, BIAS, MEAN, VARIANCE], (4, 1, 6, 1, 1)), RESERVED]),
    ],
    ids=["pspnet", "nvcaffe", "digits"],
)
def test_stored_statistics_are_used(load_text, run_exported, layer_type, options, blobs):
    write_weights("w.caffemodel", "", [StoredLayer("y", layer_type, [], list(blobs), [], [])])
    net = load_text(format_layer(layer_type, options), {"x": X.shape}, weights="w.caffemodel")
    expected = (X.transpose(0, 2, 3, 1) - MEAN) / np.sqrt(VARIANCE + 1e-5) * SCALE + BIAS
    for actual in (net.forward(X), run_exported(net, [X])[0]):
        np.testing.assert_allclose(actual.transpose(0, 2, 3, 1), expected, atol=1e-5)
    assert nn.learningRates(net).any() == (layer_type != "BN")


@pytest.mark.parametrize(
    ("layer_type", "options", "variance_index", "fraction"),
    [
        ("BN", "bn_param { slope_filler { value: 2 } momentum: 0.5 }", 3, 0.125 + 1 + 4.5),
        (
            "BatchNorm",
            "batch_norm_param { scale_filler { value: 2 } moving_average_fraction: 0.5 }",
            1,
            2 + 4.5,
        ),
    ],
)
def test_training_averages_the_biased_variance(
    load_text, layer_type, options, variance_index, fraction
):
    net = load_text(format_layer(layer_type, options), {"x": X.shape}, phase="TRAIN")
    for factor in (1, 2, 3):
        expected = 2 * normalize_channels(factor * X, 1e-5)
        np.testing.assert_allclose(net.forward(factor * X), expected, atol=1e-5)
    variance = net.params["y"][variance_index].ravel()
    np.testing.assert_allclose(variance, fraction * X.var((0, 2, 3)), rtol=1e-5)
    assert_gradients_match(net.double(), [X.astype(np.float64)])
