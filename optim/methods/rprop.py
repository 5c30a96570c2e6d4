"""Resilient backpropagation."""

from dataclasses import dataclass

import numpy as np

from ..formulas import update_formula
from ..problem import Feval, Loss, evaluate_objective, get_state_vector
from ..runtime import Array
from ..tables import Fraction, Limit, NonNegative, Positive, PositiveInt, Table
from .first_order import FirstOrderSchema, Rate, StepOptions, StepResult, add_decay, apply_step


@dataclass(frozen=True)
class Options(StepOptions):
    learningRate: Rate = 1.0
    stepsize: Positive = 0.1
    etaplus: Positive = 1.2
    etaminus: Fraction = 0.5
    stepsizemin: NonNegative = 1e-6
    stepsizemax: Limit = 50.0
    niter: PositiveInt = 1

    def __post_init__(self) -> None:
        if self.stepsizemin > self.stepsizemax:
            raise ValueError(
                f"optim.rprop: stepsizemin {self.stepsizemin} > stepsizemax {self.stepsizemax}"
            )


_SCHEMA = FirstOrderSchema("rprop", Options, "evalCounter", "delta", "stepsizes")


def rprop(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """`niter` steps of Rprop (Riedmiller and Braun, 1993), for gradients of a whole data set.

        x <- x - learningRate * size * sign(g)

    Each element's size starts at `stepsize`, and grows by `etaplus` while its gradient keeps its
    sign. When the sign flips, the size shrinks by `etaminus` and the element skips one step.

    Updates x in place, and returns x and the loss before each step.
    """
    losses: list[Loss] = []
    while True:
        options, state, step, operands = _SCHEMA.begin_step(x, config, state)
        loss, gradient = evaluate_objective(_SCHEMA.method, feval, x)
        previous_signs = get_state_vector(_SCHEMA.method, state, "delta", x)
        step_sizes = get_state_vector(_SCHEMA.method, state, "stepsizes", x, options.stepsize)
        constants = options.etaplus, options.etaminus, options.stepsizemin, options.stepsizemax
        _apply_update(
            x,
            gradient,
            *operands,
            previous_signs,
            step_sizes,
            *constants,
            out=(x, previous_signs, step_sizes),
        )
        state["evalCounter"] = step + 1
        losses.append(loss)
        if len(losses) >= options.niter:
            return x, losses


@update_formula
def _apply_update(
    x: Array,
    gradient: Array,
    rate: float,
    rates: Array | None,
    decay: float | None,
    decay_factors: Array | None,
    l1: bool,
    previous_signs: Array,
    step_sizes: Array,
    growth_factor: float,
    shrink_factor: float,
    min_size: float,
    max_size: float,
) -> tuple[Array, Array, Array]:
    sign = np.sign(add_decay(gradient, x, decay, decay_factors, l1))
    agreement = sign * previous_signs
    step_sizes = np.where(
        agreement > 0,
        growth_factor * step_sizes,
        np.where(agreement < 0, shrink_factor * step_sizes, step_sizes),
    )
    step_sizes = np.clip(step_sizes, min_size, max_size)
    sign = np.where(agreement < 0, 0.0, sign)
    return apply_step(x, step_sizes * sign, rate, rates), sign, step_sizes
