"""Containers with parallel branches."""

import numpy as np
from numpy.testing import assert_allclose

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3))


class Scale(nn.Module):
    """A user's layer that stores only its latest input."""

    def __init__(self):
        self.weight = np.full(3, 2, "f")
        self.gradWeight = np.zeros(3, "f")

    def updateOutput(self, input):
        self.latest = input
        return self.weight * input

    def updateGradInput(self, input, gradOutput):
        return self.weight * gradOutput

    def accGradParameters(self, input, gradOutput, scale=1):
        self.gradWeight += scale * self.latest * gradOutput


def test_map_table_with_user_defined_layer():
    model = nn.MapTable(nn.Sequential(Scale(), nn.Identity()))
    parameters, gradParameters = model.getParameters()
    for weight in (2, 3):
        parameters[:] = weight
        gradParameters[:] = 0
        assert_allclose(model.forward(list(X)), weight * X, 1e-6)
        model.backward(list(X), [np.ones(3), np.ones(3)])
        assert_allclose(gradParameters, X.sum(0), 1e-5)
    assert model.getParameters()[0] is parameters


def test_unshared_map_table_adds_copies():
    model = nn.MapTable(nn.Linear(3, 1), shared=False)
    model.forward([X[0], X[1], X[0]])
    model.backward([X[0], X[1], X[0]], [np.ones(1)] * 3)
    assert_allclose(model.getParameters()[1].reshape(3, 4)[:, :3], X[[0, 1, 0]], 1e-6)
    assert model.resize(2).getParameters()[0].size == 8
