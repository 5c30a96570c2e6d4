"""`nn.tables`: connection tables for SpatialConvolutionMap.

A table has one row (input channel, output channel) for each connection, counted from 0.
"""

import math

import numpy as np

from optim.validation import require_integer

from ...kernels.random import generator

__all__ = ["full", "oneToOne", "random"]


def full(nin: int, nout: int) -> np.ndarray:
    """Connect each of `nin` input channels to each of `nout` output channels."""
    nin = require_integer("nn.tables: nin", nin)
    nout = require_integer("nn.tables: nout", nout)
    return _create_table(np.tile(np.arange(nin), (nout, 1)))


def oneToOne(nfeat: int) -> np.ndarray:
    """Connect input channel i to output channel i only."""
    return _create_table(np.arange(require_integer("nn.tables: nfeat", nfeat))[:, None])


def random(nin: int, nout: int, nto: int) -> np.ndarray:
    """Connect each output channel to `nto` distinct input channels, which are used evenly."""
    nin = require_integer("nn.tables: nin", nin)
    nout = require_integer("nn.tables: nout", nout)
    nto = require_integer("nn.tables: nto", nto)
    if nto > nin:
        raise ValueError(f"nn.tables.random: nto must be at most nin={nin}, got {nto}")
    # Each random permutation of the input channels supplies several output channels.
    outputs_per_permutation = nin // nto
    permutation_count = math.ceil(nout / outputs_per_permutation)
    permutations = generator.permuted(np.tile(np.arange(nin), (permutation_count, 1)), axis=1)
    return _create_table(permutations[:, : outputs_per_permutation * nto].reshape(-1, nto)[:nout])


def _create_table(sources: np.ndarray) -> np.ndarray:
    """The table that connects the input channels `sources[f]` to output channel f."""
    targets = np.repeat(np.arange(len(sources)), sources.shape[1])
    return np.stack([sources.ravel(), targets], axis=1)
