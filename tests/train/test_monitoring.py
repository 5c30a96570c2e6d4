"""The step callback, maximized metrics, and the metrics of regression and dense classification."""

from types import SimpleNamespace

import numpy as np
import pytest

import nnmod as nn
from nnmod.train import Model, fitting

CRITERION = nn.ClassNLLCriterion()


def test_step_callback_sees_steps_and_sets_rate_or_stops(fit, build_network, samples, tmp_path):
    calls = []

    def record_step(model, params, state):
        calls.append((params["epoch"], params["step"], params["learningRate"], state["loss"]))
        return {1: 0.05, 3: 0}.get(params["step"])

    for _ in ("stopped", "resumed"):
        options = {"postStepFn": record_step, "expDir": tmp_path}
        stats = fit(build_network(), CRITERION, samples, samples, **options)
        assert stats["stopReason"] == "postStepFn"
    assert [call[:3] for call in calls] == [(1, 0, 0.1), (1, 1, 0.1), (1, 2, 0.05), (2, 3, 0.05)]
    assert [call[3] for call in calls] == stats["batchLoss"].tolist()
    assert (stats["train"][-1]["num"], stats["val"][-1]["num"]) == (10, 23)


def test_maximize_selects_highest_epoch(fit, build_network, samples):
    scores = [0.0, 1.0, 3.0, 2.0, np.nan, 9.0]
    epochs = [1]
    stats = fit(
        build_network(),
        CRITERION,
        samples,
        errorFunction=lambda output, _: {"score": len(output) * scores[len(epochs)]},
        postEpochFn=lambda *_: epochs.append(1),
        monitor="score",
        maximize=True,
        patience=2,
        numEpochs=5,
    )
    assert (stats["bestEpoch"], len(stats["train"]), stats["stopReason"]) == (2, 4, "patience")
    with pytest.raises(ValueError, match="maximize=True needs a monitor"):
        fit(build_network(), CRITERION, samples, maximize=True)


def test_regression_metrics_cover_all_samples(fit, samples):
    inputs = samples[0]
    targets = inputs[::-1] * 2
    residuals = inputs - targets
    expected = [abs(residuals).mean(), np.sqrt((residuals**2).mean())]
    record = fit(nn.Identity(), nn.SmoothL1Criterion(), None, (inputs, targets))["val"][0]
    assert [record["mae"], record["rmse"]] == pytest.approx(expected)
    model = Model(nn.Identity(), nn.MSECriterion(), batchSize=10)
    assert model.evaluate(inputs, targets, "rmse")["rmse"] == pytest.approx(expected[1])
    targets[:, 3] = np.nan
    criterion = nn.SequencerCriterion(nn.MSECriterion(), paddingValue=np.nan)
    record = fit(nn.Identity(), criterion, None, (inputs, targets), errorLabels=["a", "b"])["val"][
        0
    ]
    assert record["b"] == pytest.approx(np.sqrt((residuals[:, :3] ** 2).mean()))


@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "class_axis"), [((3, 3), 2, None), ((3, 3, 3), 1, None), ((3, 3), 1, -2)]
)
def test_error_rate_uses_class_axis(fit, shape, axis, class_axis, has_probabilities):
    scores, other = np.random.default_rng(0).normal(size=(2, 7, *shape))
    probabilities = np.exp(other) / np.exp(other).sum(axis, keepdims=True)
    targets = probabilities if has_probabilities else other.argmax(axis)
    criterion = nn.CrossEntropyCriterion(classAxis=class_axis)
    record = fit(nn.Identity(), criterion, None, (scores, targets), batchSize=3)["val"][0]
    assert record["top1err"] == pytest.approx((scores.argmax(axis) != other.argmax(axis)).mean())


def test_logits_are_thresholded_at_zero(fit):
    samples = np.array([[0.2], [-0.2], [0.2], [3]]), np.array([1, 0, 0, 0])
    assert fit(nn.Identity(), nn.BCEWithLogitsCriterion(), None, samples)["val"][0]["binerr"] == 0.5


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_weighted_smoothed_loss_splits_over_sub_batches(fit, build_network, samples, is_one_hot):
    dataset = samples[0], np.eye(3)[samples[1]] if is_one_hot else samples[1]
    criterion = nn.CrossEntropyCriterion([1, 5, 0.5], labelSmoothing=0.1)
    models = build_network(), build_network()
    for count, model in zip((1, 3), models, strict=True):
        stats = fit(model, criterion, dataset, dataset, numSubBatches=count)
        expected = criterion.forward(model.forward(dataset[0]), dataset[1])
        assert stats["val"][-1]["objective"] == pytest.approx(expected)
    np.testing.assert_allclose(*(model.getParameters()[0] for model in models), atol=1e-12)


def test_pending_gpu_index_error_precedes_divergence(fit, build_network, samples, monkeypatch):
    def raise_pending_error():
        raise ValueError("got the label 7")

    def simulate_gpu(model, params, state):
        validator = SimpleNamespace(raise_pending_error=raise_pending_error)
        monkeypatch.setattr(fitting, "get_metadata", lambda _: SimpleNamespace(device=0))
        monkeypatch.setattr(fitting, "get_validator", lambda _: validator)
        model.getParameters()[0].fill(np.nan)

    with pytest.raises(ValueError, match="got the label 7"):
        fit(build_network(), CRITERION, samples, postStepFn=simulate_gpu)
