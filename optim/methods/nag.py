"""Nesterov's accelerated gradient."""

from dataclasses import dataclass

from ..formulas import update_formula
from ..freezing import select_trainable
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import Positive, Table
from .first_order import (
    FLUSH_THRESHOLDS,
    FirstOrderSchema,
    StepOptions,
    StepResult,
    add_decay,
    flush_to_zero,
    scale_step,
)


@dataclass(frozen=True)
class Options(StepOptions):
    momentum: Positive = 0.9


_SCHEMA = FirstOrderSchema("nag", Options, "evalCounter", "dfdx")


def nag(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One step of Nesterov's accelerated gradient (in the form of Sutskever et al., 2013).

        v <- momentum * v - learningRate * g(x + momentum * v)
        x <- x + v

    Updates x in place, and returns x and [the loss at the look-ahead point].
    """
    options, state, step, operands = _SCHEMA.begin_step(x, config, state)
    velocity = get_state_vector(_SCHEMA.method, state, "dfdx", x)
    rates = operands[1]
    _apply_momentum(x, velocity, options.momentum, rates, out=x)
    try:
        loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    except BaseException:  # undo the look-ahead, so that an interrupted call leaves x unchanged
        _apply_momentum(x, velocity, -options.momentum, rates, out=x)
        raise
    _apply_update(
        x,
        gradient,
        *operands,
        velocity,
        options.momentum,
        FLUSH_THRESHOLDS[x.itemsize],
        out=(x, velocity),
    )
    state["evalCounter"] = step + 1
    return x, [loss]


@update_formula
def _apply_momentum(x: Array, velocity: Array, momentum: float, rates: Array | None) -> Array:
    return select_trainable(x + momentum * velocity, x, rates)


@update_formula
def _apply_update(
    x: Array,
    gradient: Array,
    rate: float,
    rates: Array | None,
    decay: float | None,
    decay_factors: Array | None,
    l1: bool,
    velocity: Array,
    momentum: float,
    threshold: float,
) -> tuple[Array, Array]:
    step = scale_step(add_decay(gradient, x, decay, decay_factors, l1), rate, rates)
    return select_trainable(x - step, x, rates), flush_to_zero(
        momentum * velocity - step, threshold
    )
