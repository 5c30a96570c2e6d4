"""Giving targets the shape in which their criterion reads them."""

import numpy as np

from optim.runtime import Shape, is_array

from ..core.axes import run_batched
from ..core.criterion import Criterion, KernelCriterion
from ..criterions import MultiCriterion, ParallelCriterion, SequencerCriterion
from ..trees import ArrayTree
from .losses import split_weighted_sum


def reshape_for_criterion(
    criterion: Criterion, output: ArrayTree, target: ArrayTree | None
) -> ArrayTree | None:
    """`target` with axes of size 1 added or removed as `criterion` does. Values are unchanged.

    A function that combines `output` with the result element by element then cannot broadcast.
    """
    if isinstance(criterion, MultiCriterion | ParallelCriterion) and target is not None:
        terms = split_weighted_sum(criterion, output, target)
        targets = [reshape_for_criterion(t.criterion, t.output, t.target) for t in terms]
        is_table_of_targets = (
            isinstance(criterion, ParallelCriterion) and not criterion.repeatTarget
        )
        return targets if is_table_of_targets else targets[0]
    if not is_array(target):
        return target
    for shape in _list_candidate_shapes(criterion, output, target):
        if _squeeze_shape(shape) == _squeeze_shape(target.shape):
            return target.reshape(shape)
    return target


def _list_candidate_shapes(
    criterion: Criterion, output: ArrayTree, target: ArrayTree
) -> list[Shape]:
    """The shapes that the target may have, the most specific first."""
    shapes = []
    if isinstance(criterion, KernelCriterion) and criterion._builtin:
        checked = run_batched(criterion.checkedTarget, output, target)
        shapes += [checked.shape] if is_array(checked) else []
    if is_array(output):
        shapes.append(output.shape)  # one target for each output element
        if isinstance(criterion, SequencerCriterion):
            shapes.append(output.shape[:2] + output.shape[3:])  # one label for each time step
        elif (class_axis := getattr(criterion, "classAxis", None)) is not None:
            shapes.append(tuple(np.delete(output.shape, class_axis)))
    return shapes


def _squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
