"""Parsing a net's definition, selecting its layers, and reporting errors."""

import numpy as np
import pytest
from prototxt_writer import (
    draw_normal,
    format_convolution_param,
    format_inner_product,
    format_layer,
)

from nnmod import caffe


def test_stages_and_levels_select_layers(load_text):
    text = format_layer("TanH") + format_layer(
        "ReLU", 'include { stage: "a" min_level: 2 }', tops="z"
    )
    for options, outputs in [
        ({"stages": ["a"]}, "y"),
        ({"level": 2}, "y"),
        ({"stages": ["a"], "level": 3}, "yz"),
    ]:
        assert load_text(text, {"x": (1,)}, **options).outputs == list(outputs)


def test_unsupported_layers_are_listed_with_line_numbers(load_text):
    text = format_layer("Warp", "warp_param { linear: false }") + format_layer("ReLU", "", "y", "y")
    text += format_layer("Python", 'python_param { module: "os" layer: "Mine" }', "y", "z")
    with pytest.raises(ValueError, match=r"'Warp' \('y' at net.prototxt, line 2\), 'Mine'.*4"):
        load_text(text, {"x": (1, 2)})


@pytest.mark.parametrize(
    ("field", "type_text"), [("layer", '"FORK_A"'), ("layers", "FORK_A")], ids=["current", "v1"]
)
def test_each_unsupported_type_is_listed_once(load_text, field, type_text):
    line = f'{field} {{ name: "a" type: {type_text} bottom: "x" top: "x" a_param {{ b: C }} }}\n'
    expected = r"'FORK_A' \('a' at net.prototxt, line 2, and 29 more\), 'FORK_B' \(.*line 32\)\. "
    with pytest.raises(ValueError, match=expected):
        load_text(line * 30 + line.replace("_A", "_B"), {"x": (1, 2)})


def test_v1_syntax_has_the_types_of_forks(load_text):
    text = 'layers { name: "a" type: INTERP bottom: "x" top: "y" interp_param { zoom_factor: 2 } }'
    assert load_text(text, {"x": (1, 1, 2, 3)}).blobShapes["y"] == (1, 1, 3, 5)


def test_input_without_shape_takes_its_sizes_from_the_weights(load_text):
    text = format_layer("Convolution", format_convolution_param("kernel_size: 3"), tops="h")
    text += format_inner_product(4, bottoms="h")
    declared = load_text(text, {"x": (1, 5, 6, 7)})
    declared.save("net.caffemodel")
    x = draw_normal(2, 5, 6, 7)
    net = load_text('input: "x"\n' + text, weights="net.caffemodel")
    np.testing.assert_allclose(net.forward(x), declared.forward(x), atol=1e-5)
    with pytest.raises(ValueError, match=r"line 3: .*pass weights or input_shapes"):
        caffe.load_net("net.prototxt")
    assert caffe.load_net("net.prototxt", input_shapes={"x": x.shape}).blobShapes["y"] == (2, 4)
    with pytest.raises(ValueError, match=r"keys \['z'\], but the inputs are \['x'\]"):
        caffe.load_net("net.prototxt", input_shapes={"z": x.shape})


def test_net_that_ends_in_silence_returns_the_silenced_blob(load_text):
    text = format_layer("TanH") + format_layer("Silence", "", "y", "", "end")
    assert load_text(text, {"x": (1,)}).outputs == ["y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_layer("ReLU", "relu_param { slope: 1 }"), 'no field named "slope"'),
        (format_layer("ReLU", "relu_param { negative_slope: abc }"), "abc"),
        ('layer { name: "a" ', "Expected"),
        ("layer {" * 100, "braces"),
        (format_layer("ReLU", bottoms="xx"), "no earlier layer has the top 'xx'"),
        (format_layer("ReLU", tops="a b"), "takes 1 top"),
        (format_layer("ReLU").strip() + format_layer("TanH"), "already produced"),
        (format_layer("ReLU", "param { lr_mult: 1 }"), "1 `param` entries for 0 blobs"),
        (format_layer("ReLU", "include { } exclude { }"), "not both"),
        (format_layer("ReLU", "loss_weight: [1, 2]"), "loss_weight"),
        (format_layer("Convolution", format_convolution_param("kernel_size: 9")), "kernel spans"),
        (format_layer("Convolution", format_convolution_param("")), "kernel_size is missing"),
        (
            format_layer("Convolution", format_convolution_param("kernel_size: 1 group: 3")),
            "groups",
        ),
        (
            format_layer("Convolution", format_convolution_param("kernel_size: 1 stride: 0")),
            "positive stride",
        ),
        (
            format_layer("Convolution", format_convolution_param("kernel_size: 1 pad: 1000000")),
            "cannot have the shape",
        ),
        (format_inner_product(4_000_000_000), "cannot have the shape"),
        (format_inner_product(0), "num_output"),
        (format_layer("Pooling", "pooling_param { kernel_size: 2 pad: 2 }"), "pad must be less"),
        (format_layer("Scale", 'scale_param { filler { type: "normal" } }'), "no filler 'normal'"),
        (format_layer("Reshape", "reshape_param { shape { dim: 5 dim: -1 } }"), "cannot reshape"),
        (format_layer("Softmax", "softmax_param { axis: 4 }"), "no axis 4"),
        (format_layer("Slice", "", tops="a b c"), "size 2 into 3"),
        (format_layer("SoftmaxWithLoss", "", "x x"), "SigmoidCrossEntropyLoss"),
        (format_layer("Permute", "permute_param { order: [1, 1] }"), "distinct axes"),
        (format_layer("ShuffleChannel", "shuffle_channel_param { group: 3 }"), "must divide"),
        (format_layer("Interp"), "expected zoom_factor"),
        (format_layer("Interp", "interp_param { zoom_factor: 2 pad_beg: 1 }"), "pad_beg"),
        (format_layer("PriorBox", "", "x x"), "min_size"),
        (format_layer("PriorBox", "prior_box_param { min_size: 4 step_h: 2 }", "x x"), "step_w"),
        (
            format_layer("DetectionOutput", "detection_output_param { num_classes: 2 }", "x x x"),
            "4 priors",
        ),
        (format_layer("Proposal", "", "x x x"), "9 anchors"),
        (
            format_layer("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", "x x"),
            "K, 5",
        ),
        (format_layer("BN", "bn_param { bn_mode: LEARN frozen: true }"), "mixes"),
        (format_layer("Axpy", "", "x x x"), "N, C, 1, 1"),
        (format_layer("BatchNorm", "param { lr_mult: 1 }"), "statistics"),
    ],
)
def test_invalid_definition_reports_file_and_line(load_text, text, message):
    with pytest.raises(ValueError, match=rf"^net.prototxt, line 3: .*{message}"):
        load_text("# layer { 'not this one\n" + text, {"x": (1, 2, 4, 4)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "big5"])
def test_crlf_and_non_ascii_comments_are_accepted(tmp_path, encoding):
    text = '# 功能\n\ninput: "x" # 形\ninput_dim: [1, 1, 1, 2]\n' + format_layer("ReLU")
    (tmp_path / "net.prototxt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert caffe.load_net("net.prototxt").blobShapes["y"] == (1, 1, 1, 2)
    (tmp_path / "net.prototxt").write_text(text, encoding="utf-16")
    with pytest.raises(ValueError, match="UTF-16"):
        caffe.load_net("net.prototxt")
