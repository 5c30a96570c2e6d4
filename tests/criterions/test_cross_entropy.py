"""CrossEntropyCriterion and BCEWithLogitsCriterion against their definitions in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnmod as nn

WEIGHTS = np.array([0.5, 2, 1, 1.5])


def compute_expected(scores, target, axis, weights=None, smoothing=0.0, ignored=None):
    """The mean loss and its gradient, by the formulas in PyTorch's documentation."""
    x = np.moveaxis(scores, axis, -1)
    class_count = x.shape[-1]
    weights = np.ones(class_count) if weights is None else weights
    probabilities = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    if target.shape == scores.shape:
        distribution = np.moveaxis(target, axis, -1)
        is_counted = np.ones(x.shape[:-1], bool)
        divisor = is_counted.size
    else:
        distribution = np.eye(class_count)[target]
        is_counted = target != ignored
        divisor = weights[target][is_counted].sum() or 1
    smoothed = distribution * (1 - smoothing) + smoothing / class_count
    factors = weights * smoothed * is_counted[..., None] / divisor
    gradient = probabilities * factors.sum(-1, keepdims=True) - factors
    return -(factors * np.log(probabilities)).sum(), np.moveaxis(gradient, -1, axis)


def draw_case(shape, axis, has_probabilities=False, seed=0):
    rng = np.random.default_rng(seed)
    label_shape = tuple(np.delete(shape, axis))
    if has_probabilities:
        target = np.moveaxis(rng.dirichlet(np.ones(shape[axis]), label_shape), -1, axis)
    else:
        target = np.asarray(rng.integers(0, shape[axis], label_shape))
    return rng.normal(size=shape), target


def assert_results(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.ravel(result), np.ravel(reference), atol=1e-12)


def run_closure(criterion, scores, target):
    """The loss, and the gradient of a bias that is added to every sample."""
    model = nn.CAdd(1, *scores.shape[1:]).double()
    model.bias.fill(0)
    return nn.closure(model, criterion, scores, target)(model.getParameters()[0])


LAYOUTS = [((4,), 0), ((3, 4), 1), ((2, 4, 4), 2), ((4, 2, 3), 0), ((4, 4, 4, 4), 1)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(LAYOUTS),
    st.booleans(),
    st.sampled_from([None, WEIGHTS]),
    st.sampled_from([0.0, 0.2]),
    st.sampled_from([None, 1]),
)
def test_loss_and_gradient_match_definition(layout, has_probabilities, weights, smoothing, ignored):
    criterion = nn.CrossEntropyCriterion(weights, True, ignored, smoothing)
    for seed in range(2):
        scores, target = draw_case(*layout, has_probabilities, seed)
        expected = compute_expected(scores, target, layout[1], weights, smoothing, ignored)
        assert_results(criterion(scores, target), expected)


def test_replay_follows_target_kind_and_smoothing():
    criterion = nn.CrossEntropyCriterion()
    model = nn.CAdd(1, 4).double()
    model.bias.fill(0)
    for smoothing in (0.0, 0.1, 0.3, 0.0):
        criterion.labelSmoothing = smoothing
        for has_probabilities in (False, True, False):
            scores, target = draw_case((4, 4), 1, has_probabilities)
            loss, gradient = compute_expected(scores, target, 1, smoothing=smoothing)
            assert_results(criterion(scores, target), [loss, gradient])
            feval = nn.closure(model, criterion, scores, target)
            assert_results(feval(model.getParameters()[0]), [loss, gradient.sum(0)])


@pytest.mark.parametrize(("shape", "axis"), [((4, 4, 4), 2), ((1, 4, 4), 2), ((1, 4, 4, 1), 1)])
def test_closure_finds_class_axis_when_sizes_coincide(shape, axis):
    scores, labels = draw_case(shape, axis)
    loss, gradient = compute_expected(scores, labels, axis)
    assert_results(run_closure(nn.CrossEntropyCriterion(), scores, labels), [loss, gradient.sum(0)])


def test_ambiguous_call_requires_class_axis():
    scores, labels = draw_case((4, 4, 4), 0)
    criterion = nn.CrossEntropyCriterion()
    criterion.sumOverSamples(scores, labels)  # traces the graph of a batch
    with pytest.raises(ValueError, match=r"classAxis=-1 for sequences, or classAxis=-3"):
        criterion.forward(scores, labels)
    for axis in (-3, -2, -1):
        actual = nn.CrossEntropyCriterion(classAxis=axis)(scores, labels)
        assert_results(actual, compute_expected(scores, labels, axis))


