"""optim.ConfusionMatrix."""

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from sklearn import metrics

import optim

SPECIAL_NAMES = ["$\\oops{$", "_hidden", "=1+1"]
TARGETS = np.array([0, 2, 2])
PREDICTED = np.array([0, 1, 2])
COUNTS = [[1, 0, 0], [0, 0, 0], [0, 1, 1]]
FORMATS = {
    "labels": lambda labels: labels,
    "list": lambda labels: labels.tolist(),
    "floats": lambda labels: labels.astype(np.float32),
    "column": lambda labels: labels.astype(np.uint8)[:, None],
    "scores": lambda labels: np.eye(3)[labels] - 2,
    "channels": lambda labels: np.eye(3)[labels][:, :, None, None],
}


@pytest.mark.parametrize("target_format", FORMATS)
@pytest.mark.parametrize("prediction_format", FORMATS)
def test_every_input_format_gives_the_same_counts(prediction_format, target_format):
    predictions, targets = FORMATS[prediction_format](PREDICTED), FORMATS[target_format](TARGETS)
    batched, per_sample, in_batches_of_one = (optim.ConfusionMatrix(3) for _ in range(3))
    batched.batchAdd(predictions, targets)
    for i in range(3):
        per_sample.add(predictions[i], targets[i])
        in_batches_of_one.batchAdd(predictions[i : i + 1], targets[i : i + 1])
    assert (
        batched.mat.tolist() == per_sample.mat.tolist() == in_batches_of_one.mat.tolist() == COUNTS
    )


@pytest.mark.parametrize(
    ("call", "prediction", "target", "message"),
    [
        ("add", np.ones(3), 3, "target 3 is not an integer from 0 to 2"),
        ("add", np.ones(3), -1, "target -1"),
        ("add", np.ones(4), 1, r"shape \(4,\)"),
        ("batchAdd", [0, 1], [0, 1.5], "target 1.5"),
        ("batchAdd", [0, 1], [0, np.nan], "target nan"),
        ("batchAdd", [0, 0.7], [0, 1], "predicted class 0.7"),
        ("batchAdd", np.ones((4, 3)), [0, 1], "hold 4 samples"),
        ("batchAdd", np.ones((4, 3)), [0], "hold 4 samples"),
        ("batchAdd", np.array([0, 2, 1]), [0], "hold 3 samples"),
        ("batchAdd", np.ones((2, 5)), [0, 1], r"\(N, 3\)"),
        ("batchAdd", [np.ones(3), np.ones(3)], [0, 1], "np.stack"),
        ("batchAdd", [0, 1], ["cat", "dog"], "must hold numbers"),
    ],
)
def test_invalid_samples_are_not_counted(call, prediction, target, message):
    confusion = optim.ConfusionMatrix(3)
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(confusion, call)(prediction, target)
    assert not confusion.mat.any()


def test_ignored_targets_are_skipped_and_zero_resets():
    confusion = optim.ConfusionMatrix(2, ignoreIndex=-1)
    confusion.batchAdd([0, 1, 1], [0, -1, 1])
    confusion.add(np.ones(2), -1)
    assert confusion.mat.tolist() == [[1, 0], [0, 1]]
    confusion.zero()
    assert not confusion.mat.any()
    assert "global correct: nan%" in str(confusion)


def test_metrics_match_scikit_learn():
    targets, predicted = np.random.default_rng(0).integers(2, size=(2, 50))
    confusion = optim.ConfusionMatrix(2)
    confusion.batchAdd(predicted, targets)
    precision, recall, *_ = metrics.precision_recall_fscore_support(
        targets, predicted, average=None
    )
    np.testing.assert_allclose(confusion.positivePredictiveValue(), precision)
    np.testing.assert_allclose(confusion.sensitivity(), recall)
    np.testing.assert_allclose(confusion.specificity(), recall[::-1])
    np.testing.assert_allclose(
        confusion.matthewsCorrelation(), metrics.matthews_corrcoef(targets, predicted)
    )


def test_printed_form_matches_torch7():
    confusion = optim.ConfusionMatrix(["cat", "dog"])
    confusion.batchAdd([0, 1, 1, 1], [0, 0, 1, 1])
    assert str(confusion).splitlines() == [
        "ConfusionMatrix:",
        "[[       1       1]   50.000% \t[class: cat]",
        " [       0       2]]  100.000% \t[class: dog]",
        " + average row correct: 75% ",
        " + average rowUcol correct (VOC measure): 58.333333333333% ",
        " + global correct: 75%",
    ]


def test_plot_shows_names_verbatim(tmp_path):
    confusion = optim.ConfusionMatrix(SPECIAL_NAMES)
    confusion.batchAdd(PREDICTED, TARGETS)
    (axes,) = confusion.render("score", path=tmp_path / "c.png").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        SPECIAL_NAMES[k] for k in (0, 2, 1)
    ]
    assert axes.images[0].get_array().tolist() == [[1, 0, 0], [0, 0.5, 0.5], [0, 0, 0]]
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_notebook_displays_the_figure_without_pyplot():
    shown, _ = DisplayFormatter().format(optim.ConfusionMatrix(2).render())
    assert shown["image/png"].startswith(b"\x89PNG")


def test_repr_is_one_line():
    matrix = optim.ConfusionMatrix(3)
    assert repr(matrix) == "<ConfusionMatrix of 3 classes and 0 samples>"
    matrix.batchAdd(PREDICTED, TARGETS)
    assert repr(matrix) == "<ConfusionMatrix of 3 classes and 3 samples, 66.67% correct>"


@pytest.mark.parametrize("row", [[np.nan] * 3, [np.nan, 0, 0], [9, np.nan, 0]])
def test_nan_scores_count_as_errors(row):
    confusion = optim.ConfusionMatrix(3)
    confusion.batchAdd(np.array([row, row, row, [1, 0, 0]]), [0, 1, 2, 0])
    for target in range(3):
        confusion.add(np.array(row), target)
    confusion.updateValids()
    assert confusion.mat.sum(axis=1).tolist() == [3, 2, 2]
    assert confusion.totalValid == 1 / 7
