"""The error rates of fit."""

import numpy as np
import pytest

import nnmod as nn


class NoLoss(nn.Criterion):
    def updateOutput(self, input, target):
        return 0.0

    def updateGradInput(self, input, target):
        return input * 0


@pytest.fixture
def measure_errors(fit):
    def measure(output, target, criterion=None, **options):
        data = np.array(output, float), target
        record = fit(nn.Identity(), criterion or NoLoss(), None, data, batchSize=3, **options)
        return {
            k: v
            for k, v in record["val"][0].items()
            if k not in ("epoch", "num", "time", "objective")
        }

    return measure


SCORES = [[7, 6, 5, 4, 3, 2, 1]] * 3 + [[0] * 7] * 2
LABELS = np.array([0, 4, 5, 0, 1])  # ranked first, fifth, sixth, first in a tie, second in a tie


def test_multiclass_errors(measure_errors):
    assert measure_errors(SCORES, LABELS, nn.CrossEntropyCriterion()) == {
        "top1err": 0.6,
        "top5err": 0.2,
    }
    one_hot = measure_errors(
        SCORES, np.eye(7)[LABELS], errorFunction="multiclass", errorLabels=["a", "b"]
    )
    assert one_hot == {"a": 0.6, "b": 0.2}


def test_ignored_labels_and_label_weights(measure_errors):
    options = {"errorFunction": "multiclass"}
    assert measure_errors(SCORES, np.array([0, -1, 5, 0, 1.0]), **options) == {
        "top1err": 0.5,
        "top5err": 0.25,
    }
    assert measure_errors(SCORES, [LABELS, np.array([1, 2, 3, 4, 0])], **options)["top1err"] == 0.5
    assert (
        measure_errors(SCORES, LABELS, labelWeights=[3, 1, 0, 0, 1, 0, 0], **options)["top1err"]
        == 0.25
    )


def test_multiclass_errors_per_pixel(measure_errors):
    generator = np.random.default_rng(0)
    scores, labels = generator.normal(size=(4, 3, 3, 2)), generator.integers(0, 3, (4, 3, 2))
    actual = measure_errors(scores, labels, nn.SpatialClassNLLCriterion())
    assert actual == pytest.approx({"top1err": (scores.argmax(1) != labels).mean(), "top5err": 0})


def test_binary_errors(measure_errors):
    margins = [[2], [-1], [0], [3], [-4]]
    assert measure_errors(margins, np.array([1, 1, 1, 0, -1]), errorFunction="binary") == {
        "binerr": 0.25
    }
    probabilities = [[0.9], [0.4], [0.2], [0.7]]
    assert measure_errors(probabilities, np.array([1, 1, 0, 0]), nn.BCECriterion()) == {
        "binerr": 0.5
    }


def test_multilabel_errors(measure_errors):
    scores, labels = (
        [[1, -1], [1, 1], [-1, -1], [-1, 1]],
        np.array([[1, 0], [0, 0], [1, 0], [0, 1]]),
    )
    actual = measure_errors(scores, labels, nn.MultiLabelSoftMarginCriterion())
    assert actual == {"labelerr": 3 / 8, "sampleerr": 0.5}


def test_custom_error_function(measure_errors):
    assert measure_errors(SCORES, LABELS) == {}
    assert measure_errors(SCORES, LABELS, errorFunction=lambda y, t: t.sum()) == {"error": 2}
    assert measure_errors(SCORES, LABELS, errorFunction=lambda y, t: {"n": len(y)}) == {"n": 1}
    with pytest.raises(TypeError, match="sum over the batch"):
        measure_errors(SCORES, LABELS, errorFunction=lambda y, t: None)


@pytest.mark.parametrize("count", [100, 3 * 33, 3 * 65 + 1])
def test_every_deferred_batch_is_counted(measure_errors, count):
    generator = np.random.default_rng(count)
    scores, labels = generator.normal(size=(count, 4)), generator.integers(4, size=count)
    actual = measure_errors(scores, labels, errorFunction="multiclass")
    assert actual == {"top1err": (scores.argmax(1) != labels).mean(), "top5err": 0}


@pytest.mark.parametrize("row", [[np.nan] * 3, [9, np.nan, 0]])
def test_nan_scores_count_as_multiclass_errors(measure_errors, row):
    actual = measure_errors([row, [1, 0, 0]], np.zeros(2), errorFunction="multiclass")
    assert actual == {"top1err": 0.5, "top5err": 0.5}


def test_nan_outputs_count_as_binary_errors(measure_errors):
    outputs = np.full((2, 1), np.nan)
    assert measure_errors(outputs, np.array([1, -1]), errorFunction="binary") == {"binerr": 1}
    actual = measure_errors(outputs, np.array([1, 0]), errorFunction="multilabel")
    assert actual == {"labelerr": 1, "sampleerr": 1}


@pytest.mark.parametrize(
    ("criterion", "output_shape", "target_shape", "expected"),
    [
        (nn.MSECriterion(), (3, 1), (3,), (3, 1)),
        (nn.MSECriterion(), (3,), (3, 1), (3,)),
        (NoLoss(), (3, 1), (3,), (3, 1)),
        (nn.CrossEntropyCriterion(), (3, 4), (3, 1), (3,)),
        (nn.MultiCriterion().add(nn.MSECriterion()), (3, 1), (3,), (3, 1)),
        (nn.SequencerCriterion(nn.MSECriterion()), (3, 2, 1), (3, 2), (3, 2, 1)),
        (nn.SequencerCriterion(nn.CrossEntropyCriterion()), (3, 2, 4), (3, 2, 1), (3, 2)),
    ],
)
def test_error_function_gets_targets_in_the_shape_of_the_criterion(
    measure_errors, criterion, output_shape, target_shape, expected
):
    actual = measure_errors(
        np.zeros(output_shape),
        np.zeros(target_shape),
        criterion,
        errorFunction=lambda output, targets: len(output) * (targets.shape == expected),
    )
    assert actual == {"error": 1}


def test_error_function_gets_each_target_of_a_table_reshaped(fit):
    criterion = nn.ParallelCriterion().add(nn.MSECriterion()).add(nn.CrossEntropyCriterion())
    data = [np.zeros((3, 1)), np.zeros((3, 4))], [np.zeros(3), np.zeros((3, 1))]
    shapes = []

    def record_shapes(output, targets):
        shapes.extend(target.shape for target in targets)
        return 0

    fit(nn.Identity(), criterion, None, data, errorFunction=record_shapes)
    assert shapes == [(3, 1), (3,)]
