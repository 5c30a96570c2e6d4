"""Trust-region Newton with truncated conjugate gradients."""

import math
from dataclasses import dataclass
from typing import Annotated

from ..curvature import Product, bind_product, estimate_hessian_product
from ..problem import Feval, check_point, compute_dot
from ..runtime import Array
from ..tables import Limit, MethodSchema, Positive, Table, Tolerance, create_choice_validator
from .second_order import STATE_KEYS, Proposal, QuadraticMinimizer, SecondOrderOptions

_require_curvature = create_choice_validator("hessian", "gaussNewton", "differences")


@dataclass(frozen=True)
class Options(SecondOrderOptions):
    tolFun: Tolerance = 1e-10
    curvature: Annotated[str, _require_curvature] = "hessian"
    initialRadius: Positive = 1.0
    maxRadius: Limit = 1e10


_SCHEMA = MethodSchema("newtonCG", Options, (*STATE_KEYS, "radius"))
_METHOD = _SCHEMA.method


def newtonCG(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[float], int]:
    """Up to `maxIter` steps of trust-region Newton with truncated CG (Steihaug, 1983).

        x <- x + p,   where p approximately minimizes g.p + p.A p / 2 subject to |p| <= radius

    `curvature` selects A: "hessian" uses `feval.hessianProduct(x, v)`, or differences of the
    gradient if `feval` has no such attribute; "gaussNewton" uses `feval.gaussNewtonProduct(x, v)`;
    "differences" always uses differences. The radius adapts, and carries over between calls.

    A step that does not lower the loss is undone, and `state["stopReason"]` says why the call
    ended. Updates x in place, and returns x, the losses at the accepted points from the first on,
    and the number of calls to `feval`.
    """
    check_point(_METHOD, x)
    options, _, state = _SCHEMA.read_tables(config, state)
    if options.curvature == "gaussNewton" and not hasattr(feval, "gaussNewtonProduct"):
        raise TypeError(
            f'{_METHOD}: curvature "gaussNewton" needs feval.gaussNewtonProduct(x, v), which '
            f"nn.closure and optim.leastSquares have; got {feval!r:.60}"
        )
    return _Minimizer(_METHOD, feval, x, options, state).minimize("radius")


class _Minimizer(QuadraticMinimizer[Options]):
    def propose_step(self) -> Proposal:
        radius = min(self.state.get("radius", self.options.initialRadius), self.options.maxRadius)
        self.state["radius"] = radius = float(radius)
        # A tolerance that shrinks with the gradient makes the convergence superlinear.
        tolerance = min(0.1, compute_dot(self.gradient, self.gradient) ** 0.25)
        tolerance = max(tolerance, math.sqrt(self.epsilon))
        return self.solve_truncated_cg(self._select_product(), tolerance, radius)

    def adapt_step_size(self, proposal: Proposal, ratio: float) -> None:
        if ratio < 0.25:
            length = math.sqrt(compute_dot(proposal.step, proposal.step))
            self.state["radius"] = min(length, self.state["radius"]) / 4
        elif ratio > 0.75 and proposal.is_on_boundary:
            self.state["radius"] *= 2

    def _select_product(self) -> Product:
        name = f"{self.options.curvature}Product"
        if self.options.curvature != "differences" and hasattr(self.feval, name):
            return bind_product(_METHOD, self.feval, name, self.x)
        return self._estimate_product

    def _estimate_product(self, vector: Array) -> Array:
        self.evaluation_count += 2
        return estimate_hessian_product(_METHOD, self.feval, self.x, vector)
