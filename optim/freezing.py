"""Keeping frozen elements, those whose learning-rate multiplier is 0, bit-identical."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .formulas import vector_formula
from .problem import Feval, Loss, evaluate_objective
from .runtime import Array, to_host
from .runtime.registry import get_multipliers


def select_trainable(updated: Array, frozen: Array | float, rates: Array | None) -> Array:
    """Inside a formula: `frozen` where `rates` is 0, and `updated` elsewhere.

    Multiplying by the zero rate would let NaN and infinity through.
    """
    return updated if rates is None else np.where(rates == 0, frozen, updated)


merge_trainable = vector_formula(select_trainable)


def get_trainable_mask(x: Array) -> np.ndarray:
    """A flat boolean vector on the host that is False for the frozen elements of `x`."""
    rates = get_multipliers(x).learning_rates
    return np.ones(x.size, bool) if rates is None else to_host(rates).ravel() != 0


class FrozenElements:
    """The frozen elements of `x`, for a method that has no per-element learning rates."""

    def __init__(self, x: Array) -> None:
        self._rates = get_multipliers(x).learning_rates
        self._values = None if self._rates is None else x.copy()

    def mask_vector(self, vector: Array) -> Array:
        """`vector` with zeros at the frozen elements; `vector` itself if there are none."""
        return vector if self._rates is None else merge_trainable(vector, 0.0, self._rates)

    def mask_objective(self, method: str, feval: Feval) -> Feval:
        """`feval` with a gradient of zero at the frozen elements."""
        if self._rates is None:
            return feval

        def evaluate_masked(x: Array) -> tuple[Loss, Array]:
            loss, gradient = evaluate_objective(method, feval, x)
            return loss, self.mask_vector(gradient)

        return evaluate_masked

    def restore_values(self, point: Array) -> None:
        """Write the frozen elements' original values into `point`."""
        if self._rates is not None:
            merge_trainable(point, self._values, self._rates, out=point)


@contextmanager
def preserve_frozen(x: Array) -> Iterator[FrozenElements]:
    """Restore the frozen elements of `x` on exit. Even a step of zero turns -0.0 into 0.0."""
    frozen = FrozenElements(x)
    try:
        yield frozen
    finally:
        frozen.restore_values(x)
