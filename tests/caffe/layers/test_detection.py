"""Detection and region layers, against hand calculations, scalar loops and ONNX Runtime."""

import math

import numpy as np
import onnx
import pytest
from prototxt_writer import draw_normal, format_inner_product, format_layer

import nnmod as nn
from nnmod.core.cache import get_cache

IMAGES = draw_normal(2, 8, 9, 11)
REGIONS = np.array([[1, 2, 3, 17, 12], [0, 4.6, 0, 5, 30], [0, 40, 40, 50, 50]], np.float32)


def compute_priors(load_text, options):
    shapes = {"x": (1, 1, 1, 2), "image": (1, 3, 10, 20)}
    net = load_text(format_layer("PriorBox", f"prior_box_param {{ {options} }}", "x image"), shapes)
    output = net.forward([np.zeros(shape) for shape in shapes.values()])
    assert output.shape == net.blobShapes["y"]
    boxes, variances = output.reshape(2, -1, 4)
    return boxes * (20, 10, 20, 10), variances


def test_prior_order_is_min_max_then_ratios(load_text):
    options = "min_size: 2 max_size: 8 aspect_ratio: [4, 0.25, 1] variance: [1, 2, 3, 4]"
    boxes, variances = compute_priors(load_text, options)
    first_cell = np.array([[4, 4, 6, 6], [3, 3, 7, 7], [3, 4.5, 7, 5.5], [4.5, 3, 5.5, 7]])
    np.testing.assert_allclose(boxes, [*first_cell, *first_cell + np.tile((10, 0), 2)], atol=1e-5)
    assert variances.tolist() == [[1, 2, 3, 4]] * 8


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("min_size: 4 step_w: 6 step_h: 3 offset: 0 clip: true", [[0, 0, 2, 2], [4, 0, 8, 2]]),
        ("min_size: 4 img_size: 40", [[4, 4.5, 6, 5.5], [14, 4.5, 16, 5.5]]),
        ("width: 2 height: 4 offset_w: 0.1 offset_h: 0.3", [[0, 1, 2, 5], [10, 1, 12, 5]]),
    ],
)
def test_prior_options(load_text, options, expected):
    np.testing.assert_allclose(compute_priors(load_text, options)[0], expected, atol=1e-5)


def load_detector(load_text, options, offset_count=12, prior_count=3, class_count=3):
    shapes = {
        "o": (1, offset_count),
        "s": (1, prior_count * class_count),
        "p": (1, 2, 4 * prior_count),
    }
    options = f"detection_output_param {{ num_classes: {class_count} {options} }}"
    return load_text(format_layer("DetectionOutput", options, "o s p"), shapes)


