"""Adam, and Adam with decoupled weight decay."""

import math
from dataclasses import dataclass

import numpy as np

from ..formulas import update_formula
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import BelowOne, NonNegative, Table
from .first_order import (
    FLUSH_THRESHOLDS,
    FirstOrderSchema,
    StepOptions,
    StepResult,
    add_decay,
    apply_step,
    update_average,
)


@dataclass(frozen=True)
class Options(StepOptions):
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: NonNegative = 1e-8


_ADAM_SCHEMA = FirstOrderSchema("adam", Options, "t", "m", "v")
_ADAMW_SCHEMA = FirstOrderSchema("adamw", Options, "t", "m", "v")


def adam(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One Adam step (Kingma and Ba, 2015), with t counting steps from 1.

        m <- beta1 * m + (1 - beta1) * g
        v <- beta2 * v + (1 - beta2) * g**2
        x <- x - learningRate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + epsilon)

    Updates x in place, and returns x and [the loss before the step].
    """
    return _take_step(_ADAM_SCHEMA, feval, x, config, state)


def adamw(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One AdamW step (Loshchilov and Hutter, 2019): `adam`, with the decay kept out of m and v.

        M = m / (1 - beta1**t),  V = v / (1 - beta2**t)
        x <- x - learningRate * (M / (sqrt(V) + epsilon) + weightDecay * x)

    `weightDecay` defaults to 0, as in every method. Updates x in place, and returns x and
    [the loss before the step].
    """
    return _take_step(_ADAMW_SCHEMA, feval, x, config, state)


def _take_step(
    schema: FirstOrderSchema[Options],
    feval: Feval,
    x: Array,
    config: Table | None,
    state: Table | None,
) -> StepResult:
    options, state, step, operands = schema.begin_step(x, config, state)
    loss, gradient = evaluate_objective(schema.method, feval, x)
    mean = get_state_vector(schema.method, state, "m", x)
    mean_square = get_state_vector(schema.method, state, "v", x)
    beta1, beta2 = options.beta1, options.beta2
    decoupled = schema is _ADAMW_SCHEMA
    variance_correction = math.sqrt(1 - beta2 ** (step + 1))
    correction = variance_correction / (1 - beta1 ** (step + 1))
    epsilon = options.epsilon * variance_correction if decoupled else options.epsilon
    constants = beta1, beta2, epsilon, correction, decoupled, FLUSH_THRESHOLDS[x.itemsize]
    _apply_update(x, gradient, *operands, mean, mean_square, *constants, out=(x, mean, mean_square))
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
    mean_square: Array,
    beta1: float,
    beta2: float,
    epsilon: float,
    correction: float,
    decoupled: bool,
    threshold: float,
) -> tuple[Array, Array, Array]:
    if not decoupled:
        gradient = add_decay(gradient, x, decay, decay_factors, l1)
    mean = update_average(mean, gradient, beta1, threshold)
    mean_square = update_average(mean_square, gradient * gradient, beta2, threshold)
    direction = correction * mean / (np.sqrt(mean_square) + epsilon)
    if decoupled:
        direction = add_decay(direction, x, decay, decay_factors, l1)
    return apply_step(x, direction, rate, rates), mean, mean_square
