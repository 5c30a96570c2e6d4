"""Dropout of attention weights, with a mask that backward recomputes from one seed per position."""

from typing import NamedTuple

import numpy as np

from optim.runtime import Array, formula

from ... import kernels

# With these, every intermediate value is exact in float32, so that fusion cannot change the mask.
_FACTOR_RANGE = 2.0**11
_OFFSET_RANGE = 2.0**22


@formula
def _quantize_seeds(factor: Array, offset: Array) -> tuple[Array, Array]:
    return np.floor(factor * _FACTOR_RANGE), np.floor(offset * _OFFSET_RANGE) / _OFFSET_RANGE


def _get_fraction(x: Array) -> Array:
    return x - np.floor(x)


def compute_dropout_gain(
    query_factor: Array, query_offset: Array, key_factor: Array, key_offset: Array, p: float
) -> Array:
    """0 with probability `p`, and else 1 / (1 - p). For use within a formula.

    The offsets make any three values uniform and independent. The product decorrelates the four
    corners of a rectangle, which the offsets alone would tie together.
    """
    product = _get_fraction(query_factor * key_factor * (1 / _FACTOR_RANGE))
    return np.where(_get_fraction(product + query_offset + key_offset) >= p, 1 / (1 - p), 0)


class DropoutSeeds(NamedTuple):
    """A random factor and offset for each query, (B, T, 1), and for each key, (B, 1, S)."""

    query_seeds: tuple[Array, Array]
    key_seeds: tuple[Array, Array]
    probability: float

    @classmethod
    def draw(cls, queries: Array, keys: Array, probability: float) -> DropoutSeeds:
        def draw_seeds(like: Array) -> tuple[Array, Array]:
            return _quantize_seeds(kernels.uniform(like), kernels.uniform(like))

        return cls(
            draw_seeds(queries[..., :1]), draw_seeds(keys[..., :1].swapaxes(1, 2)), probability
        )

    def select_operands(self, queries: slice, keys: slice) -> tuple[object, ...]:
        """The arguments of `compute_dropout_gain` for one tile of the scores."""
        return (
            *(seeds[:, queries] for seeds in self.query_seeds),
            *(seeds[:, :, keys] for seeds in self.key_seeds),
            self.probability,
        )