def create_priors(boxes, variance=1.0):
    return np.stack(np.broadcast_arrays(boxes, variance)).reshape(1, 2, -1).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("code_type: CORNER", [0.5, 0, 2, 4 + math.log(2)]),
        ("code_type: CORNER_SIZE", [1, 0, 2, 4 + 4 * math.log(2)]),
        ("code_type: CENTER_SIZE", [1, -2, 3, 6]),
        ("code_type: CENTER_SIZE clip: true", [1, 0, 1, 1]),
        ("code_type: CENTER_SIZE variance_encoded_in_target: true", [2, -6, 4, 10]),
        ("code_type: CENTER_SIZE normalized_bbox: false", [1.5, -2.5, 4.5, 7.5]),
    ],
)
def test_box_codings(load_text, run_exported, options, expected):
    net = load_detector(load_text, options, 4, 1, 2)
    offsets = np.array([[1, 0, 0, 2 * math.log(2)]], np.float32)
    inputs = [offsets, np.array([[0.25, 0.75]], np.float32), create_priors([0, 0, 2, 4], 0.5)]
    for actual in (net.forward(inputs), run_exported(net, inputs)[0]):
        np.testing.assert_allclose(actual, [[[[0, 1, 0.75, *expected]]]], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [(1, 0.9), (1, 0.3), (2, 0.7), (2, 0.2)]),
        ("keep_top_k: 3", [(1, 0.9), (1, 0.3), (2, 0.7)]),
        ("confidence_threshold: 0.3", [(1, 0.9), (2, 0.7)]),
        ("nms_param { top_k: 2 }", [(1, 0.9), (2, 0.7), (2, 0.2)]),
        (
            "nms_param { nms_threshold: 0.7 } background_label_id: 2 confidence_threshold: 0.4",
            [(0, 0.5), (1, 0.9), (1, 0.8)],
        ),
        ("background_label_id: -1", [(0, 0.5), (0, 0), (1, 0.9), (1, 0.3), (2, 0.7), (2, 0.2)]),
        ("confidence_threshold: 0.95", []),
    ],
)
def test_suppression_and_limits(load_text, run_exported, options, expected):
    net = load_detector(load_text, options)
    scores = np.array([[0.5, 0.9, 0.1, 0, 0.8, 0.7, 0, 0.3, 0.2]], np.float32)
    priors = create_priors(
        [[0, 0, 4, 1], [1, 0, 5, 1], [6, 0, 7, 1]]
    )  # the first two overlap by 0.6
    inputs = [np.zeros((1, 12), np.float32), scores, priors]
    for actual in (net.forward(inputs), run_exported(net, inputs)[0]):
        assert actual.shape == (1, 1, len(expected), 7)
        np.testing.assert_allclose(actual[0, 0, :, 1:3], np.reshape(expected, (-1, 2)), atol=1e-6)


def format_ssd(options):
    text = format_layer("Pooling", "pooling_param { pool: AVE kernel_size: 4 stride: 4 }", tops="f")
    text += format_layer("PriorBox", "prior_box_param { min_size: [5, 7] }", "f x", "priors")
    text += format_inner_product(32 if "share_location" not in options else 96, tops="offsets")
    text += format_inner_product(24, tops="scores")
    options = f"num_classes: 3 code_type: CENTER_SIZE confidence_threshold: 0.2 {options}"
    options = f"detection_output_param {{ {options} }}"
    return text + format_layer("DetectionOutput", options, "offsets scores priors")


@pytest.mark.parametrize(
    "options", ["keep_top_k: 4", "share_location: false nms_param { top_k: 5 }"]
)
def test_exported_detector_takes_any_batch(load_text, run_exported, options):
    net = load_text(format_ssd(options), {"x": (1, 2, 8, 8)})
    images = draw_normal(5, 2, 8, 8) * np.float32([1, 0, 1, 1, 1])[:, None, None, None]
    expected = net.forward(images)
    assert set(expected[0, 0, :, 0]) == {0, 2, 3, 4}
    np.testing.assert_allclose(run_exported(net, [images], [(1, 2, 8, 8)])[0], expected, atol=1e-5)
    assert onnx.load("net.onnx").graph.output[0].type.tensor_type.shape.dim[2].dim_param


def test_detection_count_does_not_cause_tracing(load_text):
    net = load_text(format_ssd(""), {"x": (1, 2, 8, 8)})
    nn.save("net.h5", net)
    images = draw_normal(12, 1, 2, 8, 8)
    outputs = list(map(net.forward, images))
    assert len({output.shape for output in outputs}) > 2
    assert get_cache(net._get_plan(None)._compiled).counts.trace_count == 1
    assert not net.backward(images[-1], outputs[-1]).any()
    np.testing.assert_allclose(nn.load("net.h5").forward(images[0]), outputs[0])
    np.testing.assert_allclose(nn.Sequential(net).forward(images[0]), outputs[0], atol=1e-6)


PYTHON_PROPOSAL = """python_param { module: "rpn.proposal_layer" layer: "ProposalLayer"
    param_str: "'feat_stride': 8 \\n'scales': !!python/tuple [1]\\n'ratios': [0.5]" }"""
PROPOSAL_SHAPES = {"s": (1, 2, 1, 4), "o": (1, 4, 1, 4), "info": (1, 3)}


