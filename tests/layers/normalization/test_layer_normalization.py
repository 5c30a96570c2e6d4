"""LayerNormalization of a batch, where it differs from Torch7's."""

import numpy as np
from torch7_cases import assert_close, load_cases

import nnmod as nn


def normalize_centered(centered):
    return 2 * centered / np.sqrt((centered**2).sum(axis=1, keepdims=True) + 1e-3)


def test_subtracts_per_sample_mean_where_torch7_tiles_the_means():
    case = load_cases("modules.h5")["LayerNormalization.2"]
    x = case["input"]
    layer = nn.LayerNormalization(4, 0, 1e-3, False).double()
    means = x.mean(axis=1)
    assert_close(layer.forward(x), normalize_centered(x - means[:, None]), 1e-12)
    assert_close(normalize_centered(x - np.tile(means, 4).reshape(x.shape)), case["output"], 1e-12)
