"""Limited-memory BFGS."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from ..formulas import vector_formula
from ..freezing import FrozenElements, preserve_frozen
from ..problem import (
    NON_FINITE,
    SEARCH_FAILED,
    Feval,
    Loss,
    check_point,
    conform_array,
    convert_loss,
    evaluate_objective,
    get_state_vector,
)
from ..runtime import Array, namespace
from ..tables import Flag, MethodSchema, Positive, PositiveInt, Table, Tolerance, skip_validation
from ..validation import require_callable, require_limit
from .lbfgs_history import (
    HISTORY_KEYS,
    clear_history,
    compute_direction,
    measure_change,
    prepare_history,
)

# Called like `lswolfe`. Returns the loss, the gradient, x, the step and the evaluation count.
type LineSearch = Callable[..., tuple[Loss, Array, Array, float, int]]


@dataclass(frozen=True)
class Options:
    learningRate: Positive = 1.0
    maxIter: PositiveInt = 20
    maxEval: Annotated[float | None, require_limit] = None
    tolFun: Tolerance = 1e-5
    tolX: Tolerance = 1e-9
    nCorrection: PositiveInt = 100
    lineSearch: Annotated[LineSearch | None, require_callable] = None
    lineSearchOptions: Annotated[Table | None, skip_validation] = None
    verbose: Flag = False

    def __post_init__(self) -> None:
        if self.lineSearchOptions and self.lineSearch is None:
            raise ValueError('optim.lbfgs: lineSearchOptions needs "lineSearch": optim.lswolfe')


_STATE_KEYS = ("nIter", "funcEval", "stopReason", "d", "t", "g_old", "x_old", *HISTORY_KEYS)
_SCHEMA = MethodSchema("lbfgs", Options, _STATE_KEYS)
_METHOD = _SCHEMA.method


def lbfgs(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[float], int]:
    """Up to `maxIter` iterations of L-BFGS (Liu and Nocedal, 1989).

        x <- x - t * H g

    H estimates the inverse Hessian from the last `nCorrection` steps, and carries over between
    calls. t is `learningRate`, or what `lineSearch` finds from there. Without a line search the
    point after the last iteration is not evaluated until the next call.

    A step that leads to a non-finite loss or gradient is undone, and `state["stopReason"]` says
    why the call ended. A negative `tolFun` or `tolX` disables those stopping tests. Updates x in
    place, and returns x, the losses from the first point on, and the number of evaluations.
    """
    check_point(_METHOD, x)
    options, _, state = _SCHEMA.read_tables(config, state)
    with preserve_frozen(x) as frozen:
        minimizer = _Minimizer(feval, x, options, state, frozen)
        state["stopReason"] = minimizer.minimize()
    state["funcEval"] = int(state.get("funcEval", 0)) + minimizer.evaluation_count
    if state["stopReason"] == NON_FINITE:
        clear_history(state)  # the same history would propose the same step again
        state["t"] = 0.0
    if options.verbose:
        print(f"<optim.lbfgs> {state['stopReason']}")
    return x, minimizer.losses, minimizer.evaluation_count


class _Minimizer:
    """One call of lbfgs, with the loss and gradient at the latest point evaluated."""

    def __init__(
        self, feval: Feval, x: Array, options: Options, state: Table, frozen: FrozenElements
    ) -> None:
        self.feval = frozen.mask_objective(_METHOD, feval)
        self.x = x
        self.options = options
        self.state = state
        self.frozen = frozen
        self.origin = get_state_vector(_METHOD, state, "x_old", x)
        prepare_history(state, x, options.nCorrection)
        self.evaluation_count = 0
        self.is_finite = self.record_evaluation(
            *evaluate_objective(_METHOD, self.feval, x), evaluation_count=1
        )
        self.losses = [self.loss]

    def minimize(self) -> str:
        """Iterate, and return the reason for stopping."""
        options = self.options
        state = self.state
        if not self.is_finite:
            self.undo_unevaluated_step()
            return NON_FINITE
        if self.change.l1_norm <= options.tolFun:
            return "gradient below tolFun"
        for remaining in reversed(range(options.maxIter)):
            is_first_step = not state.get("t") and "pairs" not in state
            state["nIter"] = int(state.get("nIter", 0)) + 1
            direction = compute_direction(state, self.gradient, self.change, options.nCorrection)
            # The history may be from before an element was frozen.
            direction = state["d"] = self.frozen.mask_vector(direction)
            state["t"] = 0.0
            slope, length = (
                total.item() for total in _compute_slope_terms.sum(self.gradient, direction)
            )
            if not math.isfinite(slope + length):
                return NON_FINITE
            if slope > -options.tolX:
                return "slope below tolX"
            # Without curvature information, the gradient's norm is no estimate of the step's.
            t = options.learningRate / (max(1.0, self.change.l1_norm) if is_first_step else 1.0)
            if failure := self.take_step(t, direction, slope, evaluate_after=remaining > 0):
                return failure
            if remaining and (reason := self.get_stop_reason(abs(state["t"]) * length)):
                return reason
        return "reached maxIter"

    def take_step(
        self, t: float, direction: Array, slope: float, evaluate_after: bool
    ) -> str | None:
        """Step along `direction`, and return the stop reason if that fails."""
        x = self.x
        options = self.options
        if options.lineSearch is not None:
            self.origin[...] = x
            loss, gradient, new_x, t, evaluation_count = options.lineSearch(
                self.feval,
                x,
                t,
                direction,
                self.loss,
                self.gradient,
                slope,
                options.lineSearchOptions,
            )
            if new_x is not x:
                x[...] = new_x
            gradient = conform_array(f"{_METHOD}: the gradient from lineSearch", gradient, x)
            is_finite = self.record_evaluation(loss, gradient, evaluation_count)
        else:
            _apply_step(x, t, direction, out=(x, self.origin))
            if not evaluate_after:
                self.state["t"] = t
                return None
            is_finite = self.record_evaluation(
                *evaluate_objective(_METHOD, self.feval, x), evaluation_count=1
            )
        if not is_finite:
            x[...] = self.origin
            return NON_FINITE
        self.state["t"] = float(t)
        self.losses.append(self.loss)
        return SEARCH_FAILED if t == 0 else None

    def record_evaluation(self, loss: Loss, gradient: Array, evaluation_count: int) -> bool:
        """Record an evaluation, and return whether it is finite."""
        self.evaluation_count += evaluation_count
        self.loss = convert_loss(_METHOD, loss)
        self.gradient = gradient
        self.change = measure_change(self.state, gradient)
        return math.isfinite(self.loss) and math.isfinite(self.change.l1_norm)

    def get_stop_reason(self, step_length: float) -> str | None:
        options = self.options
        if self.evaluation_count >= (options.maxEval or 1.25 * options.maxIter):
            return "reached maxEval"
        if self.change.l1_norm <= options.tolFun:
            return "gradient below tolFun"
        if step_length <= options.tolX:
            return "step below tolX"
        if abs(self.losses[-1] - self.losses[-2]) < options.tolX:
            return "change of loss below tolX"
        return None

    def undo_unevaluated_step(self) -> None:
        """Undo the previous call's last step, unless the caller has changed x since."""
        t = float(self.state.get("t", 0.0))
        if t and self.options.lineSearch is None:
            direction = self.state["d"]
            if namespace(self.x).array_equal(self.x, _apply_step(self.origin, t, direction)[0]):
                self.x[...] = self.origin


@vector_formula
def _compute_slope_terms(gradient: Array, direction: Array) -> tuple[Array, Array]:
    return gradient * direction, abs(direction)


@vector_formula
def _apply_step(x: Array, t: float, direction: Array) -> tuple[Array, Array]:
    return x + t * direction, x
