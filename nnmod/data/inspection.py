"""Summary statistics and warnings for a dataset."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from optim.files import PathLike
from optim.runtime import to_host

from ..trees import iter_leaves
from .batching import count_sample_elements, epochOrder, scan_dataset
from .datasets import Batch, Dataset, read_batch
from .image_checks import diagnose_layout, is_image_batch
from .image_grid import plot_image_grid
from .sources import Source, asDataset
from .transforms import MomentAccumulator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_CLASSES = 100_000
_MAX_LISTED_CLASSES = 20
_MAX_EXAMPLE_COUNT = 256
_MAX_EXAMPLE_ELEMENTS = 1 << 22


@dataclass
class Inspection:
    """The result of `inspect`. It prints as the summary followed by the warnings."""

    summary: str = field(repr=False)
    warnings: list[str]
    labelCounts: dict[int, int] | None = field(repr=False)
    figure: "Figure | None" = field(repr=False)  # noqa: UP037 (matplotlib is optional)

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"Warning: {warning}" for warning in self.warnings)])


def inspect(dataset: Source, picture: PathLike | bool = False, verbose: bool = True) -> Inspection:
    """Read every sample once, and print shapes, ranges, label counts and warnings.

    `picture` is a file to which a grid of images is written, or True to only set `figure`.
    """
    dataset = asDataset(dataset)
    inputs, targets = (list(map(to_host, iter_leaves(tree))) for tree in _read_examples(dataset))
    figure = None
    if picture:
        figure = plot_image_grid(inputs, targets, None if picture is True else picture)
    input_statistics = _create_statistics("inputs", inputs)
    target_statistics = _create_statistics("targets", targets)
    all_statistics = input_statistics + target_statistics
    with np.errstate(invalid="ignore", over="ignore"):
        for batch in scan_dataset(dataset):
            for statistics, array in zip(all_statistics, iter_leaves(batch), strict=True):
                statistics.add_batch(to_host(array))
        lines = [statistics.format_summary() for statistics in all_statistics]
    warnings = [warning for statistics in all_statistics for warning in statistics.get_warnings()]
    for statistics, array in zip(input_statistics, inputs, strict=True):
        is_checkable = is_image_batch(array) and not statistics.nonfinite_count
        if is_checkable and (problem := diagnose_layout(array)):
            warnings.append(f"the {statistics.name} {problem}")
    label_counts = next(
        (
            dict(sorted(item.label_counts.items()))
            for item in target_statistics
            if item.label_counts
        ),
        None,
    )
    summary = "\n".join([f"{len(dataset)} samples", *lines])
    report = Inspection(summary, warnings, label_counts, figure)
    if verbose:
        print(report)
    return report


def _read_examples(dataset: Dataset) -> Batch:
    """A random subset of the samples, since the dataset may be sorted by class."""
    count = np.clip(_MAX_EXAMPLE_ELEMENTS // count_sample_elements(dataset), 1, _MAX_EXAMPLE_COUNT)
    return read_batch(dataset, epochOrder(len(dataset))[:count])


def _create_statistics(role: str, arrays: list[np.ndarray]) -> list[_ArrayStatistics]:
    return [
        _ArrayStatistics(
            role if len(arrays) == 1 else f"{role}[{index}]",
            array,
            count_labels=role == "targets" and math.prod(array.shape[1:]) == 1,
        )
        for index, array in enumerate(arrays)
    ]


class _ArrayStatistics:
    """Running statistics of one input or target array of a dataset."""

    def __init__(self, name: str, examples: np.ndarray, count_labels: bool) -> None:
        self.name = name
        self.reference_sample = examples[0].copy()
        self.sample_count = 0
        self.nonfinite_count = 0
        self.first_nonfinite_index = 0
        self.minimum = math.inf
        self.maximum = -math.inf
        self.is_constant = True
        self.moments = MomentAccumulator(np.where(np.isfinite(examples), examples, 0), axis=None)
        self.label_counts: Counter[int] | None = Counter() if count_labels else None

    def add_batch(self, batch: np.ndarray) -> None:
        finite = np.isfinite(batch).reshape(len(batch), -1).all(axis=1)
        if not self.nonfinite_count:
            self.first_nonfinite_index = self.sample_count + int(finite.argmin())
        self.nonfinite_count += int((~finite).sum())
        self.sample_count += len(batch)
        self.is_constant = self.is_constant and bool((batch == self.reference_sample).all())
        batch = batch[finite]
        if batch.size:
            self.minimum = min(self.minimum, float(batch.min()))
            self.maximum = max(self.maximum, float(batch.max()))
            self.moments.add_batch(batch)
        if self.label_counts is not None:
            values, counts = np.unique(batch, return_counts=True)
            self.label_counts.update(dict(zip(map(int, values), counts.tolist(), strict=True)))
            if (values % 1).any() or len(self.label_counts) > MAX_CLASSES:
                self.label_counts = None

    def format_summary(self) -> str:
        shape = (self.sample_count, *self.reference_sample.shape)
        summary = f"{self.name}: {self.reference_sample.dtype} {shape}"
        if self.moments.count:
            mean = self.moments.compute_mean().item()
            std = self.moments.compute_std().item()
            summary += (
                f", from {self.minimum:g} to {self.maximum:g}, mean {mean:.4g}, std {std:.4g}"
            )
        if self.label_counts and len(self.label_counts) <= _MAX_LISTED_CLASSES:
            entries = (f"{label}: {count}" for label, count in sorted(self.label_counts.items()))
            summary += f"\n  label counts  {', '.join(entries)}"
        elif self.label_counts:
            counts = self.label_counts.values()
            summary += f"\n  {len(counts)} labels, with {min(counts)} to {max(counts)} samples each"
        return summary

    def get_warnings(self) -> list[str]:
        warnings = []
        if self.nonfinite_count:
            warnings.append(
                f"the {self.name} contain NaN or infinity in {self.nonfinite_count} of "
                f"{self.sample_count} samples (first in sample {self.first_nonfinite_index}); "
                "replace the values or remove the samples"
            )
        if self.sample_count > 1 and self.is_constant:
            warnings.append(
                f"the {self.name} are constant across all {self.sample_count} samples; "
                "check the code that wrote them"
            )
        elif self.label_counts and self.minimum == 1:
            warnings.append(
                f"the {self.name} start at 1, but classes count from 0; if they are class "
                "labels from MATLAB or Lua, subtract 1"
            )
        return warnings
