"""The optimization problem: calling `feval`, and validating `x` and the arrays that match it."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .formulas import vector_formula
from .runtime import Array, empty, is_array, namespace, on_gpu, reject_retired, to_host
from .runtime.arrays import FLOATS
from .runtime.cuda.driver import device_scope
from .runtime.registry import is_model_vector
from .tables import Table

type Loss = float | np.floating | Array  # an array is 0-d, and may be on the GPU

type Feval = Callable[[Array], tuple[Loss, Array]]
"""An objective function. It maps `x` to the loss and its gradient."""

type LossFunction = Callable[[Array], Loss | tuple[Loss, Array]]
"""An objective function for a method that needs no gradient."""

NON_FINITE = "non-finite loss or gradient"
SEARCH_FAILED = "line search failed"


def check_point(method: str, x: Array) -> None:
    """Raise if `x` cannot be updated in place."""
    if type(x) is not np.ndarray and not is_model_vector(x) and not is_array(x):
        is_pair = isinstance(x, tuple) and len(x) == 2 and all(map(is_array, x))
        hint = ". Unpack it: x, gradient = model.getParameters()" if is_pair else ""
        raise TypeError(
            f"{method}: x must be a NumPy or CuPy array, as it is updated in place; "
            f"got {type(x).__name__}{hint}"
        )
    reject_retired(x)
    if x.dtype not in FLOATS:
        raise TypeError(f"{method}: x must be float32 or float64, got {x.dtype}; use x.astype")
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        raise ValueError(f"{method}: x is read-only, but is updated in place; pass x.copy()")


def evaluate_objective(method: str, feval: LossFunction, x: Array) -> tuple[Loss, Array]:
    """Call `feval`. Returns its loss unchanged, and its gradient in the dtype and shape of `x`."""
    result = feval(x)
    if not isinstance(result, (tuple, list)) or len(result) < 2 or result[1] is None:
        raise TypeError(f"{method}: feval must return (loss, gradient), got {result!r:.60}")
    gradient = result[1]
    if type(gradient) is not type(x) or gradient.dtype != x.dtype or gradient.shape != x.shape:
        if on_gpu(gradient) != on_gpu(x):
            x_device, gradient_device = ("GPU", "CPU") if on_gpu(x) else ("CPU", "GPU")
            raise TypeError(
                f"{method}: x is on the {x_device} but the gradient is on the {gradient_device}; "
                "feval must return it on the device of x"
            )
        gradient = conform_array(f"{method}: the gradient", gradient, x)
    return result[0], gradient


def evaluate_loss(method: str, feval: LossFunction, x: Array) -> float:
    """The loss from a `feval` that may also return a gradient."""
    result = feval(x)
    return convert_loss(method, result[0] if isinstance(result, tuple | list) else result)


def evaluate_slope(
    method: str, feval: Feval, x: Array, direction: Array
) -> tuple[float, float, Array]:
    """The loss, its derivative along `direction`, and the gradient, for a line search.

    If either number is not finite both become infinity, which a search treats as too long a step.
    """
    loss, gradient = evaluate_objective(method, feval, x)
    loss = convert_loss(method, loss)
    slope = compute_dot(gradient, direction)
    if math.isfinite(loss) and math.isfinite(slope):
        return loss, slope, gradient
    return math.inf, math.inf, gradient


def convert_loss(method: str, loss: Loss) -> float:
    if loss is None or getattr(loss, "size", 1) != 1:
        raise TypeError(f"{method}: the loss must be one number, got {loss!r:.60}")
    return float(loss.item() if is_array(loss) else loss)


def conform_array(name: str, values: ArrayLike, x: Array) -> Array:
    """`values` with the device, dtype and shape of `x`, copied only if necessary.

    `values` must have the shape of `x`, or be a flat vector of the same size.
    """
    array = values if is_array(values) else np.asarray(values)
    if type(array) is not type(x) or array.dtype != x.dtype:
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
        array = convert_like(array, x)
    if array.shape == x.shape:
        return array
    if array.shape != (x.size,):
        raise ValueError(f"{name} has shape {array.shape}, but x has shape {x.shape}")
    return array.reshape(x.shape)


def convert_like(values: Array, reference: Array) -> Array:
    """`values` on the device and in the dtype of `reference`."""
    if not on_gpu(reference):
        values = to_host(values)
    with device_scope(_get_device_id(reference)):
        return namespace(reference).asarray(values, dtype=reference.dtype)


def get_state_vector(method: str, state: Table, key: str, x: Array, initial: float = 0.0) -> Array:
    """`state[key]`, created at first use. A loaded vector takes the device and dtype of `x`."""
    vector = state.get(key)
    if vector is None:
        with device_scope(_get_device_id(x)):
            vector = empty(x.shape, x)  # unlike NumPy's, it is aligned to a cache line
            vector.fill(initial)
    elif type(vector) is type(x) and vector.dtype == x.dtype and vector.shape == x.shape:
        return vector
    state[key] = conform_array(f"{method}: state[{key!r}], left by an earlier call,", vector, x)
    return state[key]


def _get_device_id(array: Array) -> int | None:
    return getattr(array.device, "id", None)


@vector_formula
def add_scaled(origin: Array, step: float, direction: Array) -> Array:
    return origin + step * direction


@vector_formula
def _multiply_elements(first: Array, second: Array) -> Array:
    return first * second


def compute_dot(first: Array, second: Array) -> float:
    return float(_multiply_elements.sum(first, second).item())