@pytest.mark.parametrize(
    ("layer_type", "options"),
    [
        ("Proposal", "proposal_param { feat_stride: 8 scale: 1 ratio: 0.5 }"),
        ("Python", PYTHON_PROPOSAL),
    ],
)
def test_proposals_are_clipped_filtered_and_suppressed(load_text, layer_type, options):
    net = load_text(format_layer(layer_type, options, "s o info", "y scores"), PROPOSAL_SHAPES)
    scores = np.array([0, 0, 0, 0, 0.5, 0.75, 0.625, 1]).reshape(1, 2, 1, 4)
    offsets = np.zeros((1, 4, 1, 4))
    offsets[0, 0, 0, 2] = -7 / 23  # one pixel beside the second anchor; anchors are 23 x 12
    offsets[0, 3, 0, 3] = -2  # too low
    regions, actual_scores = net.forward([scores, offsets, np.array([[14, 100, 0.5]])])
    np.testing.assert_allclose(regions, [[0, 4.5, 2, 27.5, 13], [0, 0, 2, 19.5, 13]], atol=1e-5)
    assert actual_scores.tolist() == [[0.75], [0.5]]


def test_net_without_proposals_returns_no_rows(load_text):
    text = format_layer("Python", PYTHON_PROPOSAL, "s o info", "regions")
    text += format_layer(
        "ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 2 }", "o regions", "x"
    )
    text += format_inner_product(3, tops="h") + format_layer("Softmax", "", "h")
    net = load_text(text, PROPOSAL_SHAPES)
    assert net.forward([np.ones(shape) for shape in PROPOSAL_SHAPES.values()]).shape == (0, 3)


def pool_position_sensitive(images, region):
    """One region in 2 x 2 bins at the scale 0.5."""
    start = np.round(region[2:0:-1]) / 2
    bin_size = ((np.round(region[:2:-1]) + 1) / 2 - start) / 2
    output = np.zeros((2, 2, 2))
    for channel, row, column in np.ndindex(output.shape):
        top, left = np.floor(start + bin_size * (row, column)).astype(int)
        bottom, right = np.ceil(start + bin_size * (row + 1, column + 1)).astype(int)
        window = images[int(region[0]), 4 * channel + 2 * row + column, top:bottom, left:right]
        output[channel, row, column] = window.mean() if window.size else 0
    return output


@pytest.mark.parametrize("region_shape", [(3, 5), (3, 5, 1, 1)])
def test_position_sensitive_pooling(load_text, run_exported, region_shape):
    options = "psroi_pooling_param { spatial_scale: 0.5 output_dim: 2 group_size: 2 }"
    net = load_text(
        format_layer("PSROIPooling", options, "x r"), {"x": IMAGES.shape, "r": region_shape}
    )
    inputs = [IMAGES, REGIONS.reshape(region_shape)]
    expected = np.array([pool_position_sensitive(IMAGES, region) for region in REGIONS])
    np.testing.assert_allclose(net.forward(inputs), expected, atol=1e-6)
    np.testing.assert_allclose(run_exported(net, inputs)[0], expected, atol=1e-6)
    grad_output = draw_normal(*expected.shape)
    gradient = net.backward(inputs, grad_output)[0]
    direction = np.cos(IMAGES)  # the layer is linear in the images
    slope = np.vdot(net.forward([direction, inputs[1]]), grad_output)
    assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-4)


def test_roi_pooling_rounds_as_onnx_runtime_does(load_text, run_exported):
    images = draw_normal(1, 2, 70, 70)
    regions = np.array([[0, -5, 3, 2 * size, 2 * size + 3] for size in range(70)], np.float32)
    options = "roi_pooling_param { pooled_h: 7 pooled_w: 6 spatial_scale: 0.5 }"
    net = load_text(format_layer("ROIPooling", options, "x r"), {"x": images.shape, "r": (1, 5)})
    output = net.forward([images, regions])
    np.testing.assert_array_equal(
        output, run_exported(net, [images, regions], dynamicBatch=False)[0]
    )
    gradient = net.backward([images, regions], np.ones_like(output))[0]
    assert np.vdot(gradient, images) == pytest.approx(output.sum(), rel=1e-4)
