"""What `optim.levenbergMarquardt` needs from a closure besides its products."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from optim.curvature import build_matrix
from optim.runtime import Array, namespace

from ..trees import ArrayTree, iter_leaves, map_arrays
from .axes import run_batched, run_with_axis_roles
from .criterion import Criterion
from .devices import copy_into
from .module import Module

if TYPE_CHECKING:
    from .closure import closure

# Far from any usual target, so that a loss which is quadratic only near its minimum is detected.
_PROBE_SCALE = 2.0**20


def _compute_gradients(criterion: Criterion, targets: object, output: ArrayTree) -> list[Array]:
    _, gradient = run_batched(
        lambda: run_with_axis_roles(None, (), criterion.sumOverSamples, output, targets)
    )
    return list(iter_leaves(gradient))


def find_square_weights(
    criterion: Criterion, output: ArrayTree, targets: object
) -> list[Array] | None:
    """For each array y of `output`, w such that the batch's summed loss is sum(w (y - t)^2) / 2.

    Returns None for any other loss. This tests the criterion's gradient instead of its class, so it
    covers sums of criterions, padded sequences and a user's own.
    """
    compute_gradients = functools.partial(_compute_gradients, criterion, targets)

    def create_probe(values: Array | float, like: Array) -> Array:
        return namespace(like).asarray(np.full(like.shape, values, np.float64))

    generator = np.random.default_rng(0)
    zeros = map_arrays(functools.partial(create_probe, 0.0), output)
    random = map_arrays(lambda y: create_probe(generator.uniform(-1, 1, y.shape), y), output)
    probes = [map_arrays(lambda y, s=sign: s * _PROBE_SCALE * y, random) for sign in (1, -1)]
    try:
        with np.errstate(all="ignore"):
            offsets = compute_gradients(zeros)
            upper = compute_gradients(map_arrays(lambda y: y + _PROBE_SCALE, zeros))
            probe_gradients = list(map(compute_gradients, probes))
    except ValueError:  # a loss of probabilities rejects the probes
        return None
    weights = [(high - offset) / _PROBE_SCALE for high, offset in zip(upper, offsets, strict=True)]
    for probe, gradients in zip(probes, probe_gradients, strict=True):
        for y, gradient, weight, offset in zip(
            iter_leaves(probe), gradients, weights, offsets, strict=True
        ):
            tolerance = 256 * np.finfo(gradient.dtype).eps * (weight * _PROBE_SCALE + abs(offset))
            is_affine = abs(offset + weight * y - gradient) <= tolerance
            has_minimum = (weight > 0) | ((weight == 0) & (offset == 0))
            if not (is_affine & has_minimum).all():
                return None
    return weights


def check_least_squares(step: closure) -> None:
    if step.output is None:
        step(step.model.getParameters()[0])
    if find_square_weights(step.criterion, step.output, step.targets) is None:
        raise ValueError(
            f"this {type(step.criterion).__name__} is not a least-squares criterion, a weighted "
            "sum of (output - target)^2 such as MSECriterion. For other losses, use "
            'optim.newtonCG with {"curvature": "gaussNewton"}'
        )


def compute_secant(step: closure, x: Array, v: Array) -> Array:
    """J^T W (y(x + v) - y(x)), up to third order in `v`, for a least-squares criterion."""
    origin = x.copy()
    try:
        # Unlike a second forward pass, the midpoint's derivative has no cancellation or new noise.
        change = step.outputJacobianProduct(origin + v / 2, v)
    finally:
        copy_into(step.model.getParameters()[0], origin)
    # The criterion's gradient is affine. A large argument keeps the targets' rounding negligible.
    peak = max(float(abs(y).max()) for y in iter_leaves(change))
    scale = _PROBE_SCALE / peak if 0 < peak < np.inf else 1.0
    upper, lower = (
        _compute_gradients(
            step.criterion,
            step.targets,
            map_arrays(lambda y, factor=factor: factor * y.astype(np.float64), change),
        )
        for factor in (scale, -scale)
    )
    weighted = ((a - b) / (2 * scale * len(a)) for a, b in zip(upper, lower, strict=True))
    return step.outputGradientProduct(x, map_arrays(lambda _: next(weighted), change))


@functools.singledispatch
def compute_gauss_newton_matrix(
    model: Module, step: closure, x: Array, indices: np.ndarray
) -> Array:
    """The rows and columns `indices` of the Gauss-Newton matrix, from one product each.

    `nnmod.tools.gauss_newton`, which knows the layers, registers a faster way for networks.
    """
    return build_matrix(functools.partial(step.gaussNewtonProduct, x), x, indices)
