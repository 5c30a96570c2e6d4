"""Proximal gradient descent for a smooth loss plus a penalty that need not be smooth."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..freezing import FrozenElements
from ..problem import (
    Loss,
    add_scaled,
    check_point,
    compute_dot,
    convert_loss,
    evaluate_loss,
    evaluate_objective,
)
from ..runtime import Array, namespace
from ..tables import (
    AboveOne,
    Flag,
    MethodSchema,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Table,
    Tolerance,
)


@dataclass(frozen=True)
class Options:
    L: Positive = 0.1
    Lstep: AboveOne = 1.5
    maxiter: PositiveInt = 50
    maxline: NonNegativeInt = 20
    errthres: Tolerance = 1e-4
    doFistaUpdate: Flag = False
    verbose: Flag = False


_SCHEMA = MethodSchema("FistaLS", Options)
_METHOD = _SCHEMA.method


def FistaLS(
    f: Callable[..., Loss | tuple[Loss, Array]],
    g: Callable[[Array], Loss],
    pl: Callable[[Array, float], Array | None],
    xinit: Array,
    params: Table | None = None,
) -> tuple[Array, list[Table]]:
    """Minimize f(x) + g(x) by ISTA, or by FISTA (Beck and Teboulle, 2009) with `doFistaUpdate`.

        x <- pl(y - df/dy / L, L)

    `f(x)` returns the smooth loss and `f(x, "dx")` the loss and its gradient. `pl(x, L)` applies
    the proximal operator of g / L, in place or by returning the result. L grows by `Lstep` until
    the step is short enough, and is written back to `params`.

    As in Torch7 the search starts from zero, whatever `xinit` holds, except that frozen elements
    keep their values. The solution is written to `xinit` and returned, with a record for each
    iteration: F (the total), Fply, Gply, Q, L, nline.
    """
    check_point(_METHOD, xinit)
    options, params, _ = _SCHEMA.read_tables(params, None)
    point = previous = namespace(xinit).zeros_like(xinit)
    frozen = FrozenElements(xinit)
    frozen.restore_values(point)
    L = options.L
    momentum_weight = 1.0
    history: list[Table] = []
    for iteration in range(options.maxiter):
        loss, gradient = evaluate_objective(_METHOD, lambda at: f(at, "dx"), point)
        loss = convert_loss(_METHOD, loss)
        gradient = frozen.mask_vector(gradient).copy()  # f may reuse its array
        for trial in range(options.maxline + 1):
            if trial:
                L *= options.Lstep
            current = add_scaled(point, -1 / L, gradient)
            if (proximal := pl(current, L)) is not None:
                current[...] = proximal
            frozen.restore_values(current)
            displacement = current - point
            upper_bound = (
                loss
                + compute_dot(gradient, displacement)
                + L / 2 * compute_dot(displacement, displacement)
            )
            if evaluate_loss(_METHOD, f, current) <= upper_bound:
                break
        else:
            current = previous

        point = current
        if options.doFistaUpdate:
            previous_weight = momentum_weight
            momentum_weight = (1 + math.sqrt(1 + 4 * previous_weight**2)) / 2
            point = add_scaled(current, (previous_weight - 1) / momentum_weight, current - previous)
            frozen.restore_values(point)
        previous = current

        smooth = evaluate_loss(_METHOD, f, point)
        penalty = evaluate_loss(_METHOD, g, point)
        total = smooth + penalty
        history.append(
            {
                "F": total,
                "Fply": smooth,
                "Gply": penalty,
                "Q": upper_bound,
                "L": L,
                "nline": trial + 1,
            }
        )
        params["L"] = L
        if options.verbose:
            print(f"<optim.FistaLS> iteration {iteration}: F = {total:g}, L = {L:g}")
        if iteration and abs(total - history[-2]["F"]) <= options.errthres:
            break
    xinit[...] = point
    return xinit, history
