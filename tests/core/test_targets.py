import numpy as np
import pandas as pd
import pytest
from criterions.cases import SummedQuartic

import nnmod as nn

SCORES = np.array([[0.5, -1.0, 2.0], [0.25, 1.5, -0.5]])


@pytest.mark.parametrize(
    "criterion",
    [nn.ClassNLLCriterion(), nn.MultiMarginCriterion(), nn.ClassSimplexCriterion(3)],
    ids=repr,
)
@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan, np.inf])
@pytest.mark.parametrize("repeat_count", [1, 200])
def test_error_names_invalid_label_and_range(criterion, label, repeat_count):
    scores = np.tile(SCORES, (repeat_count, 1))
    criterion.forward(scores, [0, 1] * repeat_count)
    with pytest.raises(ValueError, match=rf"Criterion: got the label {label}.* from 0 to 2"):
        criterion.forward(scores, np.array([0, label] * repeat_count))


@pytest.mark.parametrize(
    ("criterion", "input"),
    [
        (nn.MarginCriterion(), SCORES[:, 0]),
        (nn.SoftMarginCriterion(), SCORES[:, 0]),
        (nn.HingeEmbeddingCriterion(), SCORES[:, 0]),
        (nn.MarginRankingCriterion(), [SCORES[:, 0], SCORES[:, 1]]),
        (nn.CosineEmbeddingCriterion(), [SCORES, SCORES]),
        (nn.L1HingeEmbeddingCriterion(), [SCORES, SCORES]),
    ],
)
def test_zero_as_sign_raises(criterion, input):
    with pytest.raises(ValueError, match="got the target 0, but targets are 1 or -1"):
        criterion.forward(input, np.array([1, 0]))


@pytest.mark.parametrize(
    "criterion", [nn.BCECriterion(), nn.MultiLabelSoftMarginCriterion(), nn.DistKLDivCriterion()]
)
@pytest.mark.parametrize("size", [2, 100])
def test_negative_probability_raises(criterion, size):
    with pytest.raises(ValueError, match="got the target -1, but targets lie between 0 and"):
        criterion.forward(np.full(size, 0.5), np.resize([1, -1], size))


def test_targets_are_never_broadcast():
    for target in (1.0, SCORES[0], SCORES[:, :1], SCORES.T):
        with pytest.raises(ValueError, match=r"expected a target of shape \(2, 3\)"):
            nn.MSECriterion().forward(SCORES, target)


def test_target_disambiguates_column_input():
    criterion = nn.ClassNLLCriterion()
    column = np.array([[-1.0], [-2.0], [-6.0]])
    for _ in range(2):
        assert criterion.forward(column, 1) == 2
        assert criterion.forward(column, np.zeros(3)) == pytest.approx(3)


def test_user_criterion_requires_one_target_per_sample():
    with pytest.raises(ValueError, match=r"starts with \(2,\), got \(3, 3\)"):
        SummedQuartic().sumOverSamples(SCORES, np.zeros((3, 3)))


def test_missing_target_raises():
    with pytest.raises(TypeError, match=r"expected a target of shape \(2,\), got none"):
        nn.ClassNLLCriterion().forward(SCORES)


@pytest.mark.parametrize(
    ("criterion", "input", "target", "expected", "unexpected"),
    [
        (nn.ClassNLLCriterion(), SCORES, [1, 3], "subtract 1", "outputs"),
        (nn.ClassNLLCriterion(), SCORES, [0, 3], "at least 4 outputs", "subtract"),
        (nn.ClassNLLCriterion(ignoreIndex=0), SCORES, [0, 3], "from the ignored 0", "outputs"),
        (nn.ClassNLLCriterion(), SCORES[:, :1], [0, 1], "Sigmoid instead of", "subtract"),
        (nn.ClassNLLCriterion(), SCORES, np.eye(3)[:2], "argmax", "DistKLDiv"),
        (nn.ClassNLLCriterion(), SCORES, 1 - np.eye(3)[:2], "BCEWithLogits", "argmax"),
        (nn.ClassNLLCriterion(), SCORES, np.full((2, 3), 1 / 3), "DistKLDiv", "argmax"),
        (nn.MarginCriterion(), SCORES[0], [0, 1, 1], "2.0 * target - 1", "similar"),
        (nn.MarginCriterion(), SCORES[0], [0, 1, 2], "positive class", "target - 1"),
        (nn.HingeEmbeddingCriterion(), SCORES[0], [0, 1, 1], "1 for a similar pair", "class"),
        (nn.MultiLabelSoftMarginCriterion(), SCORES[0], [-1, 1, 1], "(target + 1) / 2", "inf"),
        (nn.MultiLabelSoftMarginCriterion(), SCORES[0], [-1, 0, 1], "0 and 1", "target + 1"),
        (nn.DistKLDivCriterion(), SCORES[0], [-1, 1, 1], "between 0", "target + 1"),
        (nn.CrossEntropyCriterion(), np.ones((2, 3, 4, 4)), 0, "labels (2, 4, 4)", "argmax"),
        (nn.MultiMarginCriterion(), np.ones((2, 3, 4, 4)), 0, "Sequencer", "SpatialClassNLL"),
    ],
)
def test_hint_matches_the_arguments(criterion, input, target, expected, unexpected):
    with pytest.raises(ValueError) as error:
        criterion.forward(input, target)
    assert expected in str(error.value)
    assert unexpected not in str(error.value)


def test_hint_for_images_gives_per_pixel_cross_entropy():
    scores = np.random.default_rng(0).normal(size=(2, 3, 2, 2))
    labels = np.arange(8).reshape(2, 2, 2) % 3
    log_probabilities = nn.SpatialLogSoftMax().double().forward(scores)
    actual = nn.SpatialClassNLLCriterion().forward(log_probabilities, labels)
    pixel_scores = np.moveaxis(scores, 1, -1).reshape(8, 3)
    assert actual == pytest.approx(nn.CrossEntropyCriterion().forward(pixel_scores, labels.ravel()))


def test_dataframe_with_mixed_dtypes_is_a_target():
    target = pd.DataFrame({"a": [True, False], "b": [1, 2], "c": [0.5, 1.5]})
    expected = ((SCORES - [[1, 1, 0.5], [0, 2, 1.5]]) ** 2).mean()
    assert nn.MSECriterion().forward(SCORES, target) == pytest.approx(expected)
