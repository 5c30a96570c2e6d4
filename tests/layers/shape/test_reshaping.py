"""Layers that change only the shape."""

import numpy as np

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3, 4))


def test_unsqueeze_accepts_inputs_of_different_rank():
    module = nn.Unsqueeze(0)
    assert [module.forward(x).shape for x in (X[0], X)] == [(1, 3, 4), (1, 2, 3, 4)]


def test_integer_indices_keep_their_dtype():
    shaping = [nn.Narrow(0, 1), nn.Replicate(2), nn.Transpose([0, 1]), nn.Flatten(), nn.Squeeze()]
    model = nn.Sequential(*shaping, nn.OneHot(3))
    ids = np.array([0, 2])
    assert model.forward(ids).tolist() == [[0, 0, 1]] * 2
    assert shaping[-1].output.dtype == ids.dtype
    assert model.backward(ids, np.ones((2, 3))).tolist() == [0, 0]
