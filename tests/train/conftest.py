import functools

import numpy as np
import pytest

import nnmod as nn


@pytest.fixture
def fit():
    """`fit` with a fixed seed and no output, for a few short epochs."""
    defaults = {"verbose": 0, "plotStatistics": False, "randomSeed": 0}
    return functools.partial(nn.train.fit, **defaults, numEpochs=3, batchSize=10, learningRate=0.1)


@pytest.fixture
def samples():
    """23 samples of 4 features in 3 classes, so the last batch is short."""
    inputs = np.random.default_rng(0).normal(size=(23, 4))
    return inputs, inputs[:, :3].argmax(axis=1)


@pytest.fixture
def build_network():
    def build_classifier(*middle_layers):
        nn.manualSeed(1)
        layers = nn.Linear(4, 5), *middle_layers, nn.Tanh(), nn.Linear(5, 3), nn.LogSoftMax()
        return nn.Sequential(*layers).reset().double()

    return build_classifier
