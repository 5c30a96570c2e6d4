"""Comparing a closure's gradient with finite differences."""

import numpy as np

from .freezing import get_trainable_mask
from .problem import Feval, check_point, convert_like, evaluate_loss, evaluate_objective
from .runtime import Array, to_host
from .validation import require_positive

_METHOD = "optim.checkgrad"


def checkgrad(feval: Feval, x: Array, eps: float | None = None) -> tuple[float, Array, Array]:
    """|g - e| / |g + e|, where e[i] = (f(x + eps at i) - f(x - eps at i)) / (2 * eps).

    `eps` defaults to 1e-7 in float64 and to 3e-3 in float32, which cannot resolve less. Takes two
    evaluations per element and leaves x unchanged. Frozen elements are left out of the error, and
    their estimate is 0. Returns the error, the gradient g and the estimate e.
    """
    check_point(_METHOD, x)
    if eps is None:
        eps = 1e-7 if x.dtype == np.float64 else 3e-3
    eps = require_positive(f"{_METHOD}: eps", eps)
    gradient = evaluate_objective(_METHOD, feval, x)[1].copy()
    trainable = get_trainable_mask(x).reshape(x.shape)
    original = to_host(x).copy()
    estimate = np.zeros(x.shape)
    for index in filter(trainable.__getitem__, np.ndindex(x.shape)):
        upper = original[index] + eps
        lower = original[index] - eps
        if upper == lower:
            raise ValueError(
                f"{_METHOD}: eps {eps} is lost in rounding beside x{list(index)} = "
                f"{original[index]} in {x.dtype}; use a larger eps"
            )
        try:
            x[index] = upper
            difference = evaluate_loss(_METHOD, feval, x)
            x[index] = lower
            difference -= evaluate_loss(_METHOD, feval, x)
        finally:
            x[index] = original[index]
        estimate[index] = difference / float(upper - lower)
    analytic = np.where(trainable, to_host(gradient), 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.linalg.norm(analytic - estimate)
        error = 0.0 if distance == 0 else float(distance / np.linalg.norm(analytic + estimate))
    return error, gradient, convert_like(estimate, x)
