"""Validating a criterion's target and copying it to the input buffer of a graph on the CPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..execution.compiled import copy_input
from ..trees import ArrayTree

if TYPE_CHECKING:
    from .criterion import KernelCriterion

MAX_LISTED_LABEL_COUNT = 128  # beyond it, NumPy validates labels faster than a set does

type TargetLoader = Callable[[KernelCriterion, Any], None]
"""Takes the criterion and the caller's target."""


def create_target_loader(criterion: KernelCriterion, input: ArrayTree, buffer: Any) -> TargetLoader:
    """A loader for `criterion` and equal ones, whose input has the shapes of `input`."""

    def load_target(criterion: KernelCriterion, target: object) -> None:
        copy_input(buffer, criterion.checkedTarget(input, target))

    if type(buffer) is not np.ndarray:
        return load_target
    valid_labels = find_valid_labels(criterion, input, buffer)
    if valid_labels is None or buffer.size > MAX_LISTED_LABEL_COUNT or buffer.ndim > 1:
        return load_target
    shape = buffer.shape

    # In a step of a small model, `checkedTarget` would take as long as a pass through the layers.

    def load_label(criterion: KernelCriterion, target: Any) -> None:
        if isinstance(target, (np.number, int)) and target in valid_labels:
            buffer[()] = target
        else:
            load_target(criterion, target)

    def load_labels(criterion: KernelCriterion, target: Any) -> None:
        is_vector = type(target) is np.ndarray and target.shape == shape
        if is_vector and target.dtype.kind in "fiu" and valid_labels.issuperset(target.tolist()):
            buffer[...] = target
        else:
            load_target(criterion, target)

    return load_labels if shape else load_label


def find_valid_labels(
    criterion: KernelCriterion, input: ArrayTree, buffer: Any
) -> frozenset[object] | None:
    """`_get_valid_labels`, if one class defines both that summary and `checkedTarget`."""
    owner = next(base for base in type(criterion).__mro__ if "checkedTarget" in vars(base))
    return (
        criterion._get_valid_labels(input, buffer) if "_get_valid_labels" in vars(owner) else None
    )
