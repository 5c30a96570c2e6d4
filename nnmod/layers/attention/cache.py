"""The key-value cache of self-attention."""

from typing import Self

import numpy as np

from optim.runtime import Array, formula, invalidate_trace, namespace
from optim.runtime.context import TRACER

from ... import kernels
from ..rows import checked_indices
from .positions import PositionTracker

MIN_CAPACITY = 64  # steps; the capacity doubles from here


@formula
def _mark_visible(padding: Array) -> Array:
    return np.where(padding == 0, 1, 0)


class KeyValueCache(PositionTracker):
    """The base of a layer that remembers keys and values, in arrays of a power-of-two capacity.

    Only the capacity is part of a graph, so one graph serves every step until the cache is full.
    """

    cachedHeads: Array | None = None
    """The keys and the values, (2, N * H, capacity, d). Unused steps are zero."""

    cachedVisibility: Array | None = None
    """(N, capacity, 1). It is 1 for a remembered step, and 0 for padding and unused steps."""

    def resetStates(self) -> Self:
        """Empty the key-value cache. The next call starts at position 0, with any batch size."""
        for array in (self.cachedHeads, self.cachedVisibility):
            if array is not None:
                array.fill(0)
        return super().resetStates()

    def _reserve_steps(self, heads: Array, batch_size: int) -> tuple[Array, Array]:
        """`cachedHeads` and `cachedVisibility`, reallocated if `heads` does not fit in them."""
        _, head_count, step_count, head_size = heads.shape
        position = self._ensure_position(heads)
        length = int(position[0])
        old_heads = self.cachedHeads
        old_visibility = self.cachedVisibility
        if old_heads is not None and old_visibility is not None:
            if len(old_visibility) != batch_size and length:
                raise ValueError(
                    f"the remembered state is that of {len(old_visibility)} sequences, "
                    f"but this batch has {batch_size}; call resetStates() first"
                )
            if len(old_visibility) == batch_size and length + step_count <= old_heads.shape[2]:
                return old_heads, old_visibility
        capacity = max(MIN_CAPACITY, 1 << (length + step_count - 1).bit_length())
        new_heads = namespace(heads).zeros((2, head_count, capacity, head_size), heads.dtype)
        new_visibility = namespace(heads).zeros((batch_size, capacity, 1), heads.dtype)
        if length and old_heads is not None and old_visibility is not None:
            new_heads[:, :, : old_heads.shape[2]] = old_heads
            new_visibility[:, : old_heads.shape[2]] = old_visibility
        self.cachedHeads = new_heads
        self.cachedVisibility = new_visibility
        return new_heads, new_visibility

    def _append_steps(
        self, heads: Array, padding: Array | None, positions: Array, batch_size: int
    ) -> tuple[Array, Array, Array]:
        """Store the keys and values `heads`, (2, N * H, T, d), and their (N, T) `padding`.

        Returns `cachedHeads`, the (N, capacity) visibility, and the indices of the new steps.
        """
        tracer = TRACER.get()
        if tracer is not None and id(self) in tracer.preconditions:
            invalidate_trace()  # in a second use within one pass, `position` is not yet current
        cached_heads, visibility = self._reserve_steps(heads, batch_size)
        step_count = len(positions)
        capacity = visibility.shape[1]
        if tracer is not None:
            position = self._ensure_position(heads)
            tracer.preconditions[id(self)] = lambda: int(position[0]) + step_count <= capacity
        indices = checked_indices(positions, capacity, what="position")
        kernels.add_rows(merge_leading_axes(cached_heads), indices, merge_leading_axes(heads))
        is_visible = kernels.empty((batch_size, step_count, 1), heads)
        _mark_visible(0.0 if padding is None else padding[..., None], out=is_visible)
        kernels.add_rows(visibility, indices, is_visible)
        if self.train:  # `resetStates` may come before `backward`
            cached_heads = kernels.copy(cached_heads)
        return cached_heads, visibility[..., 0], indices


def merge_leading_axes(x: Array) -> Array:
    """(A, B, ...) as (A * B, ...)."""
    return kernels.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
