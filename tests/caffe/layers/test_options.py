"""Layer options that the reference values from Caffe do not cover."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prototxt_writer import draw_normal, format_convolution_param, format_layer

import nnmod as nn
import optim
from nnmod.caffe import registry

OPTION_CASES = [
    (
        "Convolution",
        format_convolution_param("kernel_size: 2 axis: 2"),
        [(2, 3, 2, 4, 3)],
        (2, 3, 2, 3, 2),
    ),
    ("Convolution", format_convolution_param("kernel_size: 2 axis: 0"), [(2, 4, 3)], (2, 3, 2)),
    (
        "Convolution",
        format_convolution_param("kernel_size: 2 dilation: [2, 1] group: 2"),
        [(1, 2, 4, 3)],
        (1, 2, 2, 2),
    ),
    ("Deconvolution", format_convolution_param("kernel_size: 3 stride: 2"), [(2, 3, 4)], (2, 2, 9)),
    (
        "Deconvolution",
        format_convolution_param("kernel_size: 2 dilation: 2"),
        [(1, 1, 2, 2, 2)],
        (1, 2, 4, 4, 4),
    ),
    ("Im2col", "convolution_param { kernel_size: 2 pad: 1 dilation: 2 }", [(2, 2, 3)], (2, 4, 3)),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 3 pad: 2 }", [(1, 2, 3, 4)], (1, 2, 5, 6)),
    ("SPP", "spp_param { pyramid_height: 1 }", [(2, 2, 3, 4)], (2, 2, 1, 1)),
    ("InnerProduct", "inner_product_param { num_output: 2 axis: 0 }", [(2, 3)], (2,)),
    ("Scale", "scale_param { axis: -1 bias_term: true }", [(2, 3, 4), (4,)], (2, 3, 4)),
    ("Scale", "", [(2, 3), ()], (2, 3)),
    ("Bias", "bias_param { axis: 0 num_axes: -1 }", [(2, 3)], (2, 3)),
    ("Bias", "", [(2, 3), (3,)], (2, 3)),
    ("Scale", "scale_param { axis: 0 }", [(2, 3), (2, 3)], (2, 3)),
    ("PReLU", "", [(2, 3, 4)], (2, 3, 4)),
    ("MVN", "mvn_param { eps: 0.3 }", [(2, 3, 4)], (2, 3, 4)),
    ("BatchNorm", "batch_norm_param { use_global_stats: false }", [(5,)], (5,)),
    ("BatchNorm", "batch_norm_param { use_global_stats: false }", [(1, 2, 5)], (1, 2, 5)),
    ("Softmax", "", [(2, 3, 4)], (2, 3, 4)),
    ("Reshape", "reshape_param { shape { dim: 1 } axis: -1 num_axes: 0 }", [(2, 3)], (2, 3, 1)),
    ("Reshape", "reshape_param { shape { dim: 0 dim: -1 } }", [(1, 3, 2)], (1, 6)),
    ("Flatten", "flatten_param { axis: 0 }", [(2, 3)], (6,)),
    ("Tile", "tile_param { axis: -1 tiles: 3 }", [(2, 3)], (2, 9)),
    ("Reduction", "reduction_param { operation: MEAN }", [(3,)], ()),
    ("Reduction", "reduction_param { axis: 1 }", [(1, 3)], (1,)),
    ("Power", "power_param { power: 3 shift: -1 }", [(2, 3)], (2, 3)),
]


@pytest.mark.parametrize(("layer_type", "options", "bottoms", "top"), OPTION_CASES)
def test_output_shape_and_gradients(load_text, layer_type, options, bottoms, top):
    inputs = {f"x{index}": shape for index, shape in enumerate(bottoms)}
    net = load_text(format_layer(layer_type, options, " ".join(inputs)), inputs)
    values = [draw_normal(*shape) + index for index, shape in enumerate(bottoms)]
    values = [np.asarray(value) for value in values] if len(values) > 1 else values[0]
    assert net.blobShapes["y"] == net.forward(values).shape == top
    assert nn.Jacobian.testJacobian(net, values) < 1e-6
    assert nn.Jacobian.testJacobianParameters(net, values) < 1e-6


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(OPTION_CASES), st.data())
def test_mutated_definition_builds_or_raises_value_error(load_text, case, data):
    layer_type, options, bottoms, _ = case
    inputs = {f"x{index}": shape for index, shape in enumerate(bottoms)}
    layer_type = data.draw(st.sampled_from([layer_type, layer_type, *sorted(registry.LAYER_TYPES)]))
    words = format_layer(layer_type, options, " ".join(inputs)).split()
    replacements = st.sampled_from(
        ["0", "-1", "7", "99999999999", "}", "{", '"', "nan", "", "axis: 3"]
    )
    if data.draw(st.booleans()):
        words[data.draw(st.integers(0, len(words) - 1))] = data.draw(replacements)
    try:
        assert load_text(" ".join(words), inputs).outputs
    except ValueError as error:
        assert "net.prototxt" in str(error)


@pytest.mark.parametrize(("layer_type", "states"), [("LSTM", "h c"), ("RNN", "h")])
def test_gradient_of_exposed_recurrent_state(load_text, layer_type, states):
    options = (
        'recurrent_param { num_output: 2 expose_hidden: true weight_filler { type: "gaussian" } }'
    )
    inputs = {"x": (3, 2, 2), "cont": (3, 2), **dict.fromkeys(states.split(), (1, 2, 2))}
    net = load_text(
        format_layer(layer_type, options, " ".join(inputs), f"y {states}", "loop"), inputs
    ).double()
    values = [draw_normal(*shape).astype(float) for shape in inputs.values()]
    values[1] = np.array([[1.0, 0], [1, 1], [0, 1]])

    def feval(state):
        outputs = net.forward([*values[:-1], state])
        return sum((y**2).sum() / 2 for y in outputs), net.backward(None, outputs)[-1]

    assert optim.checkgrad(feval, values[-1])[0] < 1e-6


def test_convolution_shares_weights_between_bottoms(load_text):
    net = load_text(
        format_layer(
            "Convolution", format_convolution_param("kernel_size: 1"), "a b", "p q", "conv"
        ),
        dict.fromkeys("ab", (1, 1, 2, 2)),
    )
    x = draw_normal(1, 1, 2, 2)
    weight = net.params["conv"][0].reshape(1, 2, 1, 1)
    np.testing.assert_allclose(net.forward([x, 2 * x]), [weight * x, 2 * weight * x], rtol=1e-6)
    assert net.getParameters()[0].size == 4


@pytest.mark.parametrize(
    ("layer_type", "options", "x", "in_training", "in_test"),
    [
        ("Dropout", "", [1, 1], {0, 2}, {1}),
        ("BatchNorm", "batch_norm_param { eps: 1e-12 }", [0, 2], {-1, 1}, {0, 2e6}),
        ("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }", [3, 6], {3, 6}, {5}),
    ],
)
def test_layer_phase_overrides_net_phase(load_text, layer_type, options, x, in_training, in_test):
    x = np.tile(np.float32(x), (100, 1, 2, 1))
    for layer_phase, phase, expected in [
        ("TRAIN", "TEST", in_training),
        ("TEST", "TRAIN", in_test),
    ]:
        net = load_text(
            format_layer(layer_type, f"{options} phase: {layer_phase}"), {"x": x.shape}, phase=phase
        )
        np.testing.assert_allclose(np.unique(net.forward(x)), sorted(expected), rtol=1e-5)


def test_options_that_caffe_ignores_are_accepted(load_text, capsys):
    text = format_layer("BatchNorm", "param { lr_mult: 1 } " * 3)
    text += format_layer("EuclideanLoss", "loss_param { normalize: true }", "y x", "loss")
    net = load_text(text, {"x": (2, 1)}, phase="TRAIN")
    assert net.forward(np.array([[0.0], [4.0]])) == pytest.approx((1 + 9) / 4, 1e-4)
    assert "EuclideanLoss ignores loss_param" in capsys.readouterr().err


def test_softmax_axis_does_not_depend_on_the_preceding_layer(load_text):
    text = format_layer(
        "InnerProduct",
        'inner_product_param { num_output: 3 axis: 3 weight_filler { type: "xavier" } }',
    )
    net = load_text(text + format_layer("Softmax", "", "y", "p"), {"x": (1, 2, 1, 2)})
    np.testing.assert_allclose(net.forward(draw_normal(1, 2, 1, 2)).sum(axis=1), 1, rtol=1e-6)
    assert str(net.layers["p"]) == "nn.SoftMax"
