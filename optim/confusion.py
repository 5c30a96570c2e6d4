"""A classifier's confusion matrix, and the metrics derived from it."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from .files import PathLike
from .plotting import PLAIN_TEXT, Figure, create_single_plot, escape_control_characters, save_figure
from .runtime import is_array, to_host
from .validation import require_integer

_MAX_LABELLED_CLASSES = 30


class ConfusionMatrix:
    """mat[t, p] counts the samples of class t that were predicted as class p.

    Give the number of classes or their names. Classes count from 0, and samples whose target is
    `ignoreIndex` are skipped. A prediction that contains NaN is an error: it is counted as the
    class after the target, cyclically. `updateValids` (or printing) computes, as fractions:

    - `valids`: each class's recall, NaN for a class with no samples; `averageValid`: their mean;
    - `unionvalids`: each class's intersection over union; `averageUnionValid`: their mean;
    - `totalValid`: the accuracy.
    """

    def __init__(
        self,
        nclasses: int | Iterable[object],
        classes: Iterable[object] | None = None,
        ignoreIndex: int | None = None,
    ) -> None:
        if isinstance(nclasses, Iterable) and not isinstance(nclasses, str):
            classes = list(nclasses)
            nclasses = len(classes)
        self.nclasses: int = require_integer("ConfusionMatrix: the number of classes", nclasses)
        self.classes = [] if classes is None else list(classes)
        if classes is not None and len(self.classes) != self.nclasses:
            raise ValueError(f"ConfusionMatrix: {len(self.classes)} names for {nclasses} classes")
        self.ignoreIndex = ignoreIndex
        self.mat = np.zeros((self.nclasses, self.nclasses), np.int64)
        self.zero()

    def zero(self) -> None:
        self.mat.fill(0)
        self.valids = np.zeros(self.nclasses)
        self.unionvalids = np.zeros(self.nclasses)
        self.totalValid = self.averageValid = self.averageUnionValid = 0.0

    def add(self, prediction: ArrayLike, target: ArrayLike) -> None:
        """Count one sample. Each argument is a class, or a vector with a score per class."""
        size = self.nclasses
        if (
            type(prediction) is np.ndarray
            and prediction.shape == (size,)
            and isinstance(target, (int, np.integer))
            and 0 <= target < size
            and target != self.ignoreIndex
        ):  # fast path for the per-sample training loop
            predicted = prediction.argmax()  # the index of a NaN, if there is one
            if not math.isnan(prediction[predicted]):
                self.mat[int(target), predicted] += 1
                return
        self._add_labels(
            self._convert_sample("prediction", prediction), self._convert_sample("target", target)
        )

    def batchAdd(self, predictions: ArrayLike, targets: ArrayLike) -> None:
        """Count N samples. Each argument holds classes (N,) or scores (N, nclasses)."""
        arrays = [
            self._convert_to_array("predictions", predictions),
            self._convert_to_array("targets", targets),
        ]
        # Axes of size 1 are dropped, so the other array decides what (1, nclasses) holds.
        if all(values.size == 1 or self._is_single_row(values) for values in arrays):
            self.add(*arrays)
            return
        predicted, expected = map(self._convert_batch, ("predictions", "targets"), arrays)
        if len(predicted) != len(expected):
            raise ValueError(
                f"ConfusionMatrix: predictions of shape {arrays[0].shape} hold {len(predicted)} "
                f"samples, but targets of shape {arrays[1].shape} hold {len(expected)}"
            )
        self._add_labels(predicted, expected)

    def updateValids(self) -> None:
        true_positives, false_negatives, false_positives, _ = self._count_outcomes()
        self.valids = _compute_ratio(true_positives, true_positives + false_negatives)
        self.unionvalids = _compute_ratio(
            true_positives, true_positives + false_negatives + false_positives
        )
        has_samples = true_positives + false_negatives > 0
        self.totalValid = float(_compute_ratio(true_positives.sum(), self.mat.sum()))
        self.averageValid = float(_compute_ratio(self.valids[has_samples].sum(), has_samples.sum()))
        self.averageUnionValid = float(
            _compute_ratio(self.unionvalids[has_samples].sum(), has_samples.sum())
        )

    def sensitivity(self) -> np.ndarray:
        """TP / (TP + FN) of each class."""
        true_positives, false_negatives, _, _ = self._count_outcomes()
        return _compute_ratio(true_positives, true_positives + false_negatives)

    def specificity(self) -> np.ndarray:
        """TN / (TN + FP) of each class."""
        _, _, false_positives, true_negatives = self._count_outcomes()
        return _compute_ratio(true_negatives, true_negatives + false_positives)

    def positivePredictiveValue(self) -> np.ndarray:
        """TP / (TP + FP) of each class: its precision."""
        true_positives, _, false_positives, _ = self._count_outcomes()
        return _compute_ratio(true_positives, true_positives + false_positives)

    def matthewsCorrelation(self) -> np.ndarray:
        """The correlation of prediction and target for each class, 0 where either is constant."""
        tp, fn, fp, tn = self._count_outcomes()
        denominator = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        return np.nan_to_num(_compute_ratio(tp * tn - fp * fn, denominator))

    def __repr__(self) -> str:
        total = self.mat.sum()
        accuracy = f", {self.mat.trace() / total:.2%} correct" if total else ""
        return f"<ConfusionMatrix of {self.nclasses} classes and {total} samples{accuracy}>"

    def __str__(self) -> str:
        self.updateValids()
        width = max(8, len(str(self.mat.max())) + 1)
        lines = ["ConfusionMatrix:"]
        for index, row in enumerate(self.mat.tolist()):
            opening = "[[" if index == 0 else " ["
            closing = "]]" if index == self.nclasses - 1 else "] "
            counts = "".join(f"{number:{width}d}" for number in row)
            name = (
                f"\t[class: {escape_control_characters(self.classes[index])}]"
                if self.classes
                else ""
            )
            lines.append(f"{opening}{counts}{closing}  {100 * self.valids[index]:.3f}% {name}")
        lines += [
            f" + average row correct: {100 * self.averageValid:.14g}% ",
            f" + average rowUcol correct (VOC measure): {100 * self.averageUnionValid:.14g}% ",
            f" + global correct: {100 * self.totalValid:.14g}%",
        ]
        return "\n".join(lines)

    def render(self, sortmode: str | None = None, *, path: PathLike | None = None) -> Figure:
        """Draw the matrix, each row shaded by its fractions, and return the matplotlib Figure.

        `sortmode` "score" or "occurrence" puts the best or the most frequent class first. With
        `path` the plot is saved too, in the format of its suffix.
        """
        self.updateValids()
        totals = self.mat.sum(axis=1)
        sort_keys = {None: np.zeros(self.nclasses), "score": -self.valids, "occurrence": -totals}
        if sortmode not in sort_keys:
            raise ValueError(f'render: sortmode is "score", "occurrence" or None, not {sortmode!r}')
        order = np.argsort(sort_keys[sortmode], kind="stable")
        counts = self.mat[np.ix_(order, order)]
        row_fractions = counts / np.maximum(totals[order, None], 1)

        side_inches = 3 + 0.35 * min(self.nclasses, _MAX_LABELLED_CLASSES)
        figure, axes = create_single_plot(side_inches, side_inches)
        axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="predicted", ylabel="target", title=f"{self.totalValid:.2%} correct")
        ticks = range(0, self.nclasses, math.ceil(self.nclasses / _MAX_LABELLED_CLASSES))
        names = [
            escape_control_characters(self.classes[k] if self.classes else k) for k in order[ticks]
        ]
        axes.set_xticks(ticks, names, rotation=90 if max(map(len, names)) > 3 else 0, **PLAIN_TEXT)
        axes.set_yticks(ticks, names, **PLAIN_TEXT)
        if self.nclasses <= _MAX_LABELLED_CLASSES:
            for row, column in np.argwhere(counts):
                color = "white" if row_fractions[row, column] > 0.5 else "black"
                axes.text(
                    column, row, counts[row, column], color=color, size=8, ha="center", va="center"
                )
        if path is not None:
            save_figure(figure, path)
        return figure

    def _count_outcomes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each class's true positives, false negatives, false positives and true negatives."""
        true_positives = self.mat.diagonal().astype(np.float64)
        false_negatives = self.mat.sum(axis=1) - true_positives
        false_positives = self.mat.sum(axis=0) - true_positives
        return (
            true_positives,
            false_negatives,
            false_positives,
            self.mat.sum() - true_positives - false_negatives - false_positives,
        )

    @staticmethod
    def _convert_to_array(name: str, values: ArrayLike) -> np.ndarray:
        if isinstance(values, list | tuple) and any(is_array(v) and v.ndim for v in values):
            raise TypeError(f"ConfusionMatrix: {name} is a list of arrays; join it with np.stack")
        values = to_host(values)
        if values.dtype.kind not in "fiub":
            raise TypeError(f"ConfusionMatrix: {name} must hold numbers, got {values.dtype}")
        return values

    def _is_single_row(self, values: np.ndarray) -> bool:
        return values.ndim > 1 and len(values) == 1 and values.squeeze().shape == (self.nclasses,)

    def _convert_sample(self, name: str, values: ArrayLike) -> np.ndarray:
        values = self._convert_to_array(name, values)
        if values.size == 1:
            return values.reshape(1)
        if values.squeeze().shape == (self.nclasses,):
            return _find_top_classes(values.reshape(1, -1))
        raise ValueError(
            f"ConfusionMatrix: one sample's {name} is a class or {self.nclasses} scores, got "
            f"shape {values.shape}; for several samples use batchAdd"
        )

    def _convert_batch(self, name: str, values: np.ndarray) -> np.ndarray:
        squeezed = np.atleast_1d(values.squeeze())
        if squeezed.ndim == 1:
            return squeezed
        if squeezed.shape[1:] == (self.nclasses,):
            return _find_top_classes(squeezed)
        raise ValueError(
            f"ConfusionMatrix: {name} must have shape (N,) or (N, {self.nclasses}), "
            f"got {values.shape}"
        )

    def _add_labels(self, predicted: np.ndarray, expected: np.ndarray) -> None:
        if self.ignoreIndex is not None:
            counted = expected != self.ignoreIndex
            predicted, expected = predicted[counted], expected[counted]
        if predicted.dtype.kind == "f" and self.nclasses > 1:
            wrong_classes = (expected.astype(np.float64) + 1) % self.nclasses
            predicted = np.where(np.isnan(predicted), wrong_classes, predicted)
        for name, labels in (("target", expected), ("predicted class", predicted)):
            valid = (labels >= 0) & (labels < self.nclasses)
            if labels.dtype.kind == "f":
                valid &= labels == np.floor(labels)
            if not valid.all():
                raise ValueError(
                    f"ConfusionMatrix: {name} {labels[~valid][0]} is not an integer from 0 to "
                    f"{self.nclasses - 1} (classes count from 0)"
                )
        np.add.at(self.mat, (expected.astype(np.intp), predicted.astype(np.intp)), 1)


def _find_top_classes(scores: np.ndarray) -> np.ndarray:
    """The index of the highest score in each row, or NaN for a row that contains NaN."""
    classes = scores.argmax(axis=1)
    has_nan = np.isnan(scores[np.arange(len(scores)), classes])
    return np.where(has_nan, np.nan, classes) if has_nan.any() else classes


def _compute_ratio(numerator: ArrayLike, total: ArrayLike) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.divide(numerator, total)
