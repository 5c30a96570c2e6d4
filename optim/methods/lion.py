"""Lion."""

from dataclasses import dataclass

import numpy as np

from ..formulas import update_formula
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import BelowOne, Table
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
    learningRate: Rate = 1e-4
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.99


_SCHEMA = FirstOrderSchema("lion", Options, "t", "m")


def lion(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One Lion step (Chen et al., 2023), with decoupled weight decay.

        x <- x - learningRate * (sign(beta1 * m + (1 - beta1) * g) + weightDecay * x)
        m <- beta2 * m + (1 - beta2) * g

    Updates x in place, and returns x and [the loss before the step].
    """
    options, state, step, operands = _SCHEMA.begin_step(x, config, state)
    loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    mean = get_state_vector(_SCHEMA.method, state, "m", x)
    constants = options.beta1, options.beta2, FLUSH_THRESHOLDS[x.itemsize]
    _apply_update(x, gradient, *operands, mean, *constants, out=(x, mean))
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
    beta1: float,
    beta2: float,
    threshold: float,
) -> tuple[Array, Array]:
    direction = np.sign(beta1 * mean + (1 - beta1) * gradient)
    direction = add_decay(direction, x, decay, decay_factors, l1)
    return apply_step(x, direction, rate, rates), update_average(mean, gradient, beta2, threshold)
