"""Positions within a sequence: counting them across calls, embedding them, and rotary encoding."""

from typing import Self

import numpy as np

from optim.runtime import Array, formula, namespace

from ... import kernels
from ...core.checks import expect_shape, validate_integer
from ...core.joint import JointModule
from ..axes import validate_optional_integer
from ..rows import initialize_normal

__all__ = ["PositionalEmbedding"]

SINUSOID_BASE = 10000.0


def create_range(length: int, like: Array) -> Array:
    """0, 1, ..., length - 1 in the float dtype of `like`, as formulas take no integers."""
    return kernels.constant(np.arange(length), like)


def compute_frequencies(size: int, base: float) -> np.ndarray:
    """The angle per position of each pair among `size` features: base^(-2 i / size)."""
    return np.power(float(base), -np.arange(0, size, 2) / size)


@formula
def _compute_sinusoids(position: Array, frequency: Array) -> tuple[Array, Array]:
    return np.sin(position * frequency), np.cos(position * frequency)


def compute_sinusoids(positions: Array, size: int, base: float) -> tuple[Array, Array]:
    """The sines and the cosines for (T,) positions, each (T, ceil(size / 2))."""
    frequencies = kernels.constant(compute_frequencies(size, base), positions)
    return _compute_sinusoids(positions[:, None], frequencies)


@formula
def _rotate_pairs(
    first: Array, second: Array, sine: Array, cosine: Array, is_inverse: bool
) -> tuple[Array, Array]:
    sine = -sine if is_inverse else sine
    return first * cosine - second * sine, second * cosine + first * sine


def rotate_features(x: Array, sinusoids: tuple[Array, Array], is_inverse: bool = False) -> None:
    """Rotate each pair of features (i, i + d / 2) of the (..., T, d) array `x`, in place."""
    half_size = x.shape[-1] // 2
    halves = x[..., :half_size], x[..., half_size:]
    _rotate_pairs(*halves, *sinusoids, is_inverse, out=halves)


class PositionTracker(JointModule):
    """The base of layers whose positions, with `rememberStates`, continue from call to call."""

    rememberStates = False

    position: Array | None = None
    """The number of remembered steps, (1,). It is an array, so that a graph can advance it."""

    def resetStates(self) -> Self:
        """Let the next call start at position 0, with a batch of any size."""
        if self.position is not None:
            self.position.fill(0)  # in place, so that compiled graphs stay valid
        return self

    def _ensure_position(self, like: Array) -> Array:
        if self.position is None:
            self.position = namespace(like).zeros(1, like.dtype)
        return self.position

    def _compute_positions(self, x: Array) -> Array:
        """The (T,) positions of the steps of `x`, which is (..., T, D)."""
        steps = create_range(x.shape[-2], x)
        return kernels.add(steps, self._ensure_position(x)) if self.rememberStates else steps

    def _advance_position(self, x: Array) -> None:
        if self.rememberStates:
            position = self._ensure_position(x)
            kernels.add(position, x.shape[-2], out=position)


def _describe_excess_length(positions: Array, max_length: int) -> str | None:
    length = int(positions[-1]) + 1 if positions.size else 0
    if length <= max_length:
        return None
    return (
        f"the sequence has reached {length} steps, but maxLength={max_length}; "
        "call resetStates() and pass fewer steps"
    )


class PositionalEmbedding(PositionTracker):
    """Adds a vector for each position to (N, T, embedSize) or (T, embedSize): y[t] = x[t] + p[t].

    By default p is fixed and T is unlimited (Vaswani et al., 2017):

        p[t, 2 i] = sin(t / 10000^(2 i / embedSize)),  p[t, 2 i + 1] = cos(the same angle)

    With `maxLength`, p is the learned `weight`, (maxLength, embedSize), which starts as normal
    values of deviation 0.02, and T may be any length up to `maxLength`.
    With `rememberStates` each call starts where the previous one ended, until `resetStates()`.
    """

    takes = "array"
    hasWeightMatrices = False
    replayable = True
    weight: Array | None = None
    gradWeight: Array | None = None

    def __init__(
        self, embedSize: int, maxLength: int | None = None, *, rememberStates: bool = False
    ) -> None:
        self.embedSize = validate_integer(self, "embedSize", embedSize)
        self.maxLength = validate_optional_integer(self, "maxLength", maxLength)
        self.rememberStates = rememberStates
        if self.maxLength is not None:
            self.addParameter("weight", (self.maxLength, self.embedSize))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        if self.weight is not None:
            initialize_normal(self.weight, 0.02 if stdv is None else stdv)
        return self.resetStates()

    def _compute_fixed_rows(self, input: Array) -> Array:
        positions = self._compute_positions(input)
        sines, cosines = compute_sinusoids(positions, self.embedSize, SINUSOID_BASE)
        rows = kernels.empty(input.shape[-2:], input)
        kernels.copy(sines, rows[:, ::2])
        kernels.copy(cosines[:, : self.embedSize // 2], rows[:, 1::2])
        return rows

    def updateOutput(self, input: Array) -> Array:
        expect_shape(input, ("N", "T", self.embedSize), ("T", self.embedSize))
        length = input.shape[-2]
        indices = None
        if self.weight is None:
            rows = self._compute_fixed_rows(input)
        elif length > (max_length := len(self.weight)):
            raise ValueError(f"the input has {length} steps, but maxLength={max_length}")
        elif self.rememberStates:
            positions = self._compute_positions(input)
            indices = kernels.as_indices(
                positions, 0, max_length, _describe_excess_length, max_length
            )
            rows = kernels.take_rows(self.weight, indices)
        else:
            rows = self.weight[:length]
        self._advance_position(input)
        self._saved = indices
        self.output = kernels.add(input, rows)
        return self.output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> Array:
        if scale is not None and self.gradWeight is not None:
            rows = gradOutput if gradOutput.ndim == 2 else kernels.reduce_sum(gradOutput, 0)[0]
            if self._saved is None:
                kernels.add_scaled(self.gradWeight[: len(rows)], rows, scale)
            else:
                kernels.add_rows(self.gradWeight, self._saved, rows, scale)
        return gradOutput

    def _format_details(self) -> str:
        limit = "" if self.maxLength is None else f", maxLength={self.maxLength}"
        return f"({self.embedSize}{limit})"
