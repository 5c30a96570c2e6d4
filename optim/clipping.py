"""Gradient clipping. It wraps the closure, so it works with every method."""

import numpy as np

from .formulas import vector_formula
from .freezing import select_trainable
from .methods.first_order import resolve_rates
from .problem import Feval, Loss, evaluate_objective
from .runtime import Array
from .runtime.registry import get_multipliers
from .validation import require_limit

_METHOD = "optim.clipped"


def clipped(
    feval: Feval,
    maxNorm: float | None = None,
    maxValue: float | None = None,
    learningRates: Array | None = None,
) -> Feval:
    """`feval` with its gradient clipped, first element by element and then by its norm.

        g <- clip(g, -maxValue, maxValue)
        g <- g * min(1, maxNorm / |g|)

    The gradient is zero at elements that the model or `learningRates` freezes. The array that
    `feval` returns is not modified, and nothing synchronizes with the GPU. The result has no
    curvature products, as those of `feval` are not derivatives of the clipped gradient.
    """
    if maxNorm is None and maxValue is None:
        raise ValueError(f"{_METHOD}: give maxNorm, maxValue or both")
    max_norm = None if maxNorm is None else require_limit(f"{_METHOD}: maxNorm", maxNorm)
    max_value = None if maxValue is None else require_limit(f"{_METHOD}: maxValue", maxValue)

    def evaluate_clipped(x: Array) -> tuple[Loss, Array]:
        loss, gradient = evaluate_objective(_METHOD, feval, x)
        rates = get_multipliers(x).learning_rates
        if learningRates is not None:
            rates = resolve_rates(_METHOD, x, learningRates, rates)
        if max_norm is None:
            return loss, _clip_values(gradient, max_value, rates)
        # Squaring an exploding gradient would overflow, so divide it by its peak first.
        peak = _compute_magnitude.max(gradient, max_value, rates)
        square_sum = _compute_relative_square.sum(gradient, max_value, rates, peak)
        return loss, _clip_norm(gradient, max_value, rates, peak, square_sum, max_norm)

    return evaluate_clipped


@vector_formula
def _clip_values(gradient: Array, max_value: float | None, rates: Array | None) -> Array:
    if max_value is not None:
        gradient = np.clip(gradient, -max_value, max_value)
    return select_trainable(gradient, 0.0, rates)


@vector_formula
def _compute_magnitude(gradient: Array, max_value: float | None, rates: Array | None) -> Array:
    return np.maximum(abs(_clip_values.function(gradient, max_value, rates)), 1e-30)


@vector_formula
def _compute_relative_square(
    gradient: Array, max_value: float | None, rates: Array | None, peak: Array
) -> Array:
    return (_clip_values.function(gradient, max_value, rates) / peak) ** 2


@vector_formula
def _clip_norm(
    gradient: Array,
    max_value: float | None,
    rates: Array | None,
    peak: Array,
    square_sum: Array,
    max_norm: float,
) -> Array:
    gradient = _clip_values.function(gradient, max_value, rates)
    max_peak = max_norm / np.sqrt(np.maximum(square_sum, 1.0))
    return np.where(peak <= max_peak, gradient, gradient / peak * max_peak)
