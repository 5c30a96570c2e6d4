"""Torch7's plain gradient step: `updateParameters` and `backwardUpdate`."""

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from optim.runtime import Array
from optim.runtime.context import run_with

from .. import kernels
from ..trees import ArrayTree
from .arrays import copy_tree
from .cache import get_cache
from .component import is_user_defined
from .forward import run_locked
from .hooks import ACTIVE_HOOKS, Hooks, RowGradient
from .multipliers import LEARNING_RATE_ATTRIBUTE, get_named_parameters
from .views import find_regions, is_same_view

if TYPE_CHECKING:
    from .module import Module

MIN_SPARSE_SIZE = 1 << 17  # elements; passes over a smaller table cost less than an eager backward


def accumulate_rows(gradient: Array, row_gradient: RowGradient) -> None:
    """Add to some rows of `gradient`, or hand them to the `backwardUpdate` that is running."""
    hooks = ACTIVE_HOOKS.get()
    if hooks and hooks.row_gradients and id(gradient) in hooks.row_gradients:
        hooks.row_gradients[id(gradient)].append(row_gradient)
    else:
        kernels.add_rows(gradient, *row_gradient)


def update_parameters(
    model: Module, rate: float, row_gradients: dict[int, list[RowGradient]] | None = None
) -> None:
    """`row_gradients` take the place of the gradient arrays whose ids are their keys."""
    weights, gradients = model.parameters()
    weight_by_gradient = {id(g): w for w, g in zip(weights, gradients, strict=True)}
    factors = {
        id(get_named_parameters(module).get(name)): factor
        for module in model.listModules()
        for name, factor in getattr(module, LEARNING_RATE_ATTRIBUTE, {}).items()
    }
    for region in find_regions(gradients):
        for gradient in _remove_duplicates(region.arrays):
            weight = weight_by_gradient[id(gradient)]
            if not (factor := factors.get(id(weight), 1)):
                continue
            if row_gradients and id(gradient) in row_gradients:
                for indices, rows, scale, skipped_row in row_gradients[id(gradient)]:
                    kernels.add_rows(weight, indices, rows, -rate * factor * scale, skipped_row)
            else:
                kernels.add_scaled(weight, gradient, -rate * factor)


def _remove_duplicates(arrays: Collection[Array]) -> list[Array]:
    """`arrays` without those that are the same view as an earlier one, or its transpose."""
    distinct: list[Array] = []
    for array in arrays:
        if not any(is_same_view(array, a) or is_same_view(array.T, a) for a in distinct):
            distinct.append(array)
    return distinct


def run_backward_update(model: Module, input: ArrayTree, gradOutput: ArrayTree, rate: float) -> Any:
    """Step down the gradient of one backward pass, and leave the gradient arrays as they are."""
    gradients = model.parameters()[1]
    row_gradients: dict[int, list[RowGradient]] = {
        id(gradient): [] for gradient in _find_sparse_gradients(model, gradients)
    }
    dense_gradients = [gradient for gradient in gradients if id(gradient) not in row_gradients]
    backups = copy_tree(dense_gradients)
    try:
        if not row_gradients:
            model.zeroGradParameters()
            gradInput = model.backward(input, gradOutput)
            model.updateParameters(rate)
            return gradInput
        cache = get_cache(model)
        for gradient in dense_gradients:
            run_locked(cache, gradient.fill, 0)
        hooks = (ACTIVE_HOOKS.get() or Hooks())._replace(row_gradients=row_gradients)
        gradInput = run_with(ACTIVE_HOOKS, hooks, model.backward, input, gradOutput)
        run_locked(cache, update_parameters, model, rate, row_gradients)
        return gradInput
    finally:
        for gradient, values in zip(dense_gradients, backups, strict=True):
            gradient[...] = values


def _find_sparse_gradients(model: Module, gradients: list[Array]) -> list[Array]:
    """The large ones among `gradients` that layers change only with `accumulate_rows`."""
    if is_user_defined(model.updateParameters):
        return []
    sparse_counts = Counter(
        id(module.gradWeight)
        for module in model.listModules()
        if module._has_row_gradient and module._builtin and not module._has_user_computation
    )
    total_counts = Counter(map(id, gradients))
    return [
        array
        for array, *overlapping in (region.arrays for region in find_regions(gradients))
        if array.size >= MIN_SPARSE_SIZE
        and not overlapping
        and sparse_counts[id(array)] == total_counts[id(array)]
    ]
