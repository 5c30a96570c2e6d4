"""WeightNorm and LinearWeightNorm."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn

X = np.random.default_rng(0).normal(size=(5, 4))


@pytest.mark.parametrize(
    "build", [lambda: nn.LinearWeightNorm(4, 3), lambda: nn.WeightNorm(nn.Linear(4, 3))]
)
def test_gradients_accumulate(build):
    layer = build()
    gradient = layer.getParameters()[1]
    layer.backward(X, layer.forward(X))
    first_gradient = gradient.copy()
    layer.backward(X, layer.forward(X))
    assert_close(gradient, 2 * first_gradient, 1e-6)


def test_weight_norm_wraps_flattened_layer_and_keeps_its_dtype():
    linear = nn.Linear(4, 3).double()
    linear.getParameters()
    layer = nn.WeightNorm(linear)
    parameters = layer.getParameters()[0]
    assert (parameters.size, parameters.dtype) == (18, np.float64)
    weight = layer.g[:, None] * layer.v / np.sqrt((layer.v**2).sum(1, keepdims=True) + 1e-4)
    assert_close(layer.forward(X), X @ weight.T, 1e-12)


@pytest.mark.parametrize("bias", [True, False])
def test_linear_weight_norm_converts_to_and_from_linear(bias):
    linear = nn.Linear(4, 3, bias).double()
    layer = nn.LinearWeightNorm.fromLinear(linear)
    assert_close(layer.forward(X), linear.forward(X), 1e-12)
    assert_close(layer.toLinear().getParameters()[0], linear.getParameters()[0], 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.WeightNorm(nn.Tanh()), "learns a weight"),
        (lambda: nn.WeightNorm(nn.Linear(2, 2), 2), "outputDim"),
        (lambda: nn.WeightNorm(nn.Linear(2, 2)).add(nn.Tanh()), "its one module"),
    ],
)
def test_invalid_call_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
