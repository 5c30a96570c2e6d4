"""The second derivatives that a `feval` may offer as attributes, and substitutes for them.

hessianProduct(x, v)            H v
gaussNewtonProduct(x, v)        G v, where G is the Gauss-Newton matrix
gaussNewtonSecant(x, v)         G v, with the residuals' change from x to x + v instead of J v
gaussNewtonMatrix(x, indices)   the rows and columns `indices` of G, in float64
checkLeastSquares()             raises ValueError unless the loss is a sum of squares
"""

from collections.abc import Callable, Mapping

import numpy as np

from .problem import Feval, Loss, add_scaled, conform_array, evaluate_objective
from .runtime import Array, namespace

type Product = Callable[[Array], Array]
"""Multiplies a vector by a symmetric matrix."""

PRODUCT_NAMES = ("hessianProduct", "gaussNewtonProduct", "gaussNewtonSecant")


class NoCurvatureError(TypeError):
    """A `feval` has the product as an attribute, but cannot compute it for its function."""


class CurvatureFeval:
    """The `feval` `evaluate`, with `methods` as its attributes."""

    def __init__(self, evaluate: Feval, methods: Mapping[str, Callable[..., object]]) -> None:
        self._evaluate = evaluate
        vars(self).update(methods)

    def __call__(self, x: Array) -> tuple[Loss, Array]:
        return self._evaluate(x)


def bind_product(method: str, feval: object, name: str, x: Array) -> Product:
    """`feval`'s product `name` at the current value of `x`, with its result validated."""
    multiply = getattr(feval, name)
    return lambda vector: conform_array(f"{method}: {name}'s result", multiply(x, vector), x)


def estimate_hessian_product(method: str, feval: Feval, x: Array, vector: Array) -> Array:
    """H `vector`, from a central difference of the gradient. `x` is restored afterwards."""
    peak = float(abs(vector).max())
    if peak == 0:
        return namespace(x).zeros_like(x)
    # This step balances the difference's truncation error against rounding in the dtype of x.
    step = float(np.finfo(x.dtype).eps) ** (1 / 3) * max(1, float(abs(x).max()))
    direction = vector / peak
    origin = x.copy()
    try:
        add_scaled(origin, step, direction, out=x)
        upper = evaluate_objective(method, feval, x)[1].copy()
        add_scaled(origin, -step, direction, out=x)
        return (upper - evaluate_objective(method, feval, x)[1]) * (peak / (2 * step))
    finally:
        x[...] = origin


def build_matrix(multiply: Product, x: Array, indices: np.ndarray) -> Array:
    """The rows and columns `indices` of a symmetric matrix in float64, from one product each."""
    xp = namespace(x)
    selection = xp.asarray(indices)
    matrix = xp.empty((len(indices), len(indices)), np.float64)
    for row, index in enumerate(indices.tolist()):
        unit = xp.zeros(x.size, x.dtype)
        unit[index] = 1
        matrix[row] = multiply(unit.reshape(x.shape)).reshape(-1)[selection]
    return (matrix + matrix.T) / 2


def compute_gram_matrix(rows: Array, indices: np.ndarray) -> Array:
    """J^T J in float64, where J is the columns `indices` of `rows`."""
    if not np.array_equal(indices, np.arange(rows.shape[1])):
        rows = rows[:, namespace(rows).asarray(indices)]
    rows = rows.astype(np.float64, copy=False)
    return rows.T @ rows
