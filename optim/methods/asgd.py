"""Averaged stochastic gradient descent."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..formulas import vector_formula
from ..problem import Feval, Loss, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import NonNegative, Table
from .first_order import (
    FirstOrderSchema,
    Rate,
    Schedule,
    StepOptions,
    add_decay,
    apply_step,
    require_rate,
)


@dataclass(frozen=True)
class Options(StepOptions):
    learningRate: Rate = 1e-4
    eta0: Annotated[float | Schedule | None, require_rate] = None
    lambda_: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6

    def __post_init__(self) -> None:
        if self.eta0 is not None:
            if self.learningRate not in (Options.learningRate, self.eta0):
                raise ValueError(
                    "optim.asgd: eta0 and learningRate are the same option, so give only one; "
                    f"got {self.eta0!r} and {self.learningRate!r}"
                )
            object.__setattr__(self, "learningRate", self.eta0)


_SCHEMA = FirstOrderSchema("asgd", Options, "t", "ax")


def asgd(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[Loss], Array]:
    """One step of averaged gradient descent (Bottou's), with t counting steps from 0.

        eta = eta0 / (1 + lambda * eta0 * t) ** alpha
        x <- (1 - lambda * eta) * x - eta * g
        a <- a + (x - a) / max(1, t - t0)

    Updates x in place, and returns x, [the loss before the step] and the average a, which is the
    array in the state and not a copy.
    """
    options, state, step, (rate, *operands) = _SCHEMA.begin_step(x, config, state)
    loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
    average = get_state_vector(_SCHEMA.method, state, "ax", x)
    rate /= (1 + options.lambda_ * rate * step) ** options.alpha
    average_weight = 1 / max(1.0, step - options.t0)
    _apply_update(
        x, gradient, rate, *operands, average, options.lambda_, average_weight, out=(x, average)
    )
    state["t"] = step + 1
    return x, [loss], average


@vector_formula
def _apply_update(
    x: Array,
    gradient: Array,
    rate: float,
    rates: Array | None,
    decay: float | None,
    decay_factors: Array | None,
    l1: bool,
    average: Array,
    shrinkage: float,
    average_weight: float,
) -> tuple[Array, Array]:
    x = apply_step(x, add_decay(gradient, x, decay, decay_factors, l1) + shrinkage * x, rate, rates)
    return x, np.where(average_weight == 1, x, average + average_weight * (x - average))
