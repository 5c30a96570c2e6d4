"""Loss layers and Accuracy."""

import numpy as np
import pytest
from prototxt_writer import format_layer


def test_loss_has_optional_probability_top_and_default_top(load_text):
    text = format_layer("SoftmaxWithLoss", "", "x t", "loss p") + format_layer(
        "HingeLoss", "", "x t", "", "hinge"
    )
    net = load_text(text, {"x": (1, 2), "t": (1,)})
    loss, p, hinge = net.forward([np.log([[1.0, 3]]), np.array([1])])
    np.testing.assert_allclose([loss, *p[0], hinge], [np.log(4 / 3), 0.25, 0.75, 1], rtol=1e-6)
    np.testing.assert_allclose(net.backward()[0], [[1.25, -0.25]], rtol=1e-6)


@pytest.mark.parametrize(
    "layer_type", ["SoftmaxWithLoss", "Accuracy", "HingeLoss", "MultinomialLogisticLoss"]
)
@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan])
def test_invalid_label_raises_in_replayed_pass(load_text, layer_type, label):
    net = load_text(format_layer(layer_type, "", "x t", "score"), {"x": (2, 3), "t": (2,)})
    x = np.ones((2, 3))
    net.forward([x, np.array([0.0, 2])])
    with pytest.raises(ValueError, match=f"layer 'score': got the label {label}.* from 0 to 2"):
        net.forward([x, np.array([0.0, label])])


@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_accuracy_counts_nan_scores_as_errors(load_text, top_k):
    text = format_layer("Accuracy", f"accuracy_param {{ top_k: {top_k} }}", "x t", "total by_class")
    net = load_text(text, {"x": (4, 3), "t": (4,)})
    scores = np.array([[np.nan, 0, 1], [np.nan, 2, 1], [np.nan] * 3, [0, 1, 2]])
    total, by_class = net.forward([scores, np.array([0, 1, 2, 2])])
    assert total == 0.25
    assert by_class.tolist() == [0, 0, 0.5]
