"""AutoCriterion against the built-in criterions that compute the same."""

import numpy as np
import pytest
from graphs import count_callbacks, get_counts, get_latest_graph

import nnmod as nn

GENERATOR = np.random.default_rng(0)
INPUTS = GENERATOR.normal(size=(5, 3))
TARGETS = GENERATOR.normal(size=(5, 3))
LABELS = np.array([0, 2, 1, 1, 0])


class SquaredError(nn.AutoCriterion):
    factor = 1.0

    def computeLoss(self, input, target):
        return self.factor * ((input - target) ** 2).mean(axis=-1)


class CrossEntropy(nn.AutoCriterion):
    """For labels or for probabilities."""

    def computeLoss(self, input, target):
        if target.shape == input.shape:
            selected = (input * target).sum(-1)
        else:
            selected = np.take_along_axis(input, target[..., None], -1)[..., 0]
        return np.log(np.exp(input).sum(-1)) - selected


def run_closure(model, criterion, targets):
    loss, gradient = nn.closure(model, criterion, INPUTS, targets)(model.getParameters()[0])
    return loss, gradient.copy()


def assert_results_match(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-10)


@pytest.mark.parametrize(
    ("criterion", "builtin", "targets"),
    [
        (SquaredError(), nn.MSECriterion(), TARGETS),
        (SquaredError(), nn.MSECriterion(), TARGETS[:, None]),
        (CrossEntropy(), nn.CrossEntropyCriterion(), LABELS),
        (CrossEntropy(False), nn.CrossEntropyCriterion(None, False), LABELS[:, None]),
    ],
)
def test_matches_builtin_criterion(criterion, builtin, targets):
    assert_results_match(criterion(INPUTS, targets), builtin(INPUTS, targets))
    assert_results_match(criterion(INPUTS[1], targets[1]), builtin(INPUTS[1], targets[1]))
    model = nn.Sequential(nn.Linear(3, 3)).double()
    expected = run_closure(model, builtin, targets)
    assert_results_match(run_closure(model, criterion, targets), expected)
    assert not count_callbacks(get_latest_graph(model))


def test_target_shape_may_change_between_calls():
    model = nn.Linear(3, 3).double()
    criterion = CrossEntropy()
    probabilities = np.eye(3)[LABELS]
    assert_results_match(criterion(INPUTS, LABELS), criterion(INPUTS, probabilities))
    expected = run_closure(model, criterion, LABELS)
    assert_results_match(run_closure(model, criterion, probabilities), expected)


def test_changed_attributes_take_effect_without_a_trace_each(monkeypatch):
    model = nn.Linear(3, 3).double()
    loss, _ = run_closure(model, SquaredError(), TARGETS)
    monkeypatch.setattr(SquaredError, "factor", 2.0)
    assert run_closure(model, SquaredError(), TARGETS)[0] == pytest.approx(2 * loss)
    for factor in range(8):
        criterion = SquaredError()
        criterion.factor = float(factor)
        assert run_closure(model, criterion, TARGETS)[0] == pytest.approx(factor * loss)
    assert get_counts(model)[0] <= 4


def test_tables_and_a_child_whose_parameters_stay_fixed():
    class FeatureDistance(nn.AutoCriterion):
        def __init__(self):
            super().__init__()
            self.features = nn.Linear(3, 2)

        def computeLoss(self, input, target):
            difference = self.features(input[0] * input[1]) - self.features(target[0])
            return (difference**2).sum(-1) * target[1]

    criterion = FeatureDistance().double()
    targets = [TARGETS, LABELS]
    assert nn.Jacobian.testCriterion(criterion, [INPUTS, -TARGETS], targets) < 1e-6
    model = nn.ConcatTable(nn.Linear(3, 3), nn.Identity()).double()
    expected = criterion.forward(model.forward(INPUTS), targets)
    assert run_closure(model, criterion, targets)[0] == pytest.approx(expected)
    assert not criterion.features.gradWeight.any()


def test_closure_rejects_a_loss_that_is_reduced_over_the_batch():
    class Total(nn.AutoCriterion):
        def computeLoss(self, input, target):
            return (input**2).sum()

    assert Total().forward(INPUTS) == pytest.approx((INPUTS**2).sum())
    with pytest.raises(ValueError, match="one loss per sample"):
        run_closure(nn.Linear(3, 3), Total(), None)


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_noise_is_rejected_at_any_size(size):
    class Noisy(nn.AutoCriterion):
        def computeLoss(self, input, target):
            return input * GENERATOR.random()

    with pytest.raises(TypeError, match="random generator GENERATOR"):
        Noisy().forward(np.ones(size))


def test_invalid_label_is_reported_on_replay():
    criterion = CrossEntropy()
    criterion.forward(INPUTS, LABELS)
    with pytest.raises(ValueError, match="index 3 for an axis of size 3"):
        criterion.forward(INPUTS, LABELS + 1)


def test_saved_criterion_computes_the_same(tmp_path):
    nn.save(tmp_path / "criterion.h5", SquaredError(sizeAverage=False))
    loss = nn.load(tmp_path / "criterion.h5").forward(INPUTS, TARGETS)
    assert loss == pytest.approx(((INPUTS - TARGETS) ** 2).mean(-1).sum())
