"""Support for the methods that search in float64 vectors on the host."""

import math

import numpy as np

from ..freezing import get_trainable_mask
from ..problem import LossFunction, convert_like, evaluate_loss
from ..runtime import Array, to_host
from ..tables import Table


def copy_to_host(array: Array) -> np.ndarray:
    """A flat float64 copy of `array`."""
    return to_host(array).astype(np.float64).ravel()


def copy_from_host(x: Array, vector: np.ndarray) -> None:
    x[...] = convert_like(vector.reshape(x.shape), x)


def create_generator(seed: int, state: Table) -> np.random.Generator:
    """A generator that depends on `seed` and on the number of earlier calls with `state`."""
    state["calls"] = int(state.get("calls", 0)) + 1
    return np.random.default_rng([seed, state["calls"]])


class CandidateEvaluator:
    """Evaluates candidates in `x` itself, and leaves the best there when the `with` block ends.

    A candidate holds only the elements of `x` that are not frozen.
    """

    def __init__(self, method: str, feval: LossFunction, x: Array) -> None:
        self._method = method
        self._feval = feval
        self._x = x
        self._point = copy_to_host(x)
        self._trainable = get_trainable_mask(x)
        self.best = self._point[self._trainable]
        self.best_loss = math.inf
        self.evaluation_count = 0

    def evaluate_candidate(self, candidate: np.ndarray) -> float:
        """The loss at `candidate`; infinity if it is not finite, so that it ranks last."""
        self._write_candidate(candidate)
        loss = evaluate_loss(self._method, self._feval, self._x)
        self.evaluation_count += 1
        if not math.isfinite(loss):
            return math.inf
        if loss < self.best_loss:
            self.best = candidate.copy()
            self.best_loss = loss
        return loss

    def _write_candidate(self, candidate: np.ndarray) -> None:
        self._point[self._trainable] = candidate
        copy_from_host(self._x, self._point)

    def __enter__(self) -> CandidateEvaluator:
        return self

    def __exit__(self, *exception: object) -> None:
        self._write_candidate(self.best)
