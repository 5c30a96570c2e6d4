"""An `optim` method, configured by the options of `fit`."""

import numpy as np

import optim
from optim.freezing import merge_trainable
from optim.problem import Feval, Loss
from optim.runtime import Array, formula, namespace
from optim.runtime.registry import get_multipliers
from optim.tables import Table, format_suggestion
from optim.validation import require_non_negative

from ..kernels.random import getRNGState, setRNGState
from .curvature import restrict_curvature
from .options import Options, SolverFunction

CUSTOM_SOLVER = "custom"

_FIRST_ORDER_METHODS = ("sgd", "nag", "asgd", "rprop")
_ADAPTIVE_METHODS = ("adagrad", "adadelta", "rmsprop", "adam", "adamw", "adamax", "muon", "lion")
_SECOND_ORDER_METHODS = ("newtonCG", "levenbergMarquardt")
# These evaluate a batch many times.
_SEARCH_METHODS = ("lbfgs", "cg", "scipy", "cmaes", "de", *_SECOND_ORDER_METHODS)
_ITERATIONS_PER_BATCH = 20  # of a second-order method, as for lbfgs and cg
_UNIT_RATE_METHODS = ("adadelta", "rprop", "lbfgs")  # these choose a step size, which is scaled
# The config keys that solverOpts may not hold, with what to use instead.
_RESERVED_KEYS = {
    "learningRate": "learningRate=",
    "weightDecay": "weightDecay=",
    "momentum": "momentum=",
    "nesterov": "nesterovUpdate=",
    "learningRates": "nn.setMultipliers",
    "weightDecays": "nn.setMultipliers",
}


def resolve_solver(solver: str | SolverFunction) -> tuple[str, SolverFunction]:
    """The solver's name and function. A user's function has the name `CUSTOM_SOLVER`."""
    names = _FIRST_ORDER_METHODS + _ADAPTIVE_METHODS + _SEARCH_METHODS
    for name in names:
        if solver is getattr(optim, name) or solver == name:
            return name, getattr(optim, name)
    if not callable(solver) or solver is optim.FistaLS:
        raise ValueError(
            f"fit: solver must be a function of (feval, x, config, state), or its name in optim; "
            f"got {solver!r}. {format_suggestion(solver, names)}"
        )
    return CUSTOM_SOLVER, solver


@formula
def _scale_displacement(origin: Array, point: Array, rates: Array) -> Array:
    """origin + rates * (point - origin), without rounding where a rate is 0 or 1."""
    scaled = np.where(rates == 1, point, origin + rates * (point - origin))
    return np.where(rates == 0, origin, scaled)


