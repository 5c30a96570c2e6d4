"""Positional embeddings, and sequences that continue from call to call with `rememberStates`."""

import numpy as np
import pytest
from graphs import count_callbacks, get_counts, get_latest_graph
from numpy.testing import assert_allclose, assert_array_equal

import nnmod as nn
from nnmod.core import inference
from nnmod.train import predict

SEQUENCES = np.random.default_rng(0).normal(size=(2, 140, 4))


def build_decoder(remember, maxLength=None):
    nn.manualSeed(0)
    return nn.Sequential(
        nn.PositionalEmbedding(4, maxLength, rememberStates=remember),
        nn.TransformerBlock(4, 2, 3, causal=True, rotary=True, rememberStates=remember),
    ).double()


def reset_states(model):
    for module in model:
        module.resetStates()


def run_chunks(model, x, boundaries):
    return np.concatenate([model.forward(chunk) for chunk in np.split(x, boundaries, -2)], -2)


def test_fixed_embedding_interleaves_sines_and_cosines():
    steps = np.arange(3.0)
    expected = np.stack([np.sin(steps), np.cos(steps), np.sin(steps / 10000 ** (2 / 3))], 1)
    assert_allclose(nn.PositionalEmbedding(3).forward(np.zeros((3, 3))), expected, 0, 1e-6)


def test_learned_embedding_rejects_excess_length():
    module = nn.PositionalEmbedding(4, 3, rememberStates=True)
    with pytest.raises(ValueError, match="4 steps, but maxLength=3"):
        module.forward(SEQUENCES[:, :4])
    for step in range(3):
        assert_array_equal(module.forward(np.zeros((1, 4)))[0], module.weight[step])
    with pytest.raises(ValueError, match="reached 4 steps, but maxLength=3"):
        module.forward(np.zeros((1, 4)))


@pytest.mark.parametrize("maxLength", [None, 140])
def test_single_steps_match_the_whole_sequence_with_few_traces(maxLength):
    model = build_decoder(True, maxLength).evaluate()
    expected = build_decoder(False, maxLength).forward(SEQUENCES)
    assert_allclose(run_chunks(model, SEQUENCES, range(5, 140)), expected, 1e-9, 1e-12)
    trace_count, _ = get_counts(model)
    assert trace_count <= 6  # the prompt, the first step, and two for each doubling
    assert count_callbacks(get_latest_graph(model)) == 0
    reset_states(model)
    assert_allclose(run_chunks(model, SEQUENCES, range(1, 140)), expected, 1e-9, 1e-12)
    assert get_counts(model)[0] == trace_count


def test_batch_size_changes_only_after_a_reset():
    model = build_decoder(True)
    expected = model.forward(SEQUENCES[:, :3])
    with pytest.raises(ValueError, match="2 sequences, but this batch has 1; call resetStates"):
        model.forward(SEQUENCES[0, :3])
    reset_states(model)
    assert_allclose(model.forward(SEQUENCES[0, :3]), expected[0])


def test_cache_remembers_padding():
    module = nn.MultiHeadAttention(4, 2, causal=True).double()
    x = SEQUENCES[:, :4]
    padding = np.array([[1, 1, 0, 0], [0, 1, 0, 0]], bool)
    expected = module.forward([x, padding])
    module.rememberStates = True
    outputs = [module.forward([x[:, :3], padding[:, :3]]), module.forward(x[:, 3:])]
    assert_allclose(np.concatenate(outputs, 1), expected)


def test_gradient_reaches_the_latest_steps_even_after_a_reset():
    whole = build_decoder(False, 9)
    grad_output = SEQUENCES[:, 5:10] * (np.arange(5) >= 3)[:, None]
    whole.forward(SEQUENCES[:, :5])
    expected = whole.backward(SEQUENCES[:, :5], grad_output)[:, 3:]
    model = build_decoder(True, 9)
    run_chunks(model, SEQUENCES[:, :5], [3])
    reset_states(model)
    assert_allclose(model.backward(SEQUENCES[:, 3:5], grad_output[:, 3:]), expected)
    assert_allclose(model[0].gradWeight[3:], whole[0].gradWeight[3:])


def test_prediction_leaves_the_cache_unchanged(monkeypatch):
    monkeypatch.setattr(inference, "MAX_COPIED_SIZE", 8)  # as if the cache were large
    expected = build_decoder(False).forward(SEQUENCES[:, :6])
    model = build_decoder(True)
    model.forward(SEQUENCES[:, :3])
    for _ in range(2):
        assert_allclose(predict(model, SEQUENCES[:, 3:6]), expected[:, 3:])
    with inference.open_evaluator(model, reset_states=True) as evaluate:
        assert_allclose(evaluate(SEQUENCES[:, :3]), expected[:, :3])
    assert_allclose(model.forward(SEQUENCES[:, 3:6]), expected[:, 3:])


def test_saved_model_continues_its_sequences(tmp_path):
    model = build_decoder(True)
    model.forward(SEQUENCES[:, :3])
    nn.save(tmp_path / "decoder.h5", model)
    loaded = nn.load(tmp_path / "decoder.h5")
    assert_array_equal(loaded.forward(SEQUENCES[:, 3:6]), model.forward(SEQUENCES[:, 3:6]))


def test_block_forwards_remember_states_to_its_attention():
    block = nn.TransformerBlock(4, 2)
    block.rememberStates = True
    assert block[0].rememberStates and block.rememberStates
