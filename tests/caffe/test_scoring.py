"""Scoring a net in an InferenceSession."""

import numpy as np
import pytest

import nnmod as nn
from nnmod.caffe.scoring import create_session, score_net

NET = """
layer { name: "data" type: "MemoryData" top: "x" top: "label"
  memory_data_param { batch_size: 2 channels: 3 height: 1 width: 1 } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
  inner_product_param { num_output: 4 weight_filler { type: "gaussian" } } }
layer { name: "bn" type: "BatchNorm" bottom: "y" top: "y" }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss"
  loss_weight: 0.5 }
"""


def load_net(directory, labels):
    (directory / "net.prototxt").write_text(NET)
    net = nn.caffe.load_net(directory / "net.prototxt")
    for blob, value in zip(net.params["bn"], (0.5, 2, 1), strict=True):
        blob[...] = value
    net.set_input_arrays(np.arange(12).reshape(4, 3, 1, 1) / 12, labels)
    return net


def test_session_gives_the_score_of_the_net(tmp_path):
    net = load_net(tmp_path, [0, 1, 2, 3])
    session = create_session(net)
    assert session is not None
    actual = score_net(net, 2, session=session)
    expected = score_net(net, 2)
    assert actual.outputs == pytest.approx(expected.outputs, 1e-5)
    assert actual.loss == pytest.approx(0.5 * expected.outputs["loss"], 1e-5)


def test_session_reports_an_invalid_label(tmp_path):
    net = load_net(tmp_path, [0, 1, 2, 4])
    with pytest.raises(ValueError, match=r"layer 'loss'.*got the label 4"):
        score_net(net, 2, session=create_session(net))
