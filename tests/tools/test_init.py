import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn

FAN_CASES = [
    (lambda: nn.Linear(200, 50), 200, 50),
    (lambda: nn.Bilinear(20, 10, 50), 200, 50),
    (lambda: nn.SpatialConvolution(32, 128, 3, 3, groups=4), 72, 288),
    (lambda: nn.SpatialConvolutionMM(16, 64, 3, 3), 144, 576),
    (lambda: nn.SpatialFullConvolution(32, 128, 3, 3, groups=2), 144, 576),
    (lambda: nn.SpatialDepthWiseConvolution(100, 4, 5, 5), 25, 100),
    (lambda: nn.SpatialConvolutionLocal(4, 8, 9, 9, 3, 3), 36, 72),
    (lambda: nn.TemporalConvolution(20, 80, 5), 100, 400),
    (lambda: nn.GRU(40, 40), 40, 40),
]


@pytest.mark.parametrize("build, fan_in, fan_out", FAN_CASES)
def test_variance_matches_fan_in_and_fan_out(build, fan_in, fan_out):
    nn.manualSeed(0)
    layer = build()
    assert nn.init.he(layer).weight.var() == pytest.approx(2 / fan_in, rel=0.06)
    assert nn.init.he(layer, 1, "out").weight.var() == pytest.approx(1 / fan_out, rel=0.06)
    bound = abs(nn.init.xavier(layer, 2).weight).max()
    assert bound == pytest.approx(2 * np.sqrt(6 / (fan_in + fan_out)), rel=0.01)
    assert not layer.bias.any()


def test_recurrent_gates_are_initialized_separately():
    nn.manualSeed(0)
    weight = nn.init.he(nn.LSTM(100, 50)).weight
    assert [weight[:100].var(), weight[100:].var()] == pytest.approx([2 / 100, 2 / 50], rel=0.06)
    weight = nn.init.orthogonal(nn.LSTM(2, 3).double()).weight
    for gate in np.hsplit(weight, 4):
        assert_close([gate[:2] @ gate[:2].T, gate[2:] @ gate[2:].T], [np.eye(2), np.eye(3)], 1e-12)


def test_groups_are_orthogonal_with_unbiased_signs():
    layer = nn.init.orthogonal(nn.SpatialConvolution(400, 400, 2, 2, groups=200).double(), 3)
    groups = layer.weight.reshape(200, 2, 8)
    assert_close(groups @ groups.mT, np.tile(9 * np.eye(2), (200, 1, 1)), 1e-12)
    assert 50 < (groups[:, 0, 0] > 0).sum() < 150


@pytest.mark.parametrize("initialize", [nn.init.xavier, nn.init.he, nn.init.orthogonal])
def test_initialization_is_in_place_and_seeded(initialize):
    model = nn.Sequential(nn.LookupTable(2, 3), nn.Linear(3, 3), nn.Tanh())
    parameters = model.getParameters()[0]
    draws = []
    for seed in (1, 1, 2):
        nn.manualSeed(seed)
        assert initialize(model) is model
        draws.append(parameters.copy())
    assert (draws[0] == draws[1]).all()
    assert (draws[1] != draws[2]).tolist() == [False] * 6 + [True] * 9 + [False] * 3


@pytest.mark.parametrize("layer", [nn.LinearWeightNorm(3, 3), nn.WeightNorm(nn.Linear(3, 3))])
def test_weight_normalized_layers_compute_with_the_drawn_weight(layer):
    weight = nn.init.orthogonal(layer, 2).forward(np.eye(3))
    assert_close(weight @ weight.T, 4 * np.eye(3), 1e-4)


def test_invalid_arguments_are_rejected():
    layer = nn.Linear(2, 2)
    for call, message in [
        (lambda: nn.init.he(nn.Tanh()), "no linear"),
        (lambda: nn.init.he(layer, fan="both"), "fan must"),
        (lambda: nn.init.xavier(layer, distribution="gauss"), "distribution must"),
        (lambda: nn.init.orthogonal(layer, np.nan), "gain must"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
