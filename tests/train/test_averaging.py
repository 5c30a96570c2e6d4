"""The moving average of weights and running statistics."""

import numpy as np
import pytest

import nnmod as nn
from nnmod.train import ExponentialMovingAverage

CRITERION = nn.ClassNLLCriterion()


def test_fit_validates_and_returns_weighted_mean_of_steps(fit, build_network, samples):
    model = build_network(nn.BatchNormalization(5))
    nn.freeze(model, model[0])
    frozen = model[0].weight.copy()
    steps = []
    options = {"emaDecay": 0.7, "postStepFn": lambda net, *_: steps.append(net.stateDict())}
    stats = fit(model, CRITERION, samples, samples, **options)
    weights = 0.7 ** np.arange(len(steps))[::-1]
    for key, actual in model.stateDict().items():
        expected = np.average([step[key] for step in steps], 0, weights)
        np.testing.assert_allclose(actual, expected, atol=1e-12)
    assert (model[0].weight == frozen).all()
    objective = fit(model, CRITERION, None, samples)["val"][0]["objective"]
    assert stats["val"][-1]["objective"] == objective
    unaveraged = build_network(nn.BatchNormalization(5))
    nn.freeze(unaveraged, unaveraged[0])
    fit(unaveraged, CRITERION, samples, samples)
    np.testing.assert_equal(unaveraged.stateDict(), steps[-1])


@pytest.mark.parametrize("restore_best", [False, True])
def test_average_resumes_exactly(fit, build_network, samples, tmp_path, restore_best):
    options = {"emaDecay": 0.9, "restoreBest": restore_best}
    validation = samples[0], (samples[1] + 1) % 3  # so that the first epoch is the best
    reference = build_network(nn.BatchNormalization(5))
    fit(reference, CRITERION, samples, validation, **options)
    for train, epoch_count in [(samples, 2), (samples, 3), (None, 3)]:
        model = build_network(nn.BatchNormalization(5))
        fit(model, CRITERION, train, validation, numEpochs=epoch_count, expDir=tmp_path, **options)
        if epoch_count == 3:
            np.testing.assert_equal(model.stateDict(), reference.stateDict())
    checkpoint = nn.load(tmp_path / f"net-epoch-{1 if restore_best else 3}.h5")
    np.testing.assert_equal(checkpoint["averagedNet"].stateDict(), reference.stateDict())


def test_own_loop_swaps_saves_and_follows_casts(tmp_path):
    model = nn.Mul()
    average = ExponentialMovingAverage(model, 0.5)
    for value in (3, 6):
        model.weight.fill(value)
        average.update()
    nn.save(tmp_path / "average.h5", average.stateDict())
    restored = ExponentialMovingAverage(model, 0.5)
    restored.loadStateDict(nn.load(tmp_path / "average.h5"))
    model.double()
    with pytest.raises(RuntimeError, match="inside useAverage"), restored.useAverage():
        assert model.weight == pytest.approx(5)
        restored.update()
    assert (model.weight, restored.updateCount) == (6, 2)
    with pytest.raises(ValueError, match="decay must be a number from 0 to below 1, got 1"):
        ExponentialMovingAverage(model, 1)
