"""RMSProp."""

from dataclasses import dataclass

import numpy as np

from ..formulas import update_formula
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import Fraction, NonNegative, Table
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
    learningRate: Rate = 1e-2
    alpha: Fraction = 0.99
    epsilon: NonNegative = 1e-8
    initialMean: NonNegative = 0.0


_SCHEMA = FirstOrderSchema("rmsprop", Options, "evalCounter", "m")


def rmsprop(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One RMSProp step.

        m <- alpha * m + (1 - alpha) * g**2          (m starts at initialMean)
        x <- x - learningRate * g / (sqrt(m) + epsilon)

    Updates x in place, and returns x and [the loss before the step].
    """
    options, state, step, operands = _SCHEMA.begin_step(x, config, state)
    loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    mean_square = get_state_vector(_SCHEMA.method, state, "m", x, options.initialMean)
    constants = options.alpha, options.epsilon, FLUSH_THRESHOLDS[x.itemsize]
    _apply_update(x, gradient, *operands, mean_square, *constants, out=(x, mean_square))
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
    alpha: float,
    epsilon: float,
    threshold: float,
) -> tuple[Array, Array]:
    gradient = add_decay(gradient, x, decay, decay_factors, l1)
    mean_square = update_average(mean_square, gradient * gradient, alpha, threshold)
    return apply_step(x, gradient / (np.sqrt(mean_square) + epsilon), rate, rates), mean_square
