"""Differential evolution."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np

from ..problem import LossFunction, check_point
from ..runtime import Array
from ..tables import Fraction, MethodSchema, NonNegativeInt, Positive, Table
from ..validation import require_finite, require_integer
from .host_search import CandidateEvaluator, create_generator

_MAX_POPULATION_ELEMENTS = 250_000_000


@dataclass(frozen=True)
class Options:
    popsize: Annotated[int | None, partial(require_integer, minimum=3)] = None
    scaleFactor: Positive = 0.7
    crossoverRate: Fraction = 0.9
    maxFEs: Annotated[int | None, require_integer] = None
    minRegion: Annotated[float, require_finite] = -30.0
    maxRegion: Annotated[float, require_finite] = 30.0
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if self.minRegion >= self.maxRegion:
            raise ValueError(
                f"optim.de: minRegion {self.minRegion} must be below maxRegion {self.maxRegion}"
            )


_SCHEMA = MethodSchema("de", Options, ("calls",))


def de(
    feval: LossFunction, x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[float]]:
    """Minimize without a gradient by differential evolution (Storn and Price, 1997).

        mutant = best + scaleFactor * (one member - another)

    Each member takes the mutant's elements with probability `crossoverRate`, and keeps them if it
    is no worse. The population starts as x and uniform draws from `minRegion` to `maxRegion`, and
    may leave that region. `feval` may return the loss alone. Leaves the best point found in x,
    and returns x and the losses of all `maxFEs` evaluations, followed by the loss at x.
    """
    check_point(_SCHEMA.method, x)
    options, _, state = _SCHEMA.read_tables(config, state)
    evaluator = CandidateEvaluator(_SCHEMA.method, feval, x)
    size = evaluator.best.size
    member_count = options.popsize or 10 * size
    max_evaluations = options.maxFEs or 2000 * size
    if not 0 < member_count * size <= _MAX_POPULATION_ELEMENTS:
        raise ValueError(
            f"optim.de: popsize {member_count} times {size} trainable elements must be from 1 to "
            f"{_MAX_POPULATION_ELEMENTS:,}"
        )
    generator = create_generator(options.seed, state)
    with evaluator:
        members = generator.uniform(options.minRegion, options.maxRegion, (member_count, size))
        members[0] = evaluator.best
        member_losses = list(map(evaluator.evaluate_candidate, members[:max_evaluations]))
        losses = member_losses.copy()
        for evaluation in range(member_count, max_evaluations):
            index = evaluation % member_count
            offsets = 1 + generator.choice(member_count - 1, 2, replace=False)
            first, second = members[(index + offsets) % member_count]
            crossover_mask = generator.random(size) < options.crossoverRate
            crossover_mask[generator.integers(size)] = True
            mutant = evaluator.best + options.scaleFactor * (first - second)
            child = np.where(crossover_mask, mutant, members[index])
            losses.append(evaluator.evaluate_candidate(child))
            if losses[-1] <= member_losses[index]:
                members[index] = child
                member_losses[index] = losses[-1]
    return x, [*losses, evaluator.best_loss]
