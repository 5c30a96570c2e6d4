"""Levenberg-Marquardt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..curvature import NoCurvatureError, bind_product, build_matrix
from ..freezing import get_trainable_mask
from ..least_squares import leastSquares
from ..problem import check_point, compute_dot
from ..runtime import Array, namespace
from ..tables import Flag, MethodSchema, NonNegativeInt, Positive, Table
from .cholesky import DampedSystem
from .second_order import STATE_KEYS, Proposal, QuadraticMinimizer, SecondOrderOptions

_CG_TOLERANCE = 1e-2
_MIN_DAMPING = 1e-150
_SECANT_FRACTION = 0.1  # of the step, over which the residuals' curvature is measured
_MAX_CORRECTION = 0.5  # relative to the step's length
_MAX_SMALL_SIZE = 20  # up to this many trainable elements, maxIter has a larger default


@dataclass(frozen=True)
class Options(SecondOrderOptions):
    geodesic: Flag = True
    initialDamping: Positive = 1e-3
    maxDenseSize: NonNegativeInt = 2000


_SCHEMA = MethodSchema("levenbergMarquardt", Options, (*STATE_KEYS, "damping"))
_METHOD = _SCHEMA.method


def levenbergMarquardt(
    feval: Callable[[Array], Any], x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[float], int]:
    """Up to `maxIter` Levenberg-Marquardt steps on a sum of squares.

        x <- x - inverse(G + damping * I) g,   where G is the Gauss-Newton matrix

    `feval` is an `nn.closure` with a squared-error criterion, or a function that returns the
    residuals or (residuals, jacobian), as for `optim.leastSquares`. With at most `maxDenseSize`
    trainable elements, G is formed and solved in float64; with more, conjugate gradients use
    `feval.gaussNewtonProduct(x, v)`. The damping starts at `initialDamping` times the curvature
    along the gradient, adapts (Nielsen, 1999), and carries over between calls. With
    `geodesic`, a dense step gets a second-order correction (Transtrum and Sethna, 2012).

    A step that does not lower the loss is undone, and `state["stopReason"]` says why the call
    ended. Updates x in place, and returns x, the losses at the accepted points from the first on,
    and the number of points at which the loss was evaluated.
    """
    check_point(_METHOD, x)
    options, _, state = _SCHEMA.read_tables(config, state)
    if not hasattr(feval, "gaussNewtonProduct"):
        feval = leastSquares(feval)
    return _Minimizer(feval, x, options, state).minimize("damping")


class _Minimizer(QuadraticMinimizer[Options]):
    def __init__(
        self, feval: Callable[[Array], Any], x: Array, options: Options, state: Table
    ) -> None:
        super().__init__(_METHOD, feval, x, options, state)
        self.indices = np.flatnonzero(get_trainable_mask(x))
        self.selection = namespace(x).asarray(self.indices)
        self.multiply = bind_product(_METHOD, feval, "gaussNewtonProduct", x)
        self.matrix: Array | None = None
        self.system: DampedSystem
        self.uses_secant = options.geodesic and hasattr(feval, "gaussNewtonSecant")
        self.rejection_count = 0
        if options.maxIter is None and len(self.indices) <= _MAX_SMALL_SIZE:
            self.max_iterations = 5000

    def evaluate_loss(self) -> float:
        if isinstance(self.feval, leastSquares):  # a rejected step needs no Jacobian
            self.evaluation_count += 1
            return self.feval.compute_loss(self.x)
        loss = super().evaluate_loss()
        if self.evaluation_count == 1 and hasattr(self.feval, "checkLeastSquares"):
            self.feval.checkLeastSquares()
        return loss

    def get_gradient(self) -> Array:
        if isinstance(self.feval, leastSquares):
            return self.feval.compute_gradient(self.x)
        return super().get_gradient()

    def begin_iteration(self) -> None:
        self.rejection_count = 0
        if len(self.indices) <= self.options.maxDenseSize:
            if hasattr(self.feval, "gaussNewtonMatrix"):
                self.matrix = self.feval.gaussNewtonMatrix(self.x, self.indices)
            else:
                self.matrix = build_matrix(self.multiply, self.x, self.indices)
        if "damping" not in self.state:
            damping = self.options.initialDamping * self._measure_curvature()
            self.state["damping"] = max(damping, _MIN_DAMPING)

    def propose_step(self) -> Proposal:
        proposal = self._solve_damped_system()
        # If the damping alone makes the step negligible, trying it would look like convergence.
        while not self.rejection_count and proposal.decrease <= 1000 * self.get_rounding_error():
            damping_term = self.state["damping"] * compute_dot(proposal.step, proposal.step)
            if damping_term <= proposal.decrease / 100 or self.state["damping"] <= _MIN_DAMPING:
                break
            self.state["damping"] /= 10
            proposal = self._solve_damped_system()
        if self.matrix is not None and self.uses_secant and proposal.decrease > 0:
            try:
                return proposal._replace(step=self._add_acceleration(proposal.step, self.matrix))
            except NoCurvatureError:  # with a criterion in plain NumPy there is only the matrix
                self.uses_secant = False
        return proposal

    def adapt_step_size(self, proposal: Proposal, ratio: float) -> None:
        if ratio:
            factor = max(1 / 3, 1 - (2 * min(ratio, 1) - 1) ** 3)
        else:
            self.rejection_count += 1
            factor = 2.0**self.rejection_count
        self.state["damping"] = max(float(self.state["damping"]) * factor, _MIN_DAMPING)

    def _measure_curvature(self) -> float:
        """The Rayleigh quotient of the gradient."""
        direction = self.gradient / abs(self.gradient).max()
        if self.matrix is None:
            curvature = compute_dot(direction, self.frozen.mask_vector(self.multiply(direction)))
        else:
            trainable = self._select_trainable(direction)
            curvature = float(trainable @ self.matrix @ trainable)
        return curvature / compute_dot(direction, direction)

    def _solve_damped_system(self) -> Proposal:
        damping = float(self.state["damping"])
        if self.matrix is None:
            return self.solve_truncated_cg(self.multiply, _CG_TOLERANCE, damping=damping)
        self.system = DampedSystem(self.matrix, damping)
        gradient = self._select_trainable(self.gradient)
        step = -self.system.solve(gradient)
        decrease = (damping * float(step @ step) - float(gradient @ step)) / 2
        return Proposal(self._expand_trainable(step), decrease)

    def _add_acceleration(self, step: Array, matrix: Array) -> Array:
        """`step` with the second-order correction that makes it follow a curved valley."""
        compute_secant = bind_product(_METHOD, self.feval, "gaussNewtonSecant", self.x)
        velocity = self._select_trainable(step)
        secant = self._select_trainable(compute_secant(_SECANT_FRACTION * step))
        with np.errstate(over="ignore", invalid="ignore"):
            curvature = (secant / _SECANT_FRACTION - matrix @ velocity) / _SECANT_FRACTION
            correction = -self.system.solve(curvature)
            is_reliable = correction @ correction < _MAX_CORRECTION**2 * (velocity @ velocity)
        return self._expand_trainable(velocity + correction) if is_reliable else step

    def _select_trainable(self, vector: Array) -> Array:
        return vector.reshape(-1)[self.selection].astype(np.float64)

    def _expand_trainable(self, values: Array) -> Array:
        vector = namespace(values).zeros(self.x.size, self.x.dtype)
        vector[self.selection] = values
        return vector.reshape(self.x.shape)
