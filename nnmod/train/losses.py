"""Losses of micro-batches that add up to the loss of their batch.

A mean over samples is split by the micro-batches' sizes. A likelihood with class weights or ignored
labels is divided by the total weight of its labels, its normalizer, and is split by that.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from optim.problem import Loss
from optim.runtime import to_host

from ..core.arrays import zeros_like
from ..core.axes import run_batched
from ..core.criterion import Criterion
from ..core.step import get_batch_size
from ..criterions import (
    ClassNLLCriterion,
    CrossEntropyCriterion,
    MultiCriterion,
    ParallelCriterion,
    SequencerCriterion,
)
from ..trees import ArrayTree, iter_leaves, map_arrays

type Fraction = tuple[Loss, Loss]  # a numerator and a denominator, which may be on a GPU


class Term(NamedTuple):
    """One summand of a loss: weight * criterion(output, target)."""

    weight: float
    criterion: Criterion
    output: Any
    target: Any


def is_sample_mean(criterion: Criterion) -> bool:
    """Whether no part of `criterion` divides by the total weight of a batch's labels."""
    components = criterion._collect_descendants()
    return not any(getattr(component, "_shares_divisor", False) for component in components)


def iter_terms(
    criterion: Criterion, output: ArrayTree | None, target: ArrayTree | None
) -> Iterator[Term]:
    """Terms that add up to `criterion`, split until each has at most one normalizer.

    `output` or `target` may be None, if the caller does not need its parts.
    """
    children = [] if is_sample_mean(criterion) else _split_criterion(criterion, output, target)
    if not children:
        yield Term(1.0, criterion, output, target)
    for child in children:
        for term in iter_terms(child.criterion, child.output, child.target):
            yield term._replace(weight=child.weight * term.weight)


def _split_criterion(
    criterion: Criterion, output: ArrayTree | None, target: ArrayTree | None
) -> list[Term]:
    if not criterion._builtin:
        return []
    if isinstance(criterion, SequencerCriterion) and criterion.paddingValue is None:
        step_count = next(iter_leaves([output, target])).shape[1]
        weight = 1 / step_count if criterion.sizeAverage else 1.0
        steps = (map_arrays(lambda a, t=t: a[:, t], [output, target]) for t in range(step_count))
        return [Term(weight, criterion.criterion, *step) for step in steps]
    if isinstance(criterion, MultiCriterion | ParallelCriterion):
        return split_weighted_sum(criterion, output, target)
    return []


def split_weighted_sum(
    criterion: MultiCriterion | ParallelCriterion,
    output: ArrayTree | None,
    target: ArrayTree | None,
) -> list[Term]:
    """One term for each of the criterions that `criterion` adds up."""
    outputs = [output] * len(criterion.criterions)
    targets = [target] * len(criterion.criterions)
    if isinstance(criterion, ParallelCriterion):
        if output is not None:
            outputs = list(output)
        if target is not None and not criterion.repeatTarget:
            targets = list(target)
    entries = zip(criterion.weights, criterion.criterions, outputs, targets, strict=True)
    return [Term(*entry) for entry in entries]


def check_splittable(criterion: Criterion, target: ArrayTree | None) -> None:
    for term in iter_terms(criterion, None, target):
        if not (is_sample_mean(term.criterion) or isinstance(term.criterion, ClassNLLCriterion)):
            raise ValueError(
                f"fit: this {type(term.criterion).__name__} divides by the weight of a batch's "
                "labels in a way that cannot be split over sub-batches, GPUs or ranks; give the "
                "criterion inside it sizeAverage=False"
            )


def find_probability_terms(
    criterion: Criterion, output: ArrayTree, target: ArrayTree | None
) -> set[int]:
    """The ids of the criterions whose targets are probabilities, which only `output` shows."""
    terms = iter_terms(criterion, output, target)
    return {id(term.criterion) for term in terms if _has_probabilities(term)}


def _has_probabilities(term: Term) -> bool:
    criterion = term.criterion
    if not isinstance(criterion, CrossEntropyCriterion) or is_sample_mean(criterion):
        return False
    return run_batched(criterion._has_probabilities, term.output, term.target)


def compute_normalizers(
    criterion: Criterion,
    target: ArrayTree | None,
    sample_count: int,
    probability_ids: Collection[int],
) -> np.ndarray:
    """The divisor of each term, for a micro-batch of `sample_count` samples."""
    normalizers = [
        _compute_normalizer(term, sample_count, id(term.criterion) in probability_ids)
        for term in iter_terms(criterion, None, target)
    ]
    return np.array(normalizers, np.float64)


def _compute_normalizer(term: Term, sample_count: int, has_probabilities: bool) -> float:
    criterion = term.criterion
    if (
        not isinstance(criterion, ClassNLLCriterion)
        or has_probabilities
        or is_sample_mean(criterion)
    ):
        return sample_count
    labels = to_host(term.target)
    labels = labels[labels != criterion.ignoreIndex]
    if criterion.weights is None:
        return labels.size
    # The criterion itself reports a label that is out of range.
    return to_host(criterion.weights).take(labels.astype(int), mode="clip").sum()


def compute_reweighted_loss(
    criterion: Criterion, output: ArrayTree, target: ArrayTree | None, factors: np.ndarray
) -> tuple[Loss, ArrayTree]:
    """`criterion.sumOverSamples`, with each term multiplied by its factor."""
    total = 0.0
    gradient = zeros_like(output)
    terms = iter_terms(criterion, output, target)
    gradient_views = (term.output for term in iter_terms(criterion, gradient, None))
    for term, view, factor in zip(terms, gradient_views, factors, strict=True):
        scale = float(term.weight * factor)
        loss, term_gradient = term.criterion.sumOverSamples(term.output, term.target)
        total += loss * scale
        for array, addend in zip(iter_leaves(view), iter_leaves(term_gradient), strict=True):
            array += addend * scale
    return total, gradient


def compute_loss_fractions(
    criterion: Criterion, output: ArrayTree, target: ArrayTree | None
) -> list[Fraction]:
    """Each term's loss as a numerator and a denominator, both of which add up over batches."""
    sample_count = get_batch_size(output)
    fractions: list[Fraction] = []
    for term in iter_terms(criterion, output, target):
        loss = term.criterion.sumOverSamples(term.output, term.target)[0]
        normalizer = float(_compute_normalizer(term, sample_count, _has_probabilities(term)))
        fractions.append((loss * float(term.weight * normalizer / sample_count), normalizer))
    return fractions
