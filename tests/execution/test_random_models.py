"""Seeded compositions of layers, with each pass on and off, against the reference backend."""

import numpy as np
import pytest
from graphs import get_counts

import nnmod as nn
from nnmod.execution import passes
from nnmod.train import predict
from optim.runtime import portable

PASS_COUNT = len(passes.get_passes(None))
CHANNELS = 3


class Cube(nn.Module):
    def updateOutput(self, input):
        self.square = input * input
        return self.square * input / 8

    def updateGradInput(self, input, gradOutput):
        return 3 * self.square * gradOutput / 8


def draw_block(random, depth=0):
    """A module that preserves the shape (N, CHANNELS, H, W)."""
    choices = [
        nn.ReLU,
        nn.Tanh,
        nn.Dropout,
        lambda: nn.SpatialConvolution(CHANNELS, CHANNELS, 3, 3, 1, 1, 1, 1),
        lambda: nn.SpatialBatchNormalization(CHANNELS),
        lambda: nn.Sequential(nn.ReLU(), nn.SpatialMaxPooling(3, 3, 1, 1, 1, 1)),
        lambda: nn.Sequential(nn.Tanh(), nn.SpatialMaxPooling(3, 3, 1, 1, 1, 1)),
        lambda: nn.Sequential(nn.Tanh(), Cube()),
        lambda: nn.Transpose((2, 3)),
        lambda: nn.MulConstant(0.5),
    ]
    if depth < 2 and random.random() < 0.3:
        branch = nn.Sequential(*(draw_block(random, depth + 1) for _ in range(2)))
        join = nn.CAddTable() if random.random() < 0.7 else nn.CMulTable()
        return nn.Sequential(nn.ConcatTable(branch, nn.Identity()), join)
    return choices[random.integers(len(choices))]()


def draw_model(seed):
    random = np.random.default_rng(seed)
    nn.manualSeed(seed)
    first = nn.SpatialConvolution(CHANNELS, CHANNELS, 1, 1)
    blocks = [draw_block(random) for _ in range(5)]
    model = nn.Sequential(first, *blocks, nn.Flatten(), nn.Linear(CHANNELS * 36, 40)).double()
    if seed % 3 == 0:
        nn.freeze(model, first, "weight" if seed % 2 else None)
    return model


def compute_results(model, seed):
    """Two of each kind of call, so that the second is a replay on other data."""
    random = np.random.default_rng(seed)
    parameters, gradient = model.getParameters()
    results = []
    for _ in range(2):
        x, labels = random.normal(size=(4, CHANNELS, 6, 6)), random.integers(0, 40, 4)
        results += [nn.closure(model, nn.CrossEntropyCriterion(), x, labels)(parameters)[0]]
        results += [gradient.copy(), predict(model, x), output := model.forward(x)]
        results += [model.backward(x, output), gradient.copy()]
        parameters *= 0.9
    return results


@pytest.mark.parametrize("seed", range(3 * (PASS_COUNT + 2)))
def test_compiled_graphs_match_the_reference_backend(seed, monkeypatch):
    # The last two choices leave all passes on, and turn all off.
    disabled_index = seed % (PASS_COUNT + 2)
    monkeypatch.setattr(passes, "MIN_CPU_FUSION_SIZE", 1)
    enabled = [p for index, p in enumerate(passes.get_passes(None)) if index != disabled_index]
    monkeypatch.setattr(
        passes, "get_passes", lambda _: enabled if disabled_index <= PASS_COUNT else []
    )
    # The layout of a dropout mask follows that of its input, which differs between the backends.
    models = draw_model(seed), draw_model(seed)
    for model in models:
        model.apply(lambda module: isinstance(module, nn.Dropout) and module.evaluate())
    actual = compute_results(models[0], seed)
    assert get_counts(models[0]) == (3, 3)
    with portable():
        expected = compute_results(models[1], seed)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-8, atol=1e-9)
