"""Nonlinear conjugate gradients."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..formulas import vector_formula
from ..freezing import preserve_frozen
from ..problem import (
    NON_FINITE,
    SEARCH_FAILED,
    Feval,
    add_scaled,
    check_point,
    compute_dot,
    convert_loss,
    evaluate_objective,
    evaluate_slope,
)
from ..runtime import Array
from ..tables import AboveOne, BelowOne, Flag, Fraction, Limit, MethodSchema, PositiveInt, Table
from ..validation import require_limit


@dataclass(frozen=True)
class Options:
    maxIter: PositiveInt = 20
    maxEval: Annotated[float | None, require_limit] = None
    rho: BelowOne = 0.01
    sig: Fraction = 0.5
    int_: BelowOne = 0.1
    ext: AboveOne = 3.0
    ratio: Limit = 100.0
    verbose: Flag = False


_SCHEMA = MethodSchema("cg", Options, ("stopReason",))
_METHOD = _SCHEMA.method
_MAX_EXTRA_TRIALS = 50


class _Point(NamedTuple):
    t: float
    loss: float
    slope: float


def cg(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[float], int]:
    """Polak-Ribiere conjugate gradients with the line search of Rasmussen's `minimize`.

        d <- -g + d * g . (g - g_old) / (g_old . g_old)
        x <- x + t * d

    The call makes about `maxEval` evaluations (default 1.25 * `maxIter`), at most `maxIter` in
    one search. A search that fails, or finds only non-finite losses, ends the call with x at the
    last accepted point; `state["stopReason"]` says why. Updates x in place, and returns x, the
    losses from the first point on, and the number of evaluations.
    """
    check_point(_METHOD, x)
    options, _, state = _SCHEMA.read_tables(config, state)
    with preserve_frozen(x) as frozen:
        minimizer = _Minimizer(frozen.mask_objective(_METHOD, feval), x, options)
        state["stopReason"] = minimizer.minimize()
    if options.verbose:
        print(f"<optim.cg> {state['stopReason']}")
    return x, minimizer.losses, minimizer.evaluation_count


class _Minimizer:
    """One call of cg. `origin` is the last accepted point, and `gradient` the latest evaluated."""

    def __init__(self, feval: Feval, x: Array, options: Options) -> None:
        self.feval = feval
        self.x = x
        self.options = options
        loss, self.gradient = evaluate_objective(_METHOD, feval, x)
        self.losses = [convert_loss(_METHOD, loss)]
        self.origin = x.copy()
        self.direction = -self.gradient
        self.evaluation_count = 1
        self.saw_non_finite = False

    def minimize(self) -> str:
        """Iterate, and return the reason for stopping."""
        options = self.options
        direction = self.direction
        max_evaluations = options.maxEval or 1.25 * options.maxIter
        squared_norm = compute_dot(direction, direction)
        slope = -squared_norm
        t = 1 / (1 + squared_norm)
        if not (math.isfinite(self.losses[0]) and math.isfinite(squared_norm)):
            return NON_FINITE
        while self.evaluation_count < max_evaluations:
            if squared_norm == 0:
                return "gradient is zero"
            previous_gradient = self.gradient.copy()  # feval may reuse its array
            start = _Point(0.0, self.losses[-1], slope)
            accepted = None
            try:
                accepted = self.search_line(
                    start, t, min(options.maxIter, max_evaluations - self.evaluation_count - 1)
                )
            finally:
                if accepted is None:
                    self.x[...] = self.origin
            if accepted is None:
                if self.saw_non_finite:
                    return NON_FINITE
                return (
                    SEARCH_FAILED if self.evaluation_count < max_evaluations else "reached maxEval"
                )
            self.origin[...] = self.x
            self.losses.append(accepted.loss)

            gradient = self.gradient
            previous_squared_norm = squared_norm
            squared_norm = compute_dot(gradient, gradient)
            beta = (squared_norm - compute_dot(gradient, previous_gradient)) / previous_squared_norm
            _update_direction(direction, beta, gradient, out=direction)
            slope = compute_dot(gradient, direction)
            if not -math.inf < slope < 0:
                direction[...] = -gradient
                slope = -squared_norm
            t = accepted.t * (min(options.ratio, start.slope / slope) if slope else 1.0)
        return "reached maxEval"

    def search_line(self, start: _Point, t: float, remaining_trials: float) -> _Point | None:
        """Find a step that meets the Wolfe-Powell conditions, starting with t."""
        options = self.options
        self.saw_non_finite = False

        def is_overshoot(point: _Point) -> bool:
            violates_decrease = point.loss > start.loss + point.t * options.rho * start.slope
            return violates_decrease or point.slope > -options.sig * start.slope

        previous_point = start
        point = self.evaluate_step(t)
        upper_bound = math.inf
        while True:
            while is_overshoot(point) and remaining_trials > 0:
                upper_bound = point.t
                point = self.evaluate_step(
                    _interpolate_step(previous_point, point, point.loss > start.loss, options)
                )
                remaining_trials -= 1
            if is_overshoot(point):
                return None
            if point.slope > options.sig * start.slope:
                return point
            # As in Torch7, a fractional count skips zero, so an extrapolation may continue.
            if remaining_trials == 0 or remaining_trials < -_MAX_EXTRA_TRIALS:
                return None
            t = _extrapolate_step(previous_point, point, upper_bound, options)
            previous_point = point
            point = self.evaluate_step(t)
            remaining_trials -= 1

    def evaluate_step(self, t: float) -> _Point:
        add_scaled(self.origin, t, self.direction, out=self.x)
        loss, slope, self.gradient = evaluate_slope(_METHOD, self.feval, self.x, self.direction)
        self.evaluation_count += 1
        self.saw_non_finite |= loss == math.inf
        return _Point(t, loss, slope)


def _fit_cubic(previous_point: _Point, point: _Point) -> tuple[float, float, float]:
    """(a, b, sqrt(b^2 - a c)) of the cubic whose slope at point.t + z is (a z^2 + 2 b z + c) / w^2.

    Here w is the distance between the two points.
    """
    offset = np.float64(previous_point.t - point.t)
    a = 6 * (point.loss - previous_point.loss) / offset + 3 * (point.slope + previous_point.slope)
    b = 3 * (previous_point.loss - point.loss) - offset * (previous_point.slope + 2 * point.slope)
    return a, b, np.sqrt(b * b - a * point.slope * offset * offset)


@np.errstate(all="ignore")
def _interpolate_step(
    previous_point: _Point, point: _Point, loss_increased: bool, options: Options
) -> float:
    """A step between the two points, by a quadratic fit if the loss increased, else a cubic one."""
    offset: float = np.float64(previous_point.t - point.t)  # divides by zero without raising
    if loss_increased:
        curvature = previous_point.slope * offset + point.loss - previous_point.loss
        increment = offset - 0.5 * previous_point.slope * offset * offset / curvature
    else:
        a, b, root = _fit_cubic(previous_point, point)
        increment = (root - b) / a
    if not math.isfinite(increment):
        increment = offset / 2
    return float(point.t + max(min(increment, options.int_ * offset), (1 - options.int_) * offset))


@np.errstate(all="ignore")
def _extrapolate_step(
    previous_point: _Point, point: _Point, upper_bound: float, options: Options
) -> float:
    """A step past `point` by a cubic fit, below `upper_bound`, which is known to overshoot."""
    gap = point.t - previous_point.t
    headroom = upper_bound - point.t
    bounded = upper_bound < math.inf
    _, b, root = _fit_cubic(previous_point, point)
    increment = -point.slope * gap * gap / (b + root)
    max_increment = headroom if bounded else point.t * (options.ext - 1)
    if not 0 <= increment <= max_increment:
        increment = headroom / 2 if bounded else max_increment
    elif increment < gap * options.int_:
        increment = gap * options.int_
    elif bounded:
        increment = max(increment, headroom * (1 - options.int_))
    return float(point.t + increment)


@vector_formula
def _update_direction(direction: Array, beta: float, gradient: Array) -> Array:
    return beta * direction - gradient
