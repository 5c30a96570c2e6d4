"""What Newton-CG and Levenberg-Marquardt share: minimizing a sequence of quadratic models."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..curvature import Product
from ..freezing import FrozenElements
from ..problem import NON_FINITE, Feval, add_scaled, compute_dot, convert_loss, evaluate_objective
from ..runtime import Array, namespace
from ..tables import Flag, Limit, PositiveInt, Table, Tolerance
from ..validation import require_integer

STATE_KEYS = ("nIter", "funcEval", "stopReason")
NO_DECREASE = "no decrease beyond rounding"

_MAX_ITERATIONS_REACHED = "reached maxIter"
_MAX_EVALUATIONS_REACHED = "reached maxEval"
_MIN_ACCEPTED_RATIO = 1e-4


@dataclass(frozen=True)
class SecondOrderOptions:
    maxIter: Annotated[int | None, require_integer] = None
    maxEval: Limit = math.inf
    maxCGIter: PositiveInt = 250
    tolFun: Tolerance = 0.0
    tolX: Tolerance = 1e-12
    verbose: Flag = False


class Proposal(NamedTuple):
    """A step, and the decrease of the loss that the quadratic model predicts for it."""

    step: Array
    decrease: float
    is_on_boundary: bool = False


class QuadraticMinimizer[OptionsT: SecondOrderOptions](ABC):
    """One call of a method. `origin`, `loss` and `gradient` belong to the last accepted point."""

    def __init__(
        self, method: str, feval: Feval, x: Array, options: OptionsT, state: Table
    ) -> None:
        self.method = method
        self.feval = feval
        self.x = x
        self.options = options
        self.max_iterations = options.maxIter or 100
        self.state = state
        self.frozen = FrozenElements(x)
        self.origin = x.copy()
        self.epsilon = float(np.finfo(x.dtype).eps)
        self.losses: list[float] = []
        self.evaluation_count = 0
        self.loss: float
        self.gradient: Array
        self._latest_gradient: Array
        self._finite_trial_count = math.inf  # since the latest trial that was not finite

    def begin_iteration(self) -> None:  # noqa: B027
        """Prepare the quadratic model at a newly accepted point."""

    @abstractmethod
    def propose_step(self) -> Proposal:
        """The step for the current radius or damping."""

    @abstractmethod
    def adapt_step_size(self, proposal: Proposal, ratio: float) -> None:
        """Update the radius or damping. `ratio` is the actual over the predicted decrease."""

    def evaluate_loss(self) -> float:
        self.evaluation_count += 1
        loss, self._latest_gradient = evaluate_objective(self.method, self.feval, self.x)
        return convert_loss(self.method, loss)

    def get_gradient(self) -> Array:
        """The gradient at the point of the latest `evaluate_loss`."""
        return self._latest_gradient

    def get_rounding_error(self) -> float:
        """The change of the loss that cannot be told from rounding."""
        return 4 * self.epsilon * abs(self.loss)

    def minimize(self, step_size_key: str) -> tuple[Array, list[float], int]:
        """Iterate, and record the outcome in the state, where `step_size_key` carries over."""
        state = self.state
        try:
            reason = self._run_iterations()
        finally:
            self.x[...] = self.origin
        if reason not in (_MAX_ITERATIONS_REACHED, _MAX_EVALUATIONS_REACHED):
            state.pop(step_size_key, None)  # it has collapsed, and would stall another objective
        state["stopReason"] = reason
        state["nIter"] = int(state.get("nIter", 0)) + len(self.losses) - 1
        state["funcEval"] = int(state.get("funcEval", 0)) + self.evaluation_count
        if self.options.verbose:
            print(f"<{self.method}> {reason}")
        return self.x, self.losses, self.evaluation_count

    def _run_iterations(self) -> str:
        self.loss = self.evaluate_loss()
        self.losses.append(self.loss)
        if not math.isfinite(self.loss):
            return NON_FINITE
        self.gradient = self.frozen.mask_vector(self.get_gradient()).copy()
        while True:
            l1_norm = float(abs(self.gradient).sum())
            if not math.isfinite(l1_norm):
                return NON_FINITE
            if l1_norm <= max(self.options.tolFun, 0):
                return "gradient below tolFun"
            if len(self.losses) > self.max_iterations:
                return _MAX_ITERATIONS_REACHED
            self.begin_iteration()
            if reason := self._take_step():
                return reason

    def _take_step(self) -> str | None:
        """Try ever shorter steps until one is accepted. Returns the reason to stop, if any."""
        x = self.x
        while self.evaluation_count < self.options.maxEval:
            proposal = self.propose_step()
            if not math.isfinite(proposal.decrease):
                return NON_FINITE
            add_scaled(self.origin, 1.0, proposal.step, out=x)
            self.frozen.restore_values(x)
            is_small = bool((abs(proposal.step) <= self.options.tolX * abs(self.origin)).all())
            if proposal.decrease <= 0 or namespace(x).array_equal(x, self.origin):
                return self._explain_stall(NO_DECREASE)
            ratio = self._evaluate_step(proposal.decrease)
            self._finite_trial_count = 0 if math.isnan(ratio) else self._finite_trial_count + 1
            self.adapt_step_size(proposal, ratio if ratio >= _MIN_ACCEPTED_RATIO else 0.0)
            if ratio >= _MIN_ACCEPTED_RATIO:
                return self._explain_stall("step below tolX") if is_small else None
            if is_small or proposal.decrease <= self.get_rounding_error():
                return self._explain_stall(NO_DECREASE)
            x[...] = self.origin
        return _MAX_EVALUATIONS_REACHED

    def _explain_stall(self, reason: str) -> str:
        """`reason`, unless it is the boundary of the function's domain that shortened the steps."""
        return reason if self._finite_trial_count > 2 else NON_FINITE

    def _evaluate_step(self, predicted_decrease: float) -> float:
        """Accept `x` if it is better. Returns the ratio of decreases; NaN if `x` is not finite."""
        loss = self.evaluate_loss()
        if not math.isfinite(loss):
            return math.nan
        ratio = (self.loss - loss) / predicted_decrease
        is_within_rounding = loss <= self.loss and predicted_decrease <= self.get_rounding_error()
        if ratio < _MIN_ACCEPTED_RATIO and not is_within_rounding:
            return ratio
        gradient = self.frozen.mask_vector(self.get_gradient())
        l1_norm = float(abs(gradient).sum())
        if not math.isfinite(l1_norm):
            return math.nan
        if is_within_rounding:  # the loss cannot rank the two points, but the gradient can
            if l1_norm >= float(abs(self.gradient).sum()):
                return 0.0
            ratio = 1.0
        self.origin[...] = self.x
        self.loss = loss
        self.gradient = gradient.copy()
        self.losses.append(loss)
        return ratio

    def solve_truncated_cg(
        self, multiply: Product, tolerance: float, radius: float = math.inf, damping: float = 0.0
    ) -> Proposal:
        """Minimize g.p + p.(A + damping I)p / 2 over |p| <= radius (Steihaug, 1983).

        It stops once the residual has shrunk by the factor `tolerance`. The predicted decrease is
        that of the model without damping.
        """
        # With the gradient scaled to a peak of 1, the squared norms stay in float32's range.
        peak = float(abs(self.gradient).max())
        radius /= peak
        residual = self.gradient / -peak
        direction = residual.copy()
        step = namespace(residual).zeros_like(residual)
        residual_square = compute_dot(residual, residual)
        target_square = tolerance**2 * residual_square
        decrease = 0.0
        is_on_boundary = False
        for _ in range(self.options.maxCGIter):
            product = self.frozen.mask_vector(multiply(direction))
            if damping:
                product = add_scaled(product, damping, direction)
            curvature = compute_dot(direction, product)
            if not math.isfinite(curvature):
                return Proposal(step, math.nan)
            max_length = _find_boundary(step, direction, radius)
            length = min(residual_square / curvature, max_length) if curvature > 0 else max_length
            if math.isinf(length):
                break
            add_scaled(step, length, direction, out=step)
            decrease += length * (residual_square - length * curvature / 2)
            if is_on_boundary := length == max_length:
                break
            add_scaled(residual, -length, product, out=residual)
            previous_square = residual_square
            residual_square = compute_dot(residual, residual)
            if residual_square <= target_square:
                break
            direction = add_scaled(residual, residual_square / previous_square, direction)
        if damping:
            decrease += damping * compute_dot(step, step) / 2
        return Proposal(step * peak, decrease * peak * peak, is_on_boundary)


def _find_boundary(step: Array, direction: Array, radius: float) -> float:
    """The t >= 0 for which |step + t * direction| is `radius`."""
    if math.isinf(radius):
        return math.inf
    direction_square = compute_dot(direction, direction)
    projection = compute_dot(step, direction) / direction_square
    slack = max(radius * radius - compute_dot(step, step), 0) / direction_square
    return math.sqrt(projection * projection + slack) - projection
