"""SciPy's minimizers behind the closure interface."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any

import numpy as np

from ..curvature import NoCurvatureError, bind_product, estimate_hessian_product
from ..extras import require
from ..freezing import get_trainable_mask
from ..problem import (
    NON_FINITE,
    Loss,
    LossFunction,
    check_point,
    convert_like,
    convert_loss,
    evaluate_loss,
    evaluate_objective,
)
from ..runtime import Array, on_gpu, to_host
from ..tables import MethodSchema, Table, skip_validation
from ..validation import require_callable, require_integer, require_positive
from .host_search import copy_from_host, copy_to_host

_GRADIENT_FREE_METHODS = ("nelder-mead", "powell", "cobyla", "cobyqa")
_HESSIAN_METHODS = ("dogleg", "trust-exact")
_HESSIAN_PRODUCT_METHODS = ("newton-cg", "trust-ncg", "trust-krylov")
# SciPy only warns when it ignores a setting.
_IGNORED_SETTING_PATTERN = r"Unknown solver options|Method .* (cannot handle|does not use Hessian)"


@dataclass(frozen=True)
class Options:
    method: Annotated[str | Callable[..., object] | None, skip_validation] = None
    bounds: Annotated[object, skip_validation] = None
    constraints: Annotated[object, skip_validation] = ()
    maxIter: Annotated[int | None, require_integer] = None
    tol: Annotated[float | None, require_positive] = None
    options: Annotated[Table | None, skip_validation] = None
    callback: Annotated[Callable[..., object] | None, require_callable] = None
    hess: Annotated[object, skip_validation] = None
    hessp: Annotated[Callable[..., object] | None, require_callable] = None


_SCHEMA = MethodSchema("scipy", Options, ("stopReason", "success"))
_METHOD = _SCHEMA.method


def scipy(
    feval: LossFunction, x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[float], int]:
    """Minimize with `scipy.optimize.minimize`, for x of either dtype on either device.

    `method` defaults to "L-BFGS-B", or "SLSQP" with `constraints`. `bounds` is anything SciPy
    takes, or one (low, high) for all elements. A method that needs second derivatives gets them
    from `hess` or `hessp`, else from `feval.hessianProduct`, else from differences of the
    gradient. SciPy, and any function in `config`, sees flat float64 NumPy vectors.

    Leaves the solution in x, and SciPy's status in `state["success"]` and `state["stopReason"]`.
    Returns x, the losses of SciPy's evaluations followed by the loss at x, and the number of
    calls to `feval`.
    """
    check_point(_METHOD, x)
    options, _, state = _SCHEMA.read_tables(config, state)
    optimize = require("scipy.optimize", extra="scipy")
    method = options.method or ("SLSQP" if options.constraints else "L-BFGS-B")
    name = method.lower() if isinstance(method, str) else None
    objective = _Objective(feval, x)
    # Without an exact product, trust-constr's own quasi-Newton estimate is cheaper.
    takes_product = name in _HESSIAN_PRODUCT_METHODS or (
        name == "trust-constr" and objective.has_product
    )
    hess = options.hess
    hessp = options.hessp
    if hess is None and name in _HESSIAN_METHODS:
        hess = objective.compute_hessian
    elif hess is None and hessp is None and takes_product:
        hessp = objective.compute_hessian_product
    settings = dict(options.options or {})
    if options.maxIter is not None:
        settings["maxfun" if name == "tnc" else "maxiter"] = options.maxIter

    solution = copy_to_host(x)
    bounds = _convert_bounds(optimize, options.bounds)
    if objective.frozen.size and (bounds is not None or options.constraints):
        bounds = _fix_elements(optimize, bounds, solution, objective.frozen)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _IGNORED_SETTING_PATTERN)
            result = optimize.minimize(
                objective.compute_loss
                if name in _GRADIENT_FREE_METHODS
                else objective.compute_loss_and_gradient,
                solution.copy(),
                method=method,
                jac=name not in _GRADIENT_FREE_METHODS,
                hess=hess,
                hessp=hessp,
                bounds=bounds,
                constraints=options.constraints,
                tol=options.tol,
                callback=options.callback,
                options=settings,
            )
        is_finite = math.isfinite(result.fun) and bool(np.isfinite(result.x).all())
        if is_finite:
            solution = result.x
        elif options.bounds is None and not options.constraints and objective.best is not None:
            solution = objective.best
    except Warning as warning:
        raise ValueError(f"{_METHOD}: {warning}") from None
    finally:
        objective.write_point(solution)
    state["success"] = is_finite and bool(result.success)
    state["stopReason"] = str(result.get("message", "")) if is_finite else NON_FINITE
    objective.compute_loss(solution)
    return x, objective.losses, objective.evaluation_count


def _convert_bounds(optimize: ModuleType, bounds: object) -> object:
    if on_gpu(bounds):
        return to_host(bounds)
    if isinstance(bounds, tuple | list) and len(bounds) == 2 and not any(map(np.ndim, bounds)):
        low, high = bounds
        return optimize.Bounds(-np.inf if low is None else low, np.inf if high is None else high)
    return bounds


def _fix_elements(
    optimize: ModuleType, bounds: Any, point: np.ndarray, indices: np.ndarray
) -> object:
    """`bounds` with both limits at `point` for `indices`, so that no constraint can move them."""
    limits = np.full((point.size, 2), np.nan)  # NaN, which None converts to, means no limit
    keep_feasible = np.zeros(point.size, bool)
    if isinstance(bounds, optimize.Bounds):
        limits[:, 0] = bounds.lb
        limits[:, 1] = bounds.ub
        keep_feasible[:] = bounds.keep_feasible
    elif bounds is not None:
        limits[...] = np.array(bounds, np.float64)
    limits[indices] = point[indices, None]
    lower, upper = np.where(np.isnan(limits), [-np.inf, np.inf], limits).T
    return optimize.Bounds(lower, upper, keep_feasible)


class _Objective:
    """`feval` as functions of a float64 host vector. They do not depend on its frozen elements."""

    def __init__(self, feval: LossFunction, x: Array) -> None:
        self.feval = feval
        self.x = x
        self.frozen = np.flatnonzero(~get_trainable_mask(x))
        self.frozen_values = copy_to_host(x)[self.frozen]
        self.losses: list[float] = []
        self.evaluation_count = 0
        self.has_product = hasattr(feval, "hessianProduct")
        self.best: np.ndarray | None = None
        self.best_loss = math.inf

    def write_point(self, point: np.ndarray) -> None:
        if self.frozen.size:
            point = point.copy()
            point[self.frozen] = self.frozen_values
        copy_from_host(self.x, point)

    def compute_loss(self, point: np.ndarray) -> float:
        self.write_point(point)
        self.evaluation_count += 1
        return self._record_loss(point, evaluate_loss(_METHOD, self.feval, self.x))

    def compute_loss_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = self._evaluate_point(point)
        return self._record_loss(point, loss), gradient

    def compute_hessian_product(self, point: np.ndarray, vector: np.ndarray) -> np.ndarray:
        self.write_point(point)
        direction = np.array(vector, np.float64)
        direction[self.frozen] = 0
        product = copy_to_host(
            self._multiply_hessian(convert_like(direction.reshape(self.x.shape), self.x))
        )
        product[self.frozen] = vector[self.frozen]  # zeros would make the Hessian singular
        return product

    def compute_hessian(self, point: np.ndarray) -> np.ndarray:
        rows = np.array([self.compute_hessian_product(point, unit) for unit in np.eye(len(point))])
        return (rows + rows.T) / 2

    def _multiply_hessian(self, vector: Array) -> Array:
        if self.has_product:
            try:
                return bind_product(_METHOD, self.feval, "hessianProduct", self.x)(vector)
            except NoCurvatureError:  # such as for a model with a module in plain NumPy
                self.has_product = False
        return estimate_hessian_product(_METHOD, self._call_feval, self.x, vector)

    def _call_feval(self, x: Array) -> tuple[Loss, Array]:
        self.evaluation_count += 1
        return evaluate_objective(_METHOD, self.feval, x)

    def _evaluate_point(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self.write_point(point)
        loss, gradient = self._call_feval(self.x)
        gradient = copy_to_host(gradient)
        gradient[self.frozen] = 0
        return convert_loss(_METHOD, loss), gradient

    def _record_loss(self, point: np.ndarray, loss: float) -> float:
        self.losses.append(loss)
        if -math.inf < loss < self.best_loss:
            self.best = point.copy()
            self.best_loss = loss
        return loss
