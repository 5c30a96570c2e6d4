"""What a model tells the optimizers about its flat vector, without either importing the other.

Entries are attached to an array through weak references, so they never keep it alive.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Array

MIN_SKIPPED_SIZE = 1 << 16  # elements; skipping fewer frozen ones does not repay another launch


class Multipliers(NamedTuple):
    """Per-element factors on the learning rate and the weight decay. None stands for all ones."""

    learning_rates: Array | None = None
    weight_decays: Array | None = None


class WeightMatrix(NamedTuple):
    """A matrix that is stored in row-major order from element `offset` of a flat vector."""

    offset: int
    rows: int
    columns: int


NO_MULTIPLIERS = Multipliers()

_retirement_reasons: dict[int, str] = {}
_multiplier_sources: dict[int, Callable[[], Multipliers]] = {}
_weight_matrices: dict[int, Sequence[WeightMatrix]] = {}
_trainable_slices: dict[int, list[slice]] = {}  # by the id of the learning-rate multipliers


def attach_entry[Entry](registry: dict[int, Entry], vector: Array, entry: Entry) -> None:
    """Set `registry[id(vector)]` for as long as `vector` is alive."""
    if id(vector) not in registry:
        weakref.finalize(vector, registry.pop, id(vector))
    registry[id(vector)] = entry


def retire(vector: Array, reason: str) -> None:
    """Make every optimizer reject `vector` and, if it owns its memory, any view of it."""
    if id(vector) not in _retirement_reasons:
        attach_entry(_retirement_reasons, vector, reason)


def reject_retired(vector: Array) -> None:
    """Raise ValueError if `vector` is no longer the memory of its model's parameters."""
    reasons = _retirement_reasons
    if reasons and (reason := reasons.get(id(vector)) or reasons.get(id(vector.base))):
        raise ValueError(
            f"this vector no longer drives its model: {reason}. "
            "Call getParameters() again and use the new vectors"
        )


def register_multipliers(vector: Array, source: Callable[[], Multipliers]) -> None:
    """Make `source()` supply the multipliers of `vector`. It must not refer to `vector`."""
    attach_entry(_multiplier_sources, vector, source)


def get_multipliers(vector: Array) -> Multipliers:
    """The current multipliers of a model's flat vector; `NO_MULTIPLIERS` for any other array."""
    source = _multiplier_sources.get(id(vector))
    return NO_MULTIPLIERS if source is None else source()


def is_model_vector(vector: Array) -> bool:
    """Whether a model's `getParameters` has returned `vector` as its parameters."""
    return id(vector) in _multiplier_sources


def get_trainable_slices(vector: np.ndarray) -> list[slice]:
    """Slices that cover `vector`, except for the aligned blocks that its model freezes entirely."""
    rates = get_multipliers(vector).learning_rates
    if rates is None or rates.size < MIN_SKIPPED_SIZE:
        return [slice(None)]
    if id(rates) not in _trainable_slices:
        starts = np.arange(0, rates.size, MIN_SKIPPED_SIZE)
        is_trainable = np.logical_or.reduceat(rates != 0, starts)
        edges = np.flatnonzero(np.diff(is_trainable, prepend=False, append=False))
        bounds = (MIN_SKIPPED_SIZE * edges).reshape(-1, 2).tolist()
        attach_entry(_trainable_slices, rates, [slice(*pair) for pair in bounds])
    return _trainable_slices[id(rates)]


def register_weight_matrices(vector: Array, matrices: Sequence[WeightMatrix]) -> None:
    """Record the matrices in `vector`, which are disjoint and ordered by offset."""
    attach_entry(_weight_matrices, vector, matrices)


def get_weight_matrices(vector: Array) -> Sequence[WeightMatrix] | None:
    """The weight matrices of a model's flat vector; None for any other array."""
    return _weight_matrices.get(id(vector))
