"""SparseLinear and IndexLinear."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn

X = np.random.default_rng(0).normal(size=(5, 4))
KEYS = np.array([[0, 2, 2], [1, 2, 0]])


def test_sparse_linear_matches_dense_product():
    layer = nn.SparseLinear(3, 2, True).double()
    input = np.stack([KEYS, X[:2, :3]], -1)
    dense = np.einsum("nk,nkd->nd", X[:2, :3], np.eye(3)[KEYS])
    output = layer.forward(input)
    assert_close(output, dense @ layer.weight.T + layer.bias, 1e-12)
    gradValues = np.take_along_axis(output @ layer.weight, KEYS, 1)
    assert_close(layer.backward(input, output), np.stack([0 * KEYS, gradValues], -1), 1e-12)
    assert_close(layer.gradWeight, output.T @ dense, 1e-12)


def test_input_gradient_is_skipped_by_default():
    layer = nn.IndexLinear(3, 2, weight=X[:3, :2], bias=[1, 2])
    input = [KEYS, KEYS]
    output = layer.forward(input)
    assert_close(output, (KEYS[..., None] * X[KEYS, :2]).sum(1) + np.array([1, 2]), 1e-6)
    assert layer.backward(input, output) is None


def test_index_linear_normalizes_by_running_maximum():
    layer = nn.IndexLinear(3, 1, True, normalize=True).double()
    layer.weight[:, 3:] = [[0.5, 2], [0, 1], [0, 1]]
    input = [np.array([[0], [1], [0], [0]]), np.array([[2.0], [8], [-4], [1]])]
    assert_close(layer.forward(input)[:, 0], np.array([3, 1, -1, 1.5]), 1e-12)
    gradValues = layer.backward(input, np.ones((4, 1)))[1]
    assert_close(gradValues[3], np.array([0.5]), 1e-12)
    assert_close(layer.weight[:, :3], np.array([[4, 0.25, 1], [8, 0.125, 1], [0, 0, 0]]), 0)
    assert_close(layer.gradWeight[0], np.array([0, 0, 0, 6, 1.75]), 1e-12)
    assert_close(
        layer.evaluate().forward([np.array([0, 1]), np.array([-9, 2])]), np.array([-0.75]), 0
    )
    assert layer.weight[0, 0] == 4


def test_frozen_index_linear_keeps_its_normalization_columns():
    layer = nn.freeze(nn.IndexLinear(3, 1, normalize=True))
    layer.forward([np.array([0, 1]), np.array([2.0, 8.0])])
    assert not layer.weight.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.SparseLinear(4, 2)(X), "a key and its value"),
        (lambda: nn.SparseLinear(4, 2)(np.array([[4, 0.5]])), "key 4.0, .* from 0 to 3"),
        (lambda: nn.IndexLinear(4, 2, keysOffset=-1)([KEYS, KEYS]), "key 0, .* from 1 to 4"),
        (lambda: nn.IndexLinear(4, 2)([KEYS, X]), "a value for each key"),
        (lambda: nn.IndexLinear(4, 2)([KEYS[0], KEYS[0], KEYS[0]]), "sizes add up to 4"),
        (lambda: nn.IndexLinear(4, 2, weight=X), r"weight must be \(4, 2\)"),
    ],
)
def test_invalid_call_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
