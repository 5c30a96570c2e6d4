"""Pooling behaviour that is specific to Caffe."""

import numpy as np
import pytest
from prototxt_writer import format_layer

import nnmod as nn

LOWEST = np.finfo(np.float32).min


def test_second_top_holds_argmax_indices(load_text):
    net = load_text(
        format_layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", tops="y indices"),
        {"x": (1, 1, 2, 4)},
    )
    y, indices = net.forward(np.array([[[[1, 5, 0, 2], [3, 4, 7, 6]]]]))
    assert (y.ravel().tolist(), indices.ravel().tolist()) == ([5, 7], [1, 6])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("pool: MAX kernel_size: 1 stride: 2", [[1, 3, LOWEST], [9, 11, LOWEST]]),
        ("pool: AVE kernel_size: 1 stride: 2", [[1, 3, np.nan], [9, 11, np.nan]]),
        ("pool: AVE kernel_size: 1 stride: 5", [[1, 0], [0, 0]]),
        ("pool: AVE kernel_size: 2 stride: 3", [[3.5, 6], [np.nan, np.nan]]),
        ("pool: STOCHASTIC kernel_size: 1 stride: 2", [[1, 3, 0], [9, 11, 0]]),
        ("pool: MAX kernel_size: 1 stride: 2 round_mode: FLOOR", [[1, 3], [9, 11]]),
        ("pool: MAX kernel_size: 2 stride: 3 pad_h: 0 pad_w: 1", [[5, 8]]),
    ],
)
def test_window_outside_the_image_matches_caffe(load_text, options, expected):
    onnxruntime = pytest.importorskip("onnxruntime")
    x = np.arange(1, 13, dtype=np.float32).reshape(1, 1, 3, 4)
    net = load_text(format_layer("Pooling", f"pooling_param {{ {options} }}"), {"x": x.shape})
    nn.exportONNX(net, "net.onnx", x.shape)
    for y in (net.forward(x), *onnxruntime.InferenceSession("net.onnx").run(None, {"x": x})):
        np.testing.assert_allclose(y[0, 0], expected, rtol=1e-6)
        assert y.shape == net.blobShapes["y"]
    window_count = np.count_nonzero(np.array(expected) > 0)
    assert net.backward(x, np.ones_like(y)).sum() == pytest.approx(window_count)


def test_stochastic_pooling_samples_proportionally(load_text):
    text = format_layer("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }")
    net = load_text(text, {"x": (1, 1, 2, 2)}, phase="TRAIN")
    x = np.tile([[0.0, 1], [3, 4]], (4000, 1, 1, 1))
    frequencies = np.bincount(net.forward(x).ravel().astype(int)) / 4000
    np.testing.assert_allclose(frequencies, np.array([0, 1, 0, 3, 4]) / 8, atol=0.03)
    assert net.evaluate().forward(x[:1]).item() == pytest.approx(26 / 8)
    assert nn.Jacobian.testJacobian(net, x[:1] + 1) < 1e-6
