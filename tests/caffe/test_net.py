"""A Caffe net as a module."""

import subprocess
import sys

import numpy as np
from prototxt_writer import draw_normal, format_inner_product, format_layer

import nnmod as nn
import optim
from nnmod.core.metadata import get_metadata


def test_propagate_down_stops_the_gradient(load_text):
    text = format_layer(
        "Eltwise", "propagate_down: [true, false] eltwise_param { operation: MAX }", "a b"
    )
    net = load_text(text, {"a": (2,), "b": (2,)})
    values = [np.array([1.0, 0]), np.array([0.0, 1])]
    net.forward(values)
    np.testing.assert_equal(net.backward(values, np.ones(2)), [[1, 0], [0, 0]])


def test_net_consists_of_named_standard_modules(load_text):
    text = format_inner_product(4, "param { lr_mult: 0 } param { decay_mult: 0 }", tops="h")
    net = load_text(
        text + format_layer("ReLU", "", "h", "h", "relu") + format_inner_product(2, bottoms="h"),
        {"x": (5, 3)},
    )
    assert [type(module) for module in net.layers.values()] == [nn.Linear, nn.ReLU, nn.Linear]
    assert isinstance(net.graph, nn.gModule)
    assert get_metadata(net).replayable
    assert (nn.learningRates(net) == 0).sum() == 12
    assert (nn.weightDecays(net, 1) == 0).sum() == 4
    x = draw_normal(5, 3)
    target = draw_normal(5, 2)
    feval = nn.closure(net, nn.MSECriterion(), x, target)
    flat = net.getParameters()[0]
    losses = [optim.sgd(feval, flat, {"learningRate": 0.1})[1][0] for _ in range(3)]
    assert losses == sorted(losses, reverse=True)
    net.forward(x)
    weight, bias = net.params["h"]
    np.testing.assert_allclose(net.blobs["h"], np.maximum(x @ weight.T + bias, 0), atol=1e-6)


def test_saved_net_loads_in_new_process_without_protobuf(load_text):
    nn.save(
        "net.h5",
        load_text(format_layer("MVN") + format_layer("Threshold", "", "y", "z"), {"x": (1, 1, 3)}),
    )
    script = (
        "import sys, nnmod; print(nnmod.load('net.h5').outputs, 'google.protobuf' in sys.modules)"
    )
    paths = f"import sys; sys.path[:] = {sys.path}; "
    result = subprocess.run([sys.executable, "-c", paths + script], capture_output=True, text=True)
    assert result.stdout == "['z'] False\n", result.stderr


def test_printed_form_escapes_control_characters(load_text):
    net = load_text(format_layer("ReLU", tops=r"a\033b", name=r"c\nd"), {"x": (1,)})
    assert r"c\nd: x -> nn.ReLU -> a\x1bb" in str(net)
