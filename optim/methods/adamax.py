"""Adamax."""

from dataclasses import dataclass

import numpy as np

from ..formulas import update_formula
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import BelowOne, Fraction, NonNegative, Table
from .first_order import (
    FLUSH_THRESHOLDS,
    FirstOrderSchema,
    Rate,
    StepOptions,
    StepResult,
    add_decay,
    apply_step,
    update_average,
)


@dataclass(frozen=True)
class Options(StepOptions):
    learningRate: Rate = 2e-3
    beta1: BelowOne = 0.9
    beta2: Fraction = 0.999
    epsilon: NonNegative = 1e-38


_SCHEMA = FirstOrderSchema("adamax", Options, "t", "m", "u")


def adamax(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One Adamax step (Kingma and Ba, 2015), with t counting steps from 1.

        m <- beta1 * m + (1 - beta1) * g
        u <- max(beta2 * u, |g| + epsilon)
        x <- x - learningRate / (1 - beta1**t) * m / u

    Updates x in place, and returns x and [the loss before the step].
    """
    options, state, step, (rate, *operands) = _SCHEMA.begin_step(x, config, state)
    loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    mean = get_state_vector(_SCHEMA.method, state, "m", x)
    infinity_norm = get_state_vector(_SCHEMA.method, state, "u", x)
    rate /= 1 - options.beta1 ** (step + 1)
    threshold = FLUSH_THRESHOLDS[x.itemsize]
    epsilon = max(options.epsilon, threshold)  # the default is denormal in float32
    constants = options.beta1, options.beta2, epsilon, threshold
    _apply_update(
        x, gradient, rate, *operands, mean, infinity_norm, *constants, out=(x, mean, infinity_norm)
    )
    state["t"] = step + 1
    return x, [loss]


@update_formula
def _apply_update(
    x: Array,
    gradient: Array,
    rate: float,
    rates: Array | None,
    decay: float | None,
    decay_factors: Array | None,
    l1: bool,
    mean: Array,
    infinity_norm: Array,
    beta1: float,
    beta2: float,
    epsilon: float,
    threshold: float,
) -> tuple[Array, Array, Array]:
    gradient = add_decay(gradient, x, decay, decay_factors, l1)
    mean = update_average(mean, gradient, beta1, threshold)
    infinity_norm = np.maximum(beta2 * infinity_norm, abs(gradient) + epsilon)
    return apply_step(x, mean / infinity_norm, rate, rates), mean, infinity_norm
