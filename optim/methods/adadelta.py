"""Adadelta."""

from dataclasses import dataclass

import numpy as np

from ..formulas import update_formula
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import Fraction, Positive, Table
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
    learningRate: Rate = 1.0
    rho: Fraction = 0.9
    eps: Positive = 1e-6


_SCHEMA = FirstOrderSchema("adadelta", Options, "evalCounter", "paramVariance", "accDelta")


def adadelta(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One Adadelta step (Zeiler, 2012).

        s <- rho * s + (1 - rho) * g**2
        d  = g * sqrt((u + eps) / (s + eps))
        u <- rho * u + (1 - rho) * d**2
        x <- x - learningRate * d

    Updates x in place, and returns x and [the loss before the step].
    """
    options, state, step, operands = _SCHEMA.begin_step(x, config, state)
    loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    mean_square = get_state_vector(_SCHEMA.method, state, "paramVariance", x)
    mean_square_step = get_state_vector(_SCHEMA.method, state, "accDelta", x)
    constants = options.rho, options.eps, FLUSH_THRESHOLDS[x.itemsize]
    _apply_update(
        x,
        gradient,
        *operands,
        mean_square,
        mean_square_step,
        *constants,
        out=(x, mean_square, mean_square_step),
    )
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
    mean_square: Array,
    mean_square_step: Array,
    rho: float,
    eps: float,
    threshold: float,
) -> tuple[Array, Array, Array]:
    gradient = add_decay(gradient, x, decay, decay_factors, l1)
    mean_square = update_average(mean_square, gradient * gradient, rho, threshold)
    direction = gradient * np.sqrt((mean_square_step + eps) / (mean_square + eps))
    return (
        apply_step(x, direction, rate, rates),
        mean_square,
        update_average(mean_square_step, direction * direction, rho, threshold),
    )
