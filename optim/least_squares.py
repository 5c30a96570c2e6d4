"""A `feval` from a function that returns residuals."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .curvature import build_matrix, compute_gram_matrix
from .freezing import get_trainable_mask
from .problem import convert_like
from .runtime import Array, is_array, namespace
from .validation import require_callable

_NAME = "optim.leastSquares"


class leastSquares:
    """The `feval` of sum(r**2) / 2, for the residuals r = `residuals(x)`.

    The Jacobian J has one row per residual and one column per element of x. It is `jacobian(x)`,
    or the second result if `residuals` returns the tuple (r, J), and may be a SciPy sparse matrix
    or LinearOperator. Without either, it is a dense matrix of central differences, which takes two
    calls per element of x.
    """

    def __init__(
        self, residuals: Callable[[Array], Any], jacobian: Callable[[Array], Any] | None = None
    ) -> None:
        self._residual_function = require_callable(f"{_NAME}: residuals", residuals)
        if jacobian is not None:
            require_callable(f"{_NAME}: jacobian", jacobian)
        self._jacobian_function = jacobian
        self._point: Array | None = None  # where the two values below were computed
        self._residuals: Array
        self._jacobian: Any = None

    def __call__(self, x: Array) -> tuple[float, Array]:
        return self.compute_loss(x), self.compute_gradient(x)

    def compute_loss(self, x: Array) -> float:
        """The loss alone, for which no Jacobian is computed."""
        self._point = None
        self._residuals, jacobian = self._evaluate_residuals(x)
        self._jacobian = copy.copy(jacobian)  # the function's next call may reuse the array
        self._point = x.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            return float(self._residuals @ self._residuals) / 2

    def compute_gradient(self, x: Array) -> Array:
        """J^T r."""
        jacobian = self._get_jacobian(x)
        with np.errstate(over="ignore", invalid="ignore"):
            return convert_like(jacobian.T @ self._residuals, x).reshape(x.shape)

    def gaussNewtonProduct(self, x: Array, v: Array) -> Array:
        """J^T J v."""
        jacobian = self._get_jacobian(x)
        return convert_like(jacobian.T @ (jacobian @ v.reshape(-1)), x).reshape(x.shape)

    def gaussNewtonSecant(self, x: Array, v: Array) -> Array:
        """J^T (r(x + v) - r(x))."""
        jacobian = self._get_jacobian(x)
        origin = x.copy()
        try:
            x += v
            change = self._evaluate_residuals(x)[0] - self._residuals
        finally:
            x[...] = origin
        with np.errstate(over="ignore", invalid="ignore"):
            return convert_like(jacobian.T @ change, x).reshape(x.shape)

    def gaussNewtonMatrix(self, x: Array, indices: np.ndarray | None = None) -> Array:
        """J^T J in float64, or its rows and columns `indices`."""
        indices = np.arange(x.size) if indices is None else indices
        jacobian = self._get_jacobian(x)
        if is_array(jacobian):
            return compute_gram_matrix(jacobian, indices)
        return build_matrix(lambda vector: self.gaussNewtonProduct(x, vector), x, indices)

    def _evaluate_residuals(self, x: Array) -> tuple[Array, Any]:
        """The flat residuals in a new float64 array, and the Jacobian if it came with them."""
        result: Any = self._residual_function(x)
        jacobian = None
        if isinstance(result, tuple) and len(result) == 2 and np.ndim(result[1]):
            result, jacobian = result
        if np.ndim(result) == 0:
            raise TypeError(
                f"{_NAME}: expected an array of residuals or (residuals, jacobian), got the scalar "
                f"{result!r:.40}. A loss and its gradient do not determine the residuals: use "
                "nn.closure with nn.MSECriterion, or a method such as optim.newtonCG"
            )
        if np.iscomplexobj(result):
            raise TypeError(
                f"{_NAME}: the residuals are complex; concatenate their real and imaginary parts"
            )
        return namespace(x).array(result, np.float64).reshape(-1), jacobian

    def _get_jacobian(self, x: Array) -> Any:
        if self._point is None or not namespace(x).array_equal(x, self._point):
            self.compute_loss(x)
        jacobian = self._jacobian
        if jacobian is None:
            jacobian = (self._jacobian_function or self._estimate_jacobian)(x)
        if isinstance(jacobian, list | tuple | np.matrix):
            jacobian = namespace(x).asarray(jacobian)
        expected = self._residuals.size, x.size
        if np.shape(jacobian) != expected:
            raise ValueError(
                f"{_NAME}: expected a Jacobian of shape {expected}, with a row per residual and a "
                f"column per element of x; got {np.shape(jacobian)}"
            )
        self._jacobian = jacobian
        return jacobian

    def _estimate_jacobian(self, x: Array) -> Array:
        xp = namespace(x)
        epsilon = float(np.finfo(x.dtype).eps)
        relative_step = epsilon ** (1 / 3)
        min_change = math.sqrt(epsilon) * float(abs(self._residuals).max())
        columns = xp.zeros((x.size, self._residuals.size))
        for index in np.flatnonzero(get_trainable_mask(x)).tolist():
            position = np.unravel_index(index, x.shape)
            magnitude = abs(float(x[position])) or 1.0
            change, width = self._compute_difference(x, position, relative_step * magnitude)
            if magnitude < 1 and float(abs(change).max()) <= min_change:
                # The element is so close to 0 that a relative step is lost in rounding.
                wide_change, wide_width = self._compute_difference(x, position, relative_step)
                if xp.isfinite(wide_change).all():
                    change, width = wide_change, wide_width
            columns[index] = change / width
        return columns.T

    def _compute_difference(
        self, x: Array, position: tuple[np.intp, ...], step: float
    ) -> tuple[Array, float]:
        """The change of the residuals across x[position] +- step, and that interval's width."""
        center = float(x[position])
        ends = []
        try:
            for offset in (step, -step):
                x[position] = center + offset
                residuals = self._evaluate_residuals(x)[0]
                if namespace(x).isfinite(residuals).all():
                    ends.append((residuals, float(x[position])))
        finally:
            x[position] = center
        if not ends:
            return self._residuals * math.nan, step
        ends.append((self._residuals, center))  # one-sided at the boundary of the function's domain
        return ends[0][0] - ends[1][0], (ends[0][1] - ends[1][1]) or step
