"""A criterion applied at every step of a sequence."""

import functools
import math
import numbers
import operator
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np

from optim.runtime import Array, Shape, namespace, to_host

from .. import kernels
from ..core.axes import run_batched
from ..core.checks import validate_integer
from ..core.criterion import Criterion, KernelCriterion, scale_tree
from ..core.targets import reshape_by_samples
from ..trees import ArrayTree, get_shapes, iter_leaves, map_arrays
from .nesting import call_with_error_prefix, validate_criterion

__all__ = ["SequencerCriterion"]

type Mode = Literal["loss", "gradient", "sum_over_samples"]

_ALL_ROWS = slice(None)
_ERROR_PREFIX = "SequencerCriterion: "


class SequencerCriterion(Criterion):
    """sum(criterion(x[t], target[t])) over the steps t of a sequence; with `sizeAverage`, the mean.

    As for the recurrent layers, an input of (T, D) is one sequence and (N, T, D) is a batch; (T,)
    is also one sequence. For steps of any other shape, or a batch (N, T), set the number of axes of
    one sequence with `setNumInputDims`. The target starts with the same T or (N, T). The loss of a
    batch is the sum over its sequences if the criterion's `batchReduction` is "sum", and otherwise
    their mean.

    For sequences of unequal length, fill the targets of the missing steps with `paddingValue`, such
    as -1 for labels or NaN for real numbers. Those steps have no loss and no gradient for any
    input, and `sizeAverage` divides each sequence by its own length.

    A criterion that divides by the total weight of its targets does so per step of a batch.
    """

    numInputDims: int | None = None
    paddingValue: float | None = None

    def __init__(
        self, criterion: Criterion, sizeAverage: bool = False, paddingValue: float | None = None
    ) -> None:
        self.criterion = validate_criterion(self, criterion)
        self.sizeAverage = bool(sizeAverage)
        if not isinstance(paddingValue, numbers.Real | None):
            raise ValueError(f"{_ERROR_PREFIX}paddingValue must be a number, got {paddingValue!r}")
        self.paddingValue = None if paddingValue is None else float(paddingValue)

    def setNumInputDims(self, numInputDims: int) -> Self:
        """Set the number of axes of one sequence, including time. A batch has one more."""
        self.numInputDims = validate_integer(self, "numInputDims", numInputDims)
        return self

    @property
    def batchReduction(self) -> str:
        return "sum" if self.criterion.batchReduction == "sum" else "mean"

    def updateOutput(self, input: ArrayTree, target: object = None) -> float:
        self.output, _ = call_with_error_prefix(
            _ERROR_PREFIX, self._evaluate_steps, input, target, "loss"
        )
        return self.output

    def updateGradInput(self, input: ArrayTree, target: object = None) -> ArrayTree:
        _, self.gradInput = call_with_error_prefix(
            _ERROR_PREFIX, self._evaluate_steps, input, target, "gradient"
        )
        return self.gradInput

    def sumOverSamples(self, input: ArrayTree, target: object) -> tuple[float, ArrayTree]:
        return call_with_error_prefix(
            _ERROR_PREFIX,
            self._evaluate_steps,
            self._convert_input(input),
            target,
            "sum_over_samples",
        )

    def _evaluate_steps(self, input: ArrayTree, target: object, mode: Mode) -> tuple[float, Any]:
        """The loss and the gradient. The one that `mode` does not request is unspecified."""
        leading_shape = self._find_leading_shape(input, is_batch=mode == "sum_over_samples")
        sequence_count = math.prod(leading_shape[:-1])
        step_count = leading_shape[-1]
        row_count = sequence_count * step_count

        def flatten_steps(array: Array) -> Array:
            return kernels.reshape(array, (row_count, *array.shape[len(leading_shape) :]))

        inputs = map_arrays(flatten_steps, input)
        targets = map_arrays(flatten_steps, reshape_by_samples(target, leading_shape))
        groups = list(self._iter_groups(targets, sequence_count, step_count)) if row_count else []
        is_mean = mode != "sum_over_samples" and self.batchReduction == "mean"
        batch_scale = 1 / max(sequence_count, 1) if is_mean else 1.0
        covers_all_rows = len(groups) == 1 and groups[0][0] is _ALL_ROWS
        total_loss = 0.0
        gradient = None
        if mode != "loss" and not covers_all_rows:
            gradient = map_arrays(lambda x: kernels.zeros(x.shape, x), inputs)
        for rows, weight in groups:
            group_input = map_arrays(functools.partial(_select_rows, rows), inputs)
            group_target = map_arrays(operator.itemgetter(rows), targets)
            loss, group_gradient, factor = run_batched(
                self._evaluate_group, group_input, group_target, mode, len(groups) == 1
            )
            scale = factor * weight * batch_scale
            total_loss = total_loss + loss * scale
            if mode == "loss":
                continue
            group_gradient = scale_tree(group_gradient, scale)
            if covers_all_rows:
                gradient = group_gradient
            else:
                _add_rows(gradient, rows, group_gradient)
        if gradient is not None:
            gradient = map_arrays(lambda array, x: kernels.reshape(array, x.shape), gradient, input)
        return total_loss, gradient

    def _find_leading_shape(self, input: ArrayTree, is_batch: bool) -> Shape:
        """(T,) or (N, T). With `is_batch`, the first axis is known to be the batch axis."""
        rank = max(leaf.ndim for leaf in iter_leaves(input))
        sequence_ranks = (1, 2) if self.numInputDims is None else (self.numInputDims,)
        batch_rank = int(is_batch or rank > sequence_ranks[-1])
        if rank - batch_rank not in sequence_ranks:
            raise ValueError(
                f"expected {' or '.join(map(str, sequence_ranks))} axes for one sequence and one "
                f"more for a batch, got {get_shapes(input)}; call setNumInputDims with the number "
                "of axes of one sequence, including the time axis but not the batch axis"
            )
        leading_shapes = {leaf.shape[: batch_rank + 1] for leaf in iter_leaves(input)}
        if len(leading_shapes) > 1:
            raise ValueError(f"the arrays must start with the same axes, got {get_shapes(input)}")
        return leading_shapes.pop()

    def _find_unpadded_rows(self, targets: ArrayTree | None) -> np.ndarray:
        """A mask of the rows in which any target differs from `paddingValue`."""
        padding = self.paddingValue
        if targets is None:
            raise TypeError(f"paddingValue={padding} requires a target, got None")
        masks = []
        for array in map(to_host, iter_leaves(targets)):
            differs = array == array if padding != padding else array != padding  # NaN != NaN
            masks.append(differs.any(axis=tuple(range(1, array.ndim))))
        return np.any(masks, axis=0)

    def _iter_groups(
        self, targets: ArrayTree | None, sequence_count: int, step_count: int
    ) -> Iterator[tuple[slice | np.ndarray, float]]:
        """Groups of rows that the criterion can take as one batch, each with its weight."""
        is_per_step = any(
            isinstance(member, Criterion) and member._shares_divisor
            for member in self.criterion._collect_descendants()
        )
        is_unpadded = None if self.paddingValue is None else self._find_unpadded_rows(targets)
        if is_unpadded is None or is_unpadded.all():
            weight = 1 / max(step_count, 1) if self.sizeAverage else 1.0
            if is_per_step:
                yield from ((slice(step, None, step_count), weight) for step in range(step_count))
            else:
                yield _ALL_ROWS, weight
            return
        rows = np.flatnonzero(is_unpadded)
        lengths = is_unpadded.reshape(sequence_count, step_count).sum(axis=1)
        divisors = lengths[rows // step_count] if self.sizeAverage else np.ones_like(rows)
        keys = divisors * step_count + (rows % step_count if is_per_step else 0)
        for key in np.unique(keys):
            yield rows[keys == key], 1 / int(key // step_count)

    def _evaluate_group(
        self, input: ArrayTree, target: object, mode: Mode, is_only_group: bool
    ) -> tuple[float, Any, int]:
        """The loss and gradient of a batch of steps, and the factor that makes them sums."""
        criterion = self.criterion
        # Any other criterion may rely on its forward directly preceding its backward.
        allows_separate_passes = is_only_group or isinstance(criterion, KernelCriterion)
        if mode == "sum_over_samples" or not (criterion.batchReduction and allows_separate_passes):
            return *criterion.sumOverSamples(input, target), 1
        factor = criterion._batch_factor(len(next(iter_leaves(input))))
        if mode == "loss":
            return criterion.forward(input, target), None, factor
        return 0.0, criterion.backward(input, target), factor


def _as_matrix(array: Array) -> Array:
    return kernels.reshape(array, (len(array), math.prod(array.shape[1:])))


def _select_rows(rows: slice | np.ndarray, array: Array) -> Array:
    if isinstance(rows, slice):
        return array[rows]
    selection = kernels.take_rows(_as_matrix(array), namespace(array).asarray(rows))
    return selection.reshape(len(rows), *array.shape[1:])


def _add_rows(totals: ArrayTree | None, rows: slice | np.ndarray, source: ArrayTree) -> None:
    """total[rows] += values, for each array of `totals`, which are in C order."""
    for total, values in zip(iter_leaves(totals), iter_leaves(source), strict=True):
        if isinstance(rows, slice):
            kernels.add_scaled(total[rows], values)
        else:
            kernels.add_rows(_as_matrix(total), namespace(total).asarray(rows), _as_matrix(values))
