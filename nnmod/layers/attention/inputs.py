"""The input of an attention layer: one to three sequences, and optionally a padding mask."""

from typing import NamedTuple

from optim.runtime import Array

from ... import kernels
from ...core.checks import expect_arrays, expect_shape
from ...trees import ArrayTree, get_shapes, is_table

# For each number of sequences, which of the query, key and value projections each one gets.
_PROJECTION_RANGES = {
    1: [range(3)],
    2: [range(1), range(1, 3)],
    3: [range(1), range(1, 2), range(2, 3)],
}


class AttentionInput(NamedTuple):
    """The entries of an input, each with a batch axis."""

    sequences: list[Array]
    padding: Array | None
    is_single: bool

    @classmethod
    def parse(cls, input: ArrayTree, embed_size: int) -> AttentionInput:
        sequences = list(input) if is_table(input) else [input]
        expect_arrays(sequences)
        queries = sequences[0]
        expect_shape(queries, ("N", "T", embed_size), ("T", embed_size))
        padding = sequences.pop() if sequences[-1].ndim < queries.ndim else None
        if len(sequences) not in _PROJECTION_RANGES:
            raise ValueError(
                "expected x, [x, memory] or [query, key, value], and optionally a padding mask "
                f"as the last entry; got the shapes {get_shapes(input)}"
            )
        batch_shape = queries.shape[:-2]
        for sequence in sequences[1:]:
            expect_shape(sequence, (*batch_shape, "S", embed_size))
        key_count = sequences[-1].shape[-2]
        if len(sequences) == 3:
            hint = "the keys and the values must have the same length"
            expect_shape(sequences[1], sequences[2].shape, hint=hint)
        if key_count == 0:
            raise ValueError(f"expected at least one key, got the shape {sequences[-1].shape}")
        if padding is not None:
            hint = "a padding mask has one entry per key, which is true for padding"
            expect_shape(padding, (*batch_shape, key_count), hint=hint)
        if batch_shape:
            return cls(sequences, padding, False)
        return cls([x[None] for x in sequences], None if padding is None else padding[None], True)

    def get_projection_ranges(self) -> list[range]:
        """For each sequence, its indices among the query, key and value projections."""
        return _PROJECTION_RANGES[len(self.sequences)]

    def assemble_gradient(self, gradients: list[Array], input: ArrayTree) -> ArrayTree:
        """The gradients of the sequences in the structure of `input`. The mask's is zero."""
        if self.padding is not None:
            gradients = [*gradients, kernels.zeros_like(self.padding)]
        if self.is_single:
            gradients = [gradient[0] for gradient in gradients]
        return gradients if is_table(input) else gradients[0]
