"""Learning-rate schedules. Each function returns `schedule(i)`, the rate of step i, from 0.

Pass one as the `learningRate` of a first-order method, or call it yourself with an epoch.
"""

import bisect
import math
from collections.abc import Iterable

from .methods.first_order import Schedule
from .validation import (
    require_count,
    require_finite,
    require_fraction,
    require_integer,
    require_non_negative,
)


def constant(rate: float) -> Schedule:
    """rate"""
    rate = require_non_negative("a schedule's rate", rate)
    return lambda i: rate


def step(rate: float, stepSize: int, gamma: float = 0.1) -> Schedule:
    """rate * gamma ** (i // stepSize)"""
    stepSize = require_integer("schedules.step: stepSize", stepSize)
    decay = exponential(rate, gamma)
    return lambda i: decay(i // stepSize)


def multistep(rate: float, milestones: Iterable[int], gamma: float = 0.1) -> Schedule:
    """rate * gamma ** (the number of milestones <= i)"""
    sorted_milestones = sorted(
        require_count("schedules.multistep: a milestone", value) for value in milestones
    )
    decay = exponential(rate, gamma)
    return lambda i: decay(bisect.bisect_right(sorted_milestones, i))


def exponential(rate: float, gamma: float) -> Schedule:
    """rate * gamma ** i"""
    gamma = require_non_negative("a schedule's gamma", gamma)
    return _scale_schedule(rate, lambda i: gamma**i)


def inverse(rate: float, gamma: float, power: float = 1.0) -> Schedule:
    """rate / (1 + gamma * i) ** power"""
    gamma = require_non_negative("schedules.inverse: gamma", gamma)
    power = require_finite("schedules.inverse: power", power)
    return _scale_schedule(rate, lambda i: (1 + gamma * i) ** -power)


def polynomial(rate: float, steps: int, power: float = 1.0) -> Schedule:
    """rate * (1 - i / steps) ** power, with i limited to `steps`."""
    steps = require_integer("schedules.polynomial: steps", steps)
    power = require_non_negative("schedules.polynomial: power", power)
    return _scale_schedule(rate, lambda i: (1 - min(i, steps) / steps) ** power)


def sigmoid(rate: float, midpoint: float, gamma: float) -> Schedule:
    """rate / (1 + exp(-gamma * (i - midpoint))), which falls if gamma is negative."""
    midpoint = require_finite("schedules.sigmoid: midpoint", midpoint)
    gamma = require_finite("schedules.sigmoid: gamma", gamma)

    def compute_factor(i: int) -> float:
        z = gamma * (i - midpoint)
        return math.exp(min(z, 0)) / (1 + math.exp(-abs(z)))  # neither exponent can overflow

    return _scale_schedule(rate, compute_factor)


def cosine(rate: float, steps: int, finalRate: float = 0.0) -> Schedule:
    """finalRate + (rate - finalRate) * (1 + cos(pi * i / steps)) / 2, then finalRate."""
    rate = require_non_negative("schedules.cosine: rate", rate)
    steps = require_integer("schedules.cosine: steps", steps)
    finalRate = require_non_negative("schedules.cosine: finalRate", finalRate)
    return lambda i: (
        finalRate + (rate - finalRate) * (1 + math.cos(math.pi * min(i / steps, 1))) / 2
    )


def warmup(schedule: Schedule | float, steps: int, startFactor: float = 0.0) -> Schedule:
    """Rise linearly from startFactor * schedule(0) for `steps` steps; then schedule(i - steps)."""
    main_schedule = schedule if callable(schedule) else constant(schedule)
    steps = require_count("schedules.warmup: steps", steps)
    start_factor = require_fraction("schedules.warmup: startFactor", startFactor)
    return lambda i: (
        main_schedule(i - steps)
        if i >= steps
        else main_schedule(0) * (start_factor + (1 - start_factor) * i / steps)
    )


def _scale_schedule(rate: float, factor: Schedule) -> Schedule:
    rate = require_non_negative("a schedule's rate", rate)
    return lambda i: rate * factor(i)
