"""MultiHeadAttention: tiling, rotary positions, dropout, memory and errors."""

import numpy as np
import pytest
from graphs import count_callbacks, get_latest_graph
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nnmod as nn
from nnmod.execution.passes.buffer_planning import plan_buffers
from nnmod.layers.attention import scaled_dot_product
from optim.runtime import portable


def compute_dense_attention(module, x, memory, padding):
    """The definition, with the rotation as a product of complex numbers."""
    weights = np.split(module.weight, 3)
    q, k, v = (
        (source @ weight.T).reshape(*source.shape[:2], module.numHeads, -1).swapaxes(1, 2)
        for source, weight in zip((x, memory, memory), weights, strict=True)
    )
    size = q.shape[-1]

    def rotate_heads(heads):
        angles = np.arange(heads.shape[2])[:, None] / 10000 ** (np.arange(size // 2) * 2 / size)
        pairs = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    if module.rotary:
        q, k = rotate_heads(q), rotate_heads(k)
    terms = np.exp(q @ k.mT / size**0.5) * ~padding[:, None, None]
    terms = np.tril(terms) if module.causal else terms
    context = terms / np.maximum(terms.sum(-1, keepdims=True), 1e-300) @ v
    return context.swapaxes(1, 2).reshape(x.shape) @ module.outWeight.T


def assert_gradient_matches_difference(module, inputs, sequence_count, random):
    """Compare with a central difference along a random direction, with fixed noise."""
    parameters, gradient = module.getParameters()
    variables = [parameters, *inputs[:sequence_count]]
    directions = [random.normal(size=variable.shape) for variable in variables]
    grad_output = random.normal(size=inputs[0].shape)

    def compute_loss_after(step):
        for variable, direction in zip(variables, directions, strict=True):
            variable += step * direction
        nn.manualSeed(0)
        return np.vdot(module.forward(inputs), grad_output)

    compute_loss_after(0)
    gradients = [gradient, *module.backward(inputs, grad_output)]
    slope = sum(map(np.vdot, gradients, directions))
    assert_allclose(
        slope, (compute_loss_after(1e-6) - compute_loss_after(-2e-6)) / 2e-6, 1e-5, 1e-7
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    lengths=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    block_length=st.integers(1, 4),
    options=st.fixed_dictionaries({"causal": st.booleans(), "rotary": st.booleans()}),
    is_padded=st.booleans(),
)
def test_any_tiling_matches_the_definition(lengths, block_length, options, is_padded):
    random = np.random.default_rng(0)
    module = nn.MultiHeadAttention(8, 2, dropout=0.3, **options).double().evaluate()
    x, memory = (random.normal(size=(2, length, 8)) for length in lengths)
    padding = random.random(memory.shape[:2]) < 0.4 * is_padded
    inputs = [x, memory, padding] if is_padded else [x, memory]
    with pytest.MonkeyPatch.context() as patch, portable():
        patch.setattr(scaled_dot_product, "choose_query_block_length", lambda *_: block_length)
        expected = compute_dense_attention(module, x, memory, padding)
        assert_allclose(module.forward(inputs), expected, 1e-9, 1e-12)
        assert_gradient_matches_difference(module.training(), inputs, 2, random)


def test_compiled_tiles_match_the_definition():
    random = np.random.default_rng(0)
    module = nn.MultiHeadAttention(8, 2, causal=True).double()
    x = random.normal(size=(2, 150, 8))
    expected = compute_dense_attention(module, x, x, np.zeros((2, 150), bool))
    assert_allclose(module.forward(x), expected, 1e-9, 1e-12)
    assert count_callbacks(get_latest_graph(module)) == 0
    assert_gradient_matches_difference(module, [x], 1, random)


def test_large_scores_stay_finite():
    module = nn.MultiHeadAttention(4, 2, causal=True)
    x = 1e4 * np.random.default_rng(0).normal(size=(2, 3, 4))
    assert np.isfinite([module.forward(x), module.backward(x, np.ones_like(x))]).all()


def test_dropout_zeroes_weights_independently():
    nn.manualSeed(0)
    size = 128
    module = nn.MultiHeadAttention(size, 1, dropout=0.25)
    module.weight[:] = np.eye(3 * size, size, -2 * size)  # uniform attention to one-hot values
    module.outWeight[:] = np.eye(size)
    x = np.eye(size)
    weights = module.forward(x) * size
    is_kept = weights > 0
    assert_allclose(weights, is_kept / 0.75, 1e-5)
    assert abs(is_kept.mean() - 0.75) < 0.015
    for rows in (is_kept, is_kept.T):
        correlations = np.corrcoef(rows)[np.triu_indices(size, 1)]
        assert correlations.std() < 1.15 / size**0.5
    assert ((module.forward(x) > 0) != is_kept).mean() > 0.3


def test_memory_is_linear_in_length():
    def measure_step_bytes(length):
        module = nn.MultiHeadAttention(4, 2, causal=True, dropout=0.1)
        x = np.zeros((1, length, 4), np.float32)
        nn.closure(module, nn.MSECriterion(), x, x)(module.getParameters()[0])
        plan = plan_buffers(get_latest_graph(module))
        return plan.work_nbytes + plan.result_nbytes

    assert measure_step_bytes(2048) < 2.5 * measure_step_bytes(1024) < 2048**2 * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"numHeads": 4}, "embedSize=6 must be divisible by numHeads=4"),
        ({"numHeads": 2, "rotary": True}, "even embedSize / numHeads, got 3"),
        ({"numHeads": 2, "dropout": 1}, "dropout must be less than 1"),
    ],
)
def test_constructor_rejects_invalid_options(arguments, message):
    with pytest.raises(ValueError, match=message):
        nn.MultiHeadAttention(6, **arguments)


@pytest.mark.parametrize(
    ("module", "shapes", "message"),
    [
        (nn.MultiHeadAttention(4, 2), [(2, 3, 5)], r"expected \(N, T, 4\) or \(T, 4\)"),
        (nn.MultiHeadAttention(4, 2), [(2, 3, 4), (3, 3, 4)], r"expected \(2, S, 4\)"),
        (nn.MultiHeadAttention(4, 2), [(2, 3, 4), (3, 3)], "one entry per key"),
        (nn.MultiHeadAttention(4, 2), [(3, 4), (2, 4), (5, 4)], "the same length"),
        (nn.MultiHeadAttention(4, 2), [(3, 4)] * 4, r"\[query, key, value\]"),
        (nn.MultiHeadAttention(4, 2), [(2, 0, 4)], "at least one key"),
        (nn.TransformerBlock(4, 2), [(3, 4), (3, 4)], "crossAttention=False"),
        (nn.TransformerBlock(4, 2, crossAttention=True), [(3, 4)], r"\[x, memory\]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_error_describes_the_expected_input(module, shapes, message):
    with pytest.raises(ValueError, match=message):
        module.forward([np.zeros(shape) for shape in shapes])
