"""A line search for the strong Wolfe conditions."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..freezing import preserve_frozen
from ..problem import Feval, add_scaled, check_point, conform_array, convert_loss, evaluate_slope
from ..runtime import Array
from ..tables import BelowOne, Flag, Fraction, MethodSchema, PositiveInt, Table, Tolerance


@dataclass(frozen=True)
class Options:
    c1: BelowOne = 1e-4
    c2: Fraction = 0.9
    tolX: Tolerance = 1e-9
    maxIter: PositiveInt = 20
    verbose: Flag = False


_SCHEMA = MethodSchema("lswolfe", Options)


class _Point(NamedTuple):
    t: float
    loss: float
    slope: float
    gradient: Array


def lswolfe(
    feval: Feval,
    x: Array,
    t: float,
    d: Array,
    f: float,
    g: Array,
    gtd: float,
    options: Table | None = None,
) -> tuple[float, Array, Array, float, int]:
    """Move x in place to x + t * d, for a step t that meets the strong Wolfe conditions.

        f(x + t * d) <= f + c1 * t * gtd    and    |g(x + t * d) . d| <= c2 * |gtd|

    `t` is the first step to try; `f`, `g` and `gtd` are the loss, gradient and g . d at x. A
    non-finite loss counts as too long a step. If no step qualifies, x ends at the lowest endpoint
    of the bracket, or where it began (t = 0). Returns the loss and gradient there, x, t and the
    number of evaluations.
    """
    check_point(_SCHEMA.method, x)
    settings = _SCHEMA.read_tables(options, None)[0]
    method = _SCHEMA.method
    gradient = conform_array(f"{method}: g", g, x).copy()
    best = start = _Point(0.0, convert_loss(method, f), float(gtd), gradient)
    origin = x.copy()
    with preserve_frozen(x) as frozen:
        direction = frozen.mask_vector(conform_array(f"{method}: d", d, x))
        search = _LineSearch(feval, x, origin, direction, start, settings)
        try:
            best = search.find_step(float(t))
        finally:
            if best.t == 0:
                x[...] = origin
            else:
                add_scaled(origin, best.t, direction, out=x)
    if settings.verbose and search.is_exhausted():
        print("<optim.lswolfe> reached maxIter")
    return best.loss, best.gradient, x, best.t, search.evaluation_count


@dataclass
class _LineSearch:
    feval: Feval
    x: Array
    origin: Array
    direction: Array
    start: _Point
    options: Options
    evaluation_count: int = 0

    def find_step(self, t: float) -> _Point:
        """Increase the step until a point qualifies or a minimum is bracketed."""
        previous = self.start
        point = self.evaluate_step(t)
        while not self.is_exhausted():
            if self.violates_decrease(point) or (
                self.evaluation_count > 2 and point.loss >= previous.loss
            ):
                return self.narrow_bracket(previous, point)
            if self.satisfies_curvature(point):
                return point
            if point.slope >= 0:
                return self.narrow_bracket(previous, point)
            previous, point = point, self.evaluate_step(_extrapolate_step(previous, point))
        return point if point.loss < self.start.loss else self.start

    def narrow_bracket(self, *endpoints: _Point) -> _Point:
        """Shrink an interval that contains a minimum."""
        low, high = sorted(endpoints, key=lambda point: point.loss)
        was_near_endpoint = False
        while not self.is_exhausted() and low.t != high.t:
            left, right = (low, high) if low.t < high.t else (high, low)
            t = _interpolate_step(left, right)
            margin = 0.1 * (right.t - left.t)
            is_near_endpoint = min(right.t - t, t - left.t) < margin
            if is_near_endpoint and (was_near_endpoint or not left.t < t < right.t):
                # Move inwards, or the interval would barely shrink for a second time.
                t = right.t - margin if right.t - t < t - left.t else left.t + margin
                is_near_endpoint = False
            was_near_endpoint = is_near_endpoint

            point = self.evaluate_step(t)
            if self.violates_decrease(point) or point.loss >= low.loss:
                low, high = sorted((low, point), key=lambda point: point.loss)
            elif self.satisfies_curvature(point):
                return point
            else:
                if point.slope * (high.t - low.t) >= 0:
                    high = low
                low = point
            if abs((high.t - low.t) * point.slope) < self.options.tolX:
                break
        return low

    def evaluate_step(self, t: float) -> _Point:
        add_scaled(self.origin, t, self.direction, out=self.x)
        loss, slope, gradient = evaluate_slope(_SCHEMA.method, self.feval, self.x, self.direction)
        self.evaluation_count += 1
        return _Point(t, loss, slope, gradient.copy())  # feval may reuse its array

    def is_exhausted(self) -> bool:
        return self.evaluation_count > self.options.maxIter

    def violates_decrease(self, point: _Point) -> bool:
        return point.loss > self.start.loss + self.options.c1 * point.t * self.start.slope

    def satisfies_curvature(self, point: _Point) -> bool:
        return abs(point.slope) <= -self.options.c2 * self.start.slope


def _fit_cubic(left: _Point, right: _Point) -> tuple[float, float, float]:
    """(a, b, c) of the a u^3 + b u^2 + c u that fits both points, u going from 0 to 1."""
    width = right.t - left.t
    loss_change = right.loss - left.loss
    left_slope = width * left.slope
    right_slope = width * right.slope
    return (
        left_slope + right_slope - 2 * loss_change,
        3 * loss_change - 2 * left_slope - right_slope,
        left_slope,
    )


def _find_local_minimum(a: float, b: float, c: float) -> float:
    """Where the cubic has its local minimum; not finite if it has none."""
    with np.errstate(all="ignore"):
        root = np.sqrt(np.float64(b * b - 3 * a * c))
        return float(-c / (b + root) if b > 0 else (root - b) / (3 * a))


def _interpolate_step(left: _Point, right: _Point) -> float:
    u = _find_local_minimum(*_fit_cubic(left, right))
    if math.isnan(u):
        u = 0.5
    return right.t if u >= 1 else left.t + max(u, 0.0) * (right.t - left.t)


def _extrapolate_step(left: _Point, right: _Point) -> float:
    """The lowest point of the cubic between just past `right` and ten times as far."""
    a, b, c = _fit_cubic(left, right)
    width = right.t - left.t
    if width == 0:
        return right.t
    min_u = 1.01
    max_u = (10 * right.t - left.t) / width
    candidates = [u for u in (min_u, max_u, _find_local_minimum(a, b, c)) if min_u <= u <= max_u]
    return left.t + width * min(candidates, key=lambda u: ((a * u + b) * u + c) * u)
