"""nn.StochasticGradient."""

import numpy as np
import pytest

import nnmod as nn

DATA = [(np.array([x]), np.array([3 * x])) for x in (1.0, -0.5, 2.0, 0.25)]


def create_trainer():
    model = nn.Linear(1, 1).double()
    model.getParameters()[0].fill(0)
    return nn.StochasticGradient(nn.freeze(model, parameters="bias"), nn.MSECriterion())


def test_steps_rates_and_errors_match_a_hand_calculation(capsys):
    trainer = create_trainer()
    recorded = []
    trainer.learningRate = 0.1
    trainer.learningRateDecay = 0.5
    trainer.maxIteration = 3
    trainer.shuffleIndices = False
    trainer.hookIteration = lambda _, *report: recorded.extend(report)
    trainer.train(DATA)
    weight = 0.0
    expected = []
    for iteration, rate in enumerate([0.1, 0.1 / 2, 0.1 / 2.5], 1):
        error = 0.0
        for (x,), (y,) in DATA:
            error += (weight * x - y) ** 2 / 4
            weight -= rate * 2 * (weight * x - y) * x
        expected += [iteration, error]
    assert recorded == pytest.approx(expected)
    assert trainer.module.getParameters()[0].tolist() == pytest.approx([weight, 0])
    assert capsys.readouterr().out.count("# current error = ") == 3


def test_every_iteration_uses_the_same_seeded_order(capsys):
    trainer = create_trainer()
    recorded = []
    trainer.maxIteration = 2
    trainer.verbose = False
    trainer.hookExample = lambda _, example: recorded.append(example[0].item())
    for _ in range(2):
        nn.manualSeed(1)
        trainer.train([(np.array([x / 9]), np.zeros(1)) for x in range(9)])
    assert recorded == recorded[:9] * 4 and recorded[:9] != sorted(recorded[:9]) == [
        x / 9 for x in range(9)
    ]
    assert not capsys.readouterr().out


def test_invalid_settings_and_datasets_are_rejected():
    trainer = create_trainer()
    with pytest.raises(AttributeError, match="maxIterations"):
        trainer.maxIterations = 3
    with pytest.raises(ValueError, match="empty"):
        trainer.train([])
    with pytest.raises(ValueError, match="example 0 must be a pair"):
        trainer.train(np.ones((1, 2)))
