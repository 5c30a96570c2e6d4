"""Transformer layers in the summary, the initializers and per-sample gradients."""

import numpy as np
import pytest
from graphs import count_callbacks, get_latest_graph
from numpy.testing import assert_allclose

import nnmod as nn
from optim.runtime import portable


def test_summary_counts_projections_and_scores():
    result = nn.summary(nn.MultiHeadAttention(8, 2), [(2, 3, 8), (2, 5, 8)])
    assert result.parameters == 4 * (8 * 8 + 8)
    assert result.flops == 2 * 2 * ((3 + 5 + 5 + 3) * 8 * 8 + 2 * 3 * 5 * 8)


def test_initializer_treats_each_projection_as_a_layer():
    module = nn.MultiHeadAttention(4, 2)
    module.outBias[:] = 1
    nn.init.orthogonal(module)
    for matrix in [*np.split(module.weight, 3), module.outWeight]:
        assert_allclose(matrix @ matrix.T, np.eye(4), 0, 1e-6)
    assert not module.outBias.any()


def test_per_sample_gradients_match_the_loop():
    model = nn.Sequential(nn.PositionalEmbedding(4, 5), nn.TransformerBlock(4, 2, 3)).double()
    criterion = nn.MSECriterion()
    inputs, targets = np.random.default_rng(0).normal(size=(2, 3, 5, 4))
    gradient = model.getParameters()[1]
    with portable():
        rows = nn.perSampleGradients(model, criterion, inputs, targets)
        for row, input, target in zip(rows, inputs, targets, strict=True):
            gradient.fill(0)
            model.backward(input, criterion.backward(model.forward(input), target))
            assert_allclose(row, gradient, 1e-9, 1e-12)


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_tokens_with_a_mask_compile_without_callbacks(dtype):
    block = nn.TransformerBlock(4, 2, 3)
    model = nn.Sequential(nn.ParallelTable(nn.LookupTable(3, 4), nn.Identity()), block)
    tokens = np.array([[0, 1, 2], [2, 1, 0]])
    for padding in (tokens == 0, tokens == 1):
        output = model.forward([tokens, padding.astype(dtype)])
        assert_allclose(output, block.forward([model[0][0].weight[tokens], padding]), 0, 1e-6)
    assert count_callbacks(get_latest_graph(model)) == 0
