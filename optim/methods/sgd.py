"""Stochastic gradient descent."""

from dataclasses import dataclass
from typing import Annotated

from ..formulas import update_formula
from ..freezing import select_trainable
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import Flag, NonNegative, Table
from ..validation import require_fraction
from .first_order import (
    FLUSH_THRESHOLDS,
    FirstOrderSchema,
    StepOptions,
    StepResult,
    add_decay,
    apply_step,
    flush_to_zero,
    scale_step,
)


@dataclass(frozen=True)
class Options(StepOptions):
    momentum: NonNegative = 0.0
    dampening: Annotated[float | None, require_fraction] = None
    nesterov: Flag = False
    rateInMomentum: Flag = False

    def __post_init__(self) -> None:
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError(
                'optim.sgd: nesterov needs a momentum above 0 and "dampening": 0, got momentum '
                f"{self.momentum} and dampening {self.dampening} "
                "(dampening defaults to the momentum)"
            )


_SCHEMA = FirstOrderSchema("sgd", Options, "evalCounter", "dfdx")


def sgd(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One step of gradient descent. As in Torch7, `dampening` defaults to `momentum`.

        v <- momentum * v + (1 - dampening) * g      (the first v is g)
        x <- x - learningRate * v                    (nesterov: g + momentum * v in place of v)

    So a momentum of 0.9 alone averages the gradients, and steady steps are a tenth of those that
    most libraries take; add `"dampening": 0` for their rule. With `rateInMomentum` the rate
    multiplies g before it enters v, as in Caffe, so a new rate takes effect gradually.

    Updates x in place, and returns x and [the loss before the step].
    """
    options, state, step, operands = _SCHEMA.begin_step(x, config, state)
    loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    momentum = options.momentum
    if momentum:
        dampening = momentum if options.dampening is None else options.dampening
        gain = 1.0 - dampening if "dfdx" in state else 1.0
        velocity = get_state_vector(_SCHEMA.method, state, "dfdx", x)
        _apply_momentum_update(
            x,
            gradient,
            *operands,
            velocity,
            momentum,
            gain,
            options.nesterov,
            options.rateInMomentum,
            FLUSH_THRESHOLDS[x.itemsize],
            out=(x, velocity),
        )
    else:
        _apply_plain_update(x, gradient, *operands, out=x)
    state["evalCounter"] = step + 1
    return x, [loss]


@update_formula
def _apply_plain_update(
    x: Array,
    gradient: Array,
    rate: float,
    rates: Array | None,
    decay: float | None,
    decay_factors: Array | None,
    l1: bool,
) -> Array:
    return apply_step(x, add_decay(gradient, x, decay, decay_factors, l1), rate, rates)


@update_formula
def _apply_momentum_update(
    x: Array,
    gradient: Array,
    rate: float,
    rates: Array | None,
    decay: float | None,
    decay_factors: Array | None,
    l1: bool,
    velocity: Array,
    momentum: float,
    gain: float,
    nesterov: bool,
    rate_in_momentum: bool,
    threshold: float,
) -> tuple[Array, Array]:
    update = add_decay(gradient, x, decay, decay_factors, l1)
    if rate_in_momentum:
        update = scale_step(update, rate, rates)
    velocity = flush_to_zero(momentum * velocity + gain * update, threshold)
    step = update + momentum * velocity if nesterov else velocity
    if not rate_in_momentum:
        step = scale_step(step, rate, rates)
    return select_trainable(x - step, x, rates), velocity
