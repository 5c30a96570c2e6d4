import numpy as np
import pytest

import nnmod as nn

X = np.random.default_rng(0).normal(size=(23, 4))
DATA = X, X[:, :3].argmax(axis=1)


def fit_model(criterion, *hidden_layers, **options):
    nn.manualSeed(0)
    model = nn.Sequential(nn.Linear(4, 5), *hidden_layers, nn.Tanh(), nn.Linear(5, 3)).reset()
    nn.setMultipliers(model, parameters="bias", learningRate=2, weightDecay=0)
    options = {"numEpochs": 2, "batchSize": 11, "verbose": 0, "plotStatistics": False} | options
    return model, nn.train.fit(model, criterion, DATA, DATA, learningRate=0.1, **options)


def require_gpus(cupy, gpus):
    if cupy.cuda.runtime.getDeviceCount() < len(gpus):
        pytest.skip(f"require_gpus {len(gpus)} GPUs")


@pytest.mark.parametrize("gpus", [[0], [0, 1]])
@pytest.mark.parametrize("weights", [None, [1, 5, 2]])
def test_fit_on_gpus_matches_cpu(cupy, gpus, weights):
    require_gpus(cupy, gpus)
    cpu_model, expected = fit_model(nn.CrossEntropyCriterion(weights))
    gpu_model, actual = fit_model(nn.CrossEntropyCriterion(weights), gpus=gpus)
    np.testing.assert_allclose(
        gpu_model.getParameters()[0], cpu_model.getParameters()[0], atol=1e-5
    )
    for phase in ("train", "val"):
        metrics = [stats[phase][-1] | {"time": 0} for stats in (actual, expected)]
        assert metrics[0] == pytest.approx(metrics[1], rel=1e-4)


@pytest.mark.parametrize("gpus", [[0], [0, 1]])
def test_resume_restores_running_statistics(cupy, gpus, tmp_path):
    require_gpus(cupy, gpus)

    def fit_with_statistics(**options):
        layers = nn.BatchNormalization(5), nn.Dropout()
        return fit_model(nn.CrossEntropyCriterion(), *layers, gpus=gpus, **options)[0]

    uninterrupted = fit_with_statistics(plotDiagnostics=True)
    fit_with_statistics(numEpochs=1, expDir=tmp_path)
    resumed = fit_with_statistics(expDir=tmp_path)
    np.testing.assert_allclose(
        resumed.getParameters()[0], uninterrupted.getParameters()[0], atol=1e-5
    )
    np.testing.assert_allclose(resumed[1].running_var, uninterrupted[1].running_var, atol=1e-5)


def test_dropout_masks_differ_between_gpus(cupy):
    require_gpus(cupy, [0, 1])
    masks = []

    def record_mask(output, targets):
        masks.append((output == 0).tolist())
        return 0

    model = nn.Sequential(nn.Linear(4, 40), nn.Dropout())
    ones = np.ones((2, 40))
    options = {"numEpochs": 2, "verbose": 0, "errorFunction": record_mask, "gpus": [0, 1]}
    nn.train.fit(model, nn.MSECriterion(), (ones[:, :4], ones), **options)
    assert len({str(mask) for mask in masks[-4:]}) == 4
