"""The L-BFGS history of recent steps, and the search direction computed from it.

This is the compact form of Byrd, Nocedal and Schnabel (1994). It gives the direction of the usual
two-loop recursion from two matrix-vector products, so the history is read twice and never copied.
"""

import math
from typing import NamedTuple

import numpy as np

from ..formulas import vector_formula
from ..problem import add_scaled, convert_like, get_state_vector
from ..runtime import Array, namespace, to_host
from ..runtime.arrays import FLOATS
from ..tables import Table

# pairs     (capacity, 2, n): a ring buffer of steps s and gradient changes y, on the device of x
# inverse   the inverse of R, where R[i, j] = s_i . y_j unless pair i is newer than pair j, else 0
# yy        y_i . y_j
# products  (stored, 2): every s and y times g_old
HISTORY_KEYS = ("pairs", "inverse", "yy", "products", "nPairs", "Hdiag")

_MIN_CURVATURE = 1e-10
_INITIAL_CAPACITY = 32
_SQRT_EPSILON = {dtype.itemsize: math.sqrt(np.finfo(dtype).eps) for dtype in FLOATS}


def clear_history(state: Table) -> None:
    for key in HISTORY_KEYS:
        state.pop(key, None)


class GradientChange(NamedTuple):
    """Sums over a new gradient g, its change y since the last direction d was chosen, and d."""

    l1_norm: float  # of g
    gg: float
    yy: float
    yd: float


def measure_change(state: Table, gradient: Array) -> GradientChange:
    direction = get_state_vector("optim.lbfgs", state, "d", gradient)
    previous = get_state_vector("optim.lbfgs", state, "g_old", gradient)
    return GradientChange(
        *[total.item() for total in _compute_change_terms.sum(gradient, previous, direction)]
    )


def compute_direction(
    state: Table, gradient: Array, change: GradientChange, max_pairs: int
) -> Array:
    """Record the step state["t"] * state["d"], then overwrite "d" and "g_old".

    At most `max_pairs` pairs are kept. Returns the new direction, -H g.
    """
    direction = state["d"]
    previous = state["g_old"]
    step = float(state.get("t", 0.0))
    ys = step * change.yd
    yy = change.yy
    index = None
    if _MIN_CURVATURE < ys < math.inf and 0 < yy < math.inf:
        index = _allocate_pair(state, gradient, max_pairs)
        s, y = (row.reshape(gradient.shape) for row in state["pairs"][index])
        _compute_pair(gradient, previous, direction, step, out=(s, y, previous))
    else:
        previous[...] = gradient
    if "pairs" not in state:
        direction[...] = -gradient
        return direction

    rows = state["pairs"][: len(state["yy"])].reshape(-1, gradient.size)
    products = _compute_products(rows, previous)
    if index is not None:
        # The products with y = g - g_old are a difference of known ones, unless that cancels.
        cancels = yy < change.gg * _SQRT_EPSILON[gradient.itemsize]
        y_products = _compute_products(rows, y) if cancels else products - state["products"]
        _insert_pair(state, index, y_products, ys, yy)
    state["products"] = products

    inverse = state["inverse"]
    scale = float(state["Hdiag"])
    alpha = inverse @ products[:, 0]
    weights = np.empty_like(products)
    residual = scale * (products[:, 1] - state["yy"] @ alpha) - alpha / inverse.diagonal()
    weights[:, 0] = residual @ inverse
    weights[:, 1] = scale * alpha
    flat = direction.reshape(-1)
    namespace(rows).dot(convert_like(weights.ravel(), rows), rows, out=flat)
    add_scaled(flat.reshape(gradient.shape), -scale, gradient, out=direction)
    return direction


def _compute_products(rows: Array, vector: Array) -> np.ndarray:
    return to_host(rows @ vector.reshape(-1)).astype(np.float64).reshape(-1, 2)


def prepare_history(state: Table, x: Array, max_pairs: int) -> None:
    """Move a loaded history to the device of x, or clear it if it does not fit `max_pairs`."""
    if "pairs" in state:
        stored_count = len(state["yy"])
        wrapped = state["nPairs"] > stored_count
        if stored_count > max_pairs or (wrapped and stored_count != max_pairs):
            clear_history(state)
        else:
            state["pairs"] = convert_like(state["pairs"], x)


def _allocate_pair(state: Table, gradient: Array, max_pairs: int) -> int:
    """The index of the next pair: a new one until `max_pairs` are stored, then the oldest."""
    pair_count = int(state.get("nPairs", 0))
    state["nPairs"] = pair_count + 1
    if pair_count >= max_pairs:
        return pair_count % max_pairs
    if pair_count == len(state.get("pairs", ())):
        capacity = min(max_pairs, max(_INITIAL_CAPACITY, 2 * pair_count))
        pairs = namespace(gradient).zeros((capacity, 2, gradient.size), gradient.dtype)
        if pair_count:
            pairs[:pair_count] = state["pairs"]
        state["pairs"] = pairs
    for key, width in (("inverse", pair_count + 1), ("yy", pair_count + 1), ("products", 2)):
        resized = np.zeros((pair_count + 1, width))
        if pair_count:
            resized[:pair_count, : state[key].shape[1]] = state[key]
        state[key] = resized
    return pair_count


def _insert_pair(state: Table, index: int, y_products: np.ndarray, ys: float, yy: float) -> None:
    """Register the pair at `index`, given the products of its y with every s and y."""
    inverse = state["inverse"]
    # R is triangular in order of age, so zeroing a row and a column removes the oldest pair.
    inverse[index] = inverse[:, index] = 0
    inverse[:, index] = inverse @ y_products[:, 0] / -ys
    inverse[index, index] = 1 / ys
    state["yy"][index] = state["yy"][:, index] = y_products[:, 1]
    state["yy"][index, index] = yy
    state["Hdiag"] = ys / yy


@vector_formula
def _compute_change_terms(gradient: Array, previous: Array, direction: Array) -> tuple[Array, ...]:
    change = gradient - previous
    return abs(gradient), gradient * gradient, change * change, change * direction


@vector_formula
def _compute_pair(
    gradient: Array, previous: Array, direction: Array, step: float
) -> tuple[Array, Array, Array]:
    return step * direction, gradient - previous, gradient
