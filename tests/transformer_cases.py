"""The layers and inputs that reference/transformer.npz holds PyTorch's results for."""

from pathlib import Path

import numpy as np

import nnmod as nn

REFERENCE_PATH = Path(__file__).parent / "reference" / "transformer.npz"
QUERIES = 2, 3, 4
MEMORY = 2, 5, 4
QUERY_PADDING = np.array([[0, 0, 1], [1, 0, 0]], bool)
MEMORY_PADDING = np.array([[0, 1, 0, 0, 1], [1, 1, 1, 1, 1]], bool)

CASES = {
    "layer_norm": (lambda: nn.LayerNorm((3, 4)), [QUERIES]),
    "rms_norm": (lambda: nn.RMSNorm(4), [QUERIES]),
    "group_norm": (lambda: nn.GroupNorm(2, 4), [(2, 4, 3, 2)]),
    "instance_norm": (lambda: nn.InstanceNorm(4), [(2, 4, 3, 2)]),
    "self_attention": (lambda: nn.MultiHeadAttention(4, 2), [QUERIES]),
    "causal_padded_attention": (
        lambda: nn.MultiHeadAttention(4, 2, causal=True),
        [QUERIES, QUERY_PADDING],
    ),
    "cross_attention": (lambda: nn.MultiHeadAttention(4, 2), [QUERIES, MEMORY, MEMORY_PADDING]),
    "causal_cross_attention": (
        lambda: nn.MultiHeadAttention(4, 2, causal=True),
        [QUERIES, MEMORY, MEMORY],
    ),
    "pre_norm_block": (lambda: nn.TransformerBlock(4, 2, 6, causal=True), [QUERIES]),
    "post_norm_block": (
        lambda: nn.TransformerBlock(4, 2, 6, activation="relu", normFirst=False, bias=False),
        [QUERIES, QUERY_PADDING],
    ),
    "decoder_block": (
        lambda: nn.TransformerBlock(4, 2, 6, causal=True, crossAttention=True),
        [QUERIES, MEMORY, MEMORY_PADDING],
    ),
}


def create_values(shape, phase):
    """Irregular values in [-1, 1] that do not depend on a random generator's version."""
    return np.sin(np.arange(np.prod(shape)) ** 2 + phase).reshape(shape)


def draw_inputs(name):
    return [
        create_values(entry, 3 + index) if isinstance(entry, tuple) else entry
        for index, entry in enumerate(CASES[name][1])
    ]