class Solver:
    """Takes the optimization steps, and holds the state that a checkpoint needs to continue."""

    def __init__(self, options: Options) -> None:
        self.name, self._method = resolve_solver(options.solver)
        self._options = options
        self._config = dict(options.solverOpts or {})
        self.state: Table = {}
        self.step_count = 0
        self.callback_rate: float | None = None  # the rate that a callback returned
        self._rates: Array | None = None
        self._decay_factors: Array | None = None
        self._is_full_batch = False
        self._uses_scaled_point = False
        for key in self._config.keys() & _RESERVED_KEYS.keys():
            if (self.name, key) not in ((CUSTOM_SOLVER, "momentum"), ("muon", "nesterov")):
                raise ValueError(f"fit: solverOpts cannot hold {key!r}; use {_RESERVED_KEYS[key]}")
        momentum = 0.9 if options.momentum is None else options.momentum
        if self.name in ("sgd", "nag"):
            self._config["momentum"] = momentum
        elif self.name == "muon":
            self._config["momentum"] = options.momentum
        elif options.momentum is not None:
            raise ValueError(
                f"fit: momentum is for sgd and nag, and for muon; {self.name} takes solverOpts"
            )
        if self.name in _SECOND_ORDER_METHODS:
            self._config.setdefault("maxIter", _ITERATIONS_PER_BATCH)
        self.uses_curvature = self.name in (*_SECOND_ORDER_METHODS, "scipy", CUSTOM_SOLVER)
        if self.name == "sgd":
            self._config.setdefault("dampening", 0)
            self._config["nesterov"] = options.nesterovUpdate and momentum > 0
        elif options.nesterovUpdate:
            raise ValueError(f"fit: nesterovUpdate is for sgd, but the solver is {self.name}")
        self.has_rate = self.name not in _SEARCH_METHODS or self.name == "lbfgs"
        if options.learningRate is not None and not self.has_rate:
            raise ValueError(f"fit: {self.name} finds its own step, and takes no learningRate")

    def get_rate(self, epoch: int) -> float:
        """The learning rate of the next step. `epoch` counts from 1."""
        rates = self._options.learningRate
        if self.callback_rate is not None:
            return self.callback_rate
        if rates is None:
            return 1.0 if self.name in _UNIT_RATE_METHODS else 0.001
        if callable(rates):
            step = self.step_count
            return require_non_negative(f"fit: learningRate({step})", rates(step))
        return rates[min(epoch, len(rates)) - 1]

    def begin_epoch(self, x: Array, rates: Array | None, is_full_batch: bool) -> None:
        """Prepare to update the flat vector `x`, with learning-rate multipliers `rates`."""
        if not x.size or (rates is not None and not rates.any()):
            raise ValueError(
                "fit: there is nothing to learn, as the model has no parameters or all are frozen; "
                "to evaluate it, pass train=None"
            )
        model_rates, self._decay_factors = get_multipliers(x)
        self._rates = rates
        self._is_full_batch = is_full_batch
        self._uses_scaled_point = rates is not None and bool(((rates != 0) & (rates != 1)).any())
        if self.name in _SEARCH_METHODS:
            if self._uses_scaled_point:
                raise ValueError(
                    f"fit: {self.name} supports frozen layers, but no other learning-rate "
                    "multipliers"
                )
        elif self.name == CUSTOM_SOLVER:
            self._configure_custom_solver()
        else:  # optim reads the model's multipliers from x
            self._config["learningRates"] = None if rates is model_rates else rates
            self._config["weightDecay"] = self._options.weightDecay

    def _configure_custom_solver(self) -> None:
        # `_take_custom_step` applies the rate multipliers, so the solver gets only 0 and 1.
        rates = self._rates
        self._config["learningRates"] = None if rates is None else (rates != 0).astype(rates.dtype)
        decay = self._options.weightDecay
        factors = self._decay_factors
        self._config["weightDecay"] = decay if factors is None else 0.0
        self._config["weightDecays"] = None if factors is None else decay * factors

    def end_epoch(self) -> None:
        if not self._options.saveMomentum:
            self.state.clear()

    def take_step(self, feval: Feval, x: Array, epoch: int) -> float | None:
        """Update `x`, and return the learning rate of this step, if the method has one."""
        if self.has_rate:
            self._config["learningRate"] = self.get_rate(epoch)
        if self.name in _SEARCH_METHODS:
            self._minimize_batch(feval, x)
        elif self.name == CUSTOM_SOLVER and self._rates is not None:
            self._take_custom_step(feval, x, self._rates)
        else:
            self._method(feval, x, self._config, self.state)
        self.step_count += 1
        return self._config.get("learningRate")

    def _take_custom_step(self, feval: Feval, x: Array, rates: Array) -> None:
        """Run a user's solver, and multiply each element's displacement by its rate multiplier."""
        origin = x.copy()
        # A copy has no registered multipliers, so an optim method cannot apply them a second time.
        point = x.copy() if self._uses_scaled_point else x

        def evaluate_scaled(values: Array) -> tuple[Loss, Array]:
            _scale_displacement(origin, values, rates, out=x)
            loss, gradient = feval(x)
            return loss, merge_trainable(gradient, 0.0, rates)

        try:
            self._method(evaluate_scaled, point, self._config, self.state)
        finally:
            _scale_displacement(origin, point, rates, out=x)

    def _minimize_batch(self, feval: Feval, x: Array) -> None:
        """Minimize the batch's loss plus the weight penalty, over the trainable elements."""
        trainable = slice(None) if self._rates is None else namespace(x).flatnonzero(self._rates)
        factors = 1.0 if self._decay_factors is None else self._decay_factors[trainable]
        decays = self._options.weightDecay * factors
        point = x[trainable].copy()
        rng_state = getRNGState()

        def evaluate_penalized(values: Array) -> tuple[float, Array]:
            setRNGState(rng_state)  # the same dropout masks make it the same function
            x[trainable] = values
            loss, gradient = feval(x)
            penalty_gradient = decays * values
            penalty = float(penalty_gradient @ values) / 2
            return float(loss) + penalty, gradient[trainable] + penalty_gradient

        objective: Feval = evaluate_penalized
        if self.uses_curvature:
            objective = restrict_curvature(evaluate_penalized, feval, x, trainable, decays)
        if not self._is_full_batch:  # the curvature history is that of another batch
            self.state.clear()
        feval(x)  # the metrics come from the first call, and not every method starts at x
        try:
            self._method(objective, point, self._config, self.state)
        finally:
            x[trainable] = point
