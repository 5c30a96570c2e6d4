"""Attention, positional embeddings and transformer blocks."""

import numpy as np

import nnmod as nn
from catalogue import Entry
from catalogue.standardization import randomize_parameters

QUERIES = 2, 3, 4
MEMORY = 2, 2, 4


def create_padding(random):
    """The first query of the second sample has no key left under a causal mask."""
    return np.array([[0, 0, 1], [1, 0, 0]])


ENTRIES = [
    Entry(
        lambda: randomize_parameters(nn.MultiHeadAttention(4, 2, True, rotary=True)),
        [QUERIES, create_padding],
    ),
    Entry(lambda: nn.MultiHeadAttention(4, 2, bias=False), [QUERIES, MEMORY, MEMORY]),
    Entry(lambda: nn.MultiHeadAttention(4, 2, dropout=0.3), QUERIES, per_sample=False),
    Entry(lambda: nn.PositionalEmbedding(3), (2, 4, 3)),
    Entry(lambda: nn.PositionalEmbedding(4, 5), QUERIES),
    Entry(lambda: nn.TransformerBlock(4, 2, 3, causal=True), QUERIES),
    Entry(
        lambda: nn.TransformerBlock(4, 2, 3, normFirst=False, crossAttention=True),
        [QUERIES, create_padding, MEMORY],
    ),
]
