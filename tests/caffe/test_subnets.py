"""Running, loading and exporting a part of a net."""

import numpy as np
import pytest
from prototxt_writer import draw_normal, format_inner_product, format_layer

import nnmod as nn

TRUNK = (
    format_inner_product(4, tops="h", name="fc")
    + format_layer("TanH", "", "h", "h", "tanh")
    + format_layer("Dropout", "", "h", "d", "drop")
    + format_layer("Eltwise", "", "h d", "s", "sum")
)
HEAD = format_layer("SoftmaxWithLoss", "", "s label", "loss")
INPUTS = {"x": (2, 3), "label": (2,)}
X = draw_normal(2, 3)
LABELS = np.array([0, 3], np.float32)


def compute_linear(net):
    weight, bias = net.params["fc"]
    return X @ weight.T + bias


def test_forward_ends_before_an_in_place_layer(load_text):
    net = load_text(TRUNK + HEAD, INPUTS).double()
    loss = net.forward([X, LABELS])
    for _ in range(2):
        np.testing.assert_allclose(net.forward([X, LABELS], end="fc"), compute_linear(net))
        np.testing.assert_allclose(net.blobs["h"], compute_linear(net))
        assert not net.blobs["s"].any()
        net.getParameters()[0][:] *= -1
    assert net.forward([X, LABELS]) == pytest.approx(loss)
    assert net.clone().forward([X, LABELS], end="s").dtype == np.float64


@pytest.mark.parametrize("end", [None, "sum"])
def test_backward_from_inner_layer_uses_the_latest_dropout_mask(load_text, end):
    net = load_text(TRUNK + HEAD, INPUTS, phase="TRAIN")
    for _ in range(2):
        net.zeroGradParameters()
        net.forward([X, LABELS], end=end)
        hidden = np.tanh(compute_linear(net))
        expected = (1 + 2 * (net.blobs["d"] != 0)) * (1 - hidden**2)
        gradient, label_gradient = net.backward([X, LABELS], np.ones((2, 4)), start="sum")
        np.testing.assert_allclose(gradient, expected @ net.params["fc"][0], atol=1e-5)
        np.testing.assert_allclose(net.grads["fc"][0], expected.T @ X, atol=1e-5)
        assert label_gradient.tolist() == [0, 0]


def test_invalid_start_and_end_are_rejected(load_text):
    net = load_text(TRUNK, {"x": (2, 3)})
    with pytest.raises(ValueError, match=r"end: 'tan' is neither.*tanh"):
        net.forward(X, end="tan")
    net.forward(X, end="tanh")
    with pytest.raises(ValueError, match="ended before the layer 'sum'"):
        net.backward(X, np.ones((2, 4)), start="sum")
    with pytest.raises(ValueError, match="needs gradOutput"):
        net.backward(X)
    with pytest.raises(ValueError, match=r"shape \(2, 3\), expected \(2, 4\)"):
        net.backward(X, X)
    net.replace(lambda module: nn.ReLU() if isinstance(module, nn.Tanh) else module)
    with pytest.raises(ValueError, match="end needs the layers of the prototxt"):
        net.forward(X, end="sum")


def test_outputs_build_only_the_needed_layers(load_text):
    head = format_layer("Unknown", "unknown_param { a: B }", "s label", "loss")
    net = load_text(TRUNK + head, INPUTS, outputs=["h", "fc", "tanh"])
    assert (net.inputs, list(net.layers)) == (["x"], ["fc", "tanh"])
    linear = compute_linear(net)
    np.testing.assert_allclose(net.forward(X), [np.tanh(linear), linear, np.tanh(linear)], 1e-5)
    with pytest.raises(ValueError, match=r"line 8: .*no field named \"slope\""):
        load_text(TRUNK + head + format_layer("ReLU", "slope: 1", "s"), INPUTS, outputs="y")
    with pytest.raises(ValueError, match="outputs: 'z' is neither"):
        load_text(TRUNK + head, INPUTS, outputs="z")
    with pytest.raises(ValueError, match="distinct names, got"):
        load_text(TRUNK, INPUTS, outputs=[])


@pytest.mark.parametrize("shapes", [[(2, 3)], [(2, 3), (2,)]], ids=["needed", "all"])
def test_export_omits_the_loss_and_its_input(load_text, run_exported, shapes):
    net = load_text(TRUNK + HEAD, INPUTS)
    linear = compute_linear(net)
    actual = run_exported(net, [X], shapes, outputs=["s", "fc"])
    np.testing.assert_allclose(actual, [2 * np.tanh(linear), linear], atol=1e-5)


def test_export_selects_a_named_layer_of_any_model(run_exported):
    model = nn.Sequential(nn.Tanh(), nn.ReLU())
    model[0].name = "features"
    np.testing.assert_allclose(run_exported(model, [X], outputs="features")[0], np.tanh(X), 1e-5)
