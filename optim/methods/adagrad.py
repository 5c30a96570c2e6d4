"""Adagrad."""

from dataclasses import dataclass

import numpy as np

from ..formulas import update_formula
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import Fraction, NonNegative, Table
from .first_order import (
    FLUSH_THRESHOLDS,
    FirstOrderSchema,
    StepOptions,
    StepResult,
    add_decay,
    apply_step,
    flush_to_zero,
)


@dataclass(frozen=True)
class Options(StepOptions):
    epsilon: NonNegative = 1e-10
    rho: Fraction = 1.0


_SCHEMA = FirstOrderSchema("adagrad", Options, "evalCounter", "paramVariance")


def adagrad(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One Adagrad step (Duchi, Hazan and Singer, 2011).

        s <- rho * s + g**2
        x <- x - learningRate * g / (sqrt(s) + epsilon)

    Updates x in place, and returns x and [the loss before the step].
    """
    options, state, step, operands = _SCHEMA.begin_step(x, config, state)
    loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    square_sum = get_state_vector(_SCHEMA.method, state, "paramVariance", x)
    constants = options.rho, options.epsilon, FLUSH_THRESHOLDS[x.itemsize]
    _apply_update(x, gradient, *operands, square_sum, *constants, out=(x, square_sum))
    state["evalCounter"] = step + 1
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
    square_sum: Array,
    rho: float,
    epsilon: float,
    threshold: float,
) -> tuple[Array, Array]:
    gradient = add_decay(gradient, x, decay, decay_factors, l1)
    square_sum = flush_to_zero(rho * square_sum + gradient * gradient, threshold)
    return apply_step(x, gradient / (np.sqrt(square_sum) + epsilon), rate, rates), square_sum
