"""softmax(queries @ keys.T / sqrt(d)) @ values, one tile of the scores at a time.

The first axis, B, holds all heads of all samples. A tile has a block of queries and every key that
they may attend to. Backward recomputes the tiles, so memory is linear in the lengths.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...kernels.blocking import choose_query_block_length
from .dropout import DropoutSeeds, compute_dropout_gain


@formula
def _mask_scores(scores: Array, query_limit: Array | float, key_position: Array) -> Array:
    return np.where(key_position <= query_limit, scores, -np.inf)


@formula
def _choose_shift(maximum: Array) -> Array:
    return np.where(maximum == -np.inf, 0, maximum)


@formula
def _invert_sum(total: Array) -> Array:
    return np.where(total == 0, 0, 1 / total)


@formula
def _exponentiate_scores(scores: Array, shift: Array) -> Array:
    return np.exp(scores - shift)


@formula
def _drop_weights(weights: Array, *dropout: Any) -> Array:
    return weights * compute_dropout_gain(*dropout)


@formula
def _compute_score_gradient(
    scores: Array, grad_weights: Array, shift: Array, mean_gradient: Array, *dropout: Any
) -> tuple[Array, Array]:
    """The unnormalized weights after dropout, and the gradient of the scores."""
    weights = np.exp(scores - shift)
    if not dropout:
        return weights, weights * (grad_weights - mean_gradient)
    gain = compute_dropout_gain(*dropout)
    return weights * gain, weights * (grad_weights * gain - mean_gradient)


class AttentionMask(NamedTuple):
    """A query attends to the keys whose position is at most its limit."""

    query_limits: Array | None
    """(T, 1). None admits every finite position."""
    key_positions: Array
    """(B, 1, S). Infinite for a key that no query attends to."""
    is_triangular: bool
    """Whether the limit of query i is i, so that the keys after it need not be computed."""
    has_hidden_keys: bool
    """Whether some positions may be infinite."""


class SoftmaxStatistics(NamedTuple):
    """For each query, (B, T, 1): its weights are exp(score - shift) * inverse_sum."""

    shifts: Array
    inverse_sums: Array


class _Tile(NamedTuple):
    queries: slice
    keys: slice


class ScaledDotProduct(NamedTuple):
    """Attention of (B, T, d) `queries` to (B, S, d) `keys` and `values`."""

    queries: Array
    keys: Array
    values: Array
    mask: AttentionMask | None
    dropout: DropoutSeeds | None

    @property
    def score_scale(self) -> float:
        return float(self.queries.shape[-1] ** -0.5)

    def _iter_tiles(self) -> Iterator[_Tile]:
        """The last queries come first, as they have the most keys."""
        query_count = self.queries.shape[1]
        key_count = self.keys.shape[1]
        is_triangular = self.mask is not None and self.mask.is_triangular
        block_length = choose_query_block_length(self.queries, is_triangular)
        for start in reversed(range(0, query_count, block_length)):
            stop = min(start + block_length, query_count)
            keys = slice(0, min(stop, key_count) if is_triangular else key_count)
            yield _Tile(slice(start, stop), keys)

    def _compute_scores(self, tile: _Tile) -> Array:
        queries = self.queries[:, tile.queries]
        keys = self.keys[:, tile.keys]
        scores = kernels.matmul(queries, keys.swapaxes(1, 2), scale=self.score_scale)
        if (mask := self.mask) is not None:
            is_diagonal_only = mask.is_triangular and not mask.has_hidden_keys
            columns = slice(tile.queries.start if is_diagonal_only else 0, tile.keys.stop)
            limits = keys.shape[1] if mask.query_limits is None else mask.query_limits[tile.queries]
            if (masked := scores[..., columns]).size:
                _mask_scores(masked, limits, mask.key_positions[:, :, columns], out=masked)
        return scores

    def compute_weighted_sums(self) -> tuple[Array, SoftmaxStatistics]:
        """The (B, T, d) result before it is multiplied by `inverse_sums`, and the statistics.

        The result is zero for a query that attends to no key.
        """
        sums = kernels.empty(self.queries.shape, self.queries)
        shifts = kernels.empty((*sums.shape[:2], 1), sums)
        inverse_sums = kernels.empty_like(shifts)
        for tile in self._iter_tiles():
            rows = slice(None), tile.queries
            weights = self._compute_scores(tile)
            _choose_shift(kernels.reduce_max(weights, 2), out=shifts[rows])
            _exponentiate_scores(weights, shifts[rows], out=weights)
            _invert_sum(kernels.reduce_sum(weights, 2), out=inverse_sums[rows])
            if self.dropout is not None:
                _drop_weights(weights, *self.dropout.select_operands(*tile), out=weights)
            kernels.matmul(weights, self.values[:, tile.keys], sums[rows])
        return sums, SoftmaxStatistics(shifts, inverse_sums)

    def compute_gradients(
        self, grad_sums: Array, mean_gradients: Array, shifts: Array, outputs: list[Array]
    ) -> None:
        """Fill `outputs` with the gradients of the queries, the keys and the values.

        `grad_sums` is the result's gradient times `inverse_sums`, and `mean_gradients` is its dot
        product with the result, (B, T, 1).
        """
        grad_queries, grad_keys, grad_values = outputs
        scale = self.score_scale
        for tile in self._iter_tiles():
            rows = slice(None), tile.queries
            columns = slice(None), tile.keys
            accumulate = tile.queries.stop < self.queries.shape[1]
            if not accumulate and tile.keys.stop < self.keys.shape[1]:
                kernels.fill(grad_keys[:, tile.keys.stop :], 0.0)
                kernels.fill(grad_values[:, tile.keys.stop :], 0.0)
            dropout = () if self.dropout is None else self.dropout.select_operands(*tile)
            weights = self._compute_scores(tile)
            grad = kernels.empty_like(weights)
            kernels.matmul(grad_sums[rows], self.values[columns].swapaxes(1, 2), grad)
            _compute_score_gradient(
                weights, grad, shifts[rows], mean_gradients[rows], *dropout, out=(weights, grad)
            )
            add_product = functools.partial(kernels.matmul, accumulate=accumulate)
            add_product(weights.swapaxes(1, 2), grad_sums[rows], grad_values[columns])
            add_product(grad.swapaxes(1, 2), self.queries[rows], grad_keys[columns], scale=scale)
            kernels.matmul(grad, self.keys[columns], grad_queries[rows], scale=scale)