@pytest.mark.parametrize("axis", [0, 2])
def test_probabilities_identify_their_axis(axis):
    criterion = nn.CrossEntropyCriterion()
    criterion(*draw_case((4, 4, 4), 2 - axis, True))
    scores, target = draw_case((4, 4, 4), axis, True)
    assert_results(criterion(scores, target), compute_expected(scores, target, axis))


def test_closure_rejects_transposed_classes_of_equal_size():
    model = nn.Sequential(nn.Linear(3, 4), nn.Transpose((1, 2)))
    inputs = np.ones((2, 4, 3))
    labels = np.zeros((2, 4))
    with pytest.raises(ValueError, match=r"on axis 1; pass classAxis=-2"):
        nn.closure(model, nn.CrossEntropyCriterion(), inputs, labels)(model.getParameters()[0])
    feval = nn.closure(model, nn.CrossEntropyCriterion(classAxis=-2), inputs, labels)
    loss = feval(model.getParameters()[0])[0]
    assert loss == pytest.approx(compute_expected(feval.output, labels.astype(int), 1)[0], 1e-5)


def test_looped_subclass_gets_single_images():
    class Doubled(nn.CrossEntropyCriterion):
        def updateOutput(self, input, target):
            return 2 * super().updateOutput(input, target)

    scores, labels = draw_case((2, 4, 2, 3), 1)
    loss = run_closure(Doubled(), scores, labels)[0]
    assert loss == pytest.approx(2 * compute_expected(scores, labels, 1)[0])


def test_masked_class_with_zero_probability_is_finite():
    loss, gradient = nn.CrossEntropyCriterion()(np.array([0, 0, -np.inf]), [0.5, 0.5, 0])
    assert_results([loss, gradient], [np.log(2), np.zeros(3)])


@pytest.mark.parametrize(
    ("shape", "target", "message"),
    [
        ((2, 4, 3), np.zeros((2, 3)), "for classes on axis 1, pass classAxis=-2"),
        ((2, 3), np.ones((2, 3)), "got the sum 3.*BCEWithLogitsCriterion"),
        ((2, 3), [[2, -1, 0], [1, 0, 0]], "between 0 and 1"),
        ((2, 5, 3), np.full((2, 5), 3), "got the label 3"),
    ],
)
def test_invalid_target_raises(shape, target, message):
    with pytest.raises(ValueError, match=message):
        nn.CrossEntropyCriterion().forward(np.zeros(shape), target)


def test_options_survive_saving(tmp_path):
    criterions = [
        nn.CrossEntropyCriterion(labelSmoothing=0.2, classAxis=0),
        nn.BCEWithLogitsCriterion(posWeight=WEIGHTS),
    ]
    nn.save(tmp_path / "criterions.h5", criterions)
    scores, target = draw_case((4, 4), 0, True)
    for loaded, original in zip(nn.load(tmp_path / "criterions.h5"), criterions, strict=True):
        assert_results(loaded(scores, target), original(scores, target))


def test_bce_with_logits_matches_definition():
    scores, target = draw_case((2, 4, 2, 3), 1, True)
    positive_weight = WEIGHTS[:, None, None]
    p = 1 / (1 + np.exp(-scores))
    loss = -0.5 * (positive_weight * target * np.log(p) + (1 - target) * np.log(1 - p)).mean()
    gradient = 0.5 * ((1 - target) * p - positive_weight * target * (1 - p)) / p.size
    criterion = nn.BCEWithLogitsCriterion(0.5, posWeight=positive_weight)
    assert_results(criterion(scores, target), [loss, gradient])
    assert_results(run_closure(criterion, scores, target), [loss, gradient.sum(0)])
    assert nn.BCEWithLogitsCriterion().forward(np.array([1e4, -1e4]), [0, 0]) == 5e3
    with pytest.raises(ValueError, match=r"posWeight of shape \(4,\).*\(C, 1, 1\)"):
        nn.BCEWithLogitsCriterion(posWeight=WEIGHTS).forward(np.zeros((1, 4, 4, 4)), target)
