"""LSTM, GRU, RNN and Bidirectional."""

import functools

import numpy as np
import pytest
from torch7_cases import STEP_TOLERANCE, assert_close, load_cases

import nnmod as nn
from nnmod.layers.recurrent import base

LAYER_TYPES = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "RNN": nn.RNN,
    "ReLU": functools.partial(nn.RNN, nonlinearity="relu"),
}
parametrize_layer_types = pytest.mark.parametrize("build", LAYER_TYPES.values(), ids=LAYER_TYPES)
X = np.random.default_rng(0).normal(size=(3, 8, 2))


def flatten_pytorch_parameters(layer_type, named, gradient):
    """PyTorch's weights, or their gradients, as a flat vector. Its two biases act as their sum."""
    parts = []
    for suffix in ["_l0", "_l0_reverse"][: len(named) // 4]:
        weight = np.hstack([named["weight_ih" + suffix], named["weight_hh" + suffix]])
        first = named["bias_ih" + suffix]
        second = named["bias_hh" + suffix]
        bias = first if gradient else first + second
        if layer_type == "LSTM":
            order = np.arange(20).reshape(4, 5)[[0, 1, 3, 2]].ravel()
            weight = weight[order]
            bias = bias[order]
        elif layer_type == "GRU":
            bias = np.concatenate([bias[:10], first[10:], second[10:]])
        parts += [weight.T.ravel(), bias]
    return np.concatenate(parts)


def read_table(group):
    return [group["x"], *(np.hstack(list(group[name])) for name in "hc" if name in group)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", load_cases("recurrent.h5"))
def test_results_match_pytorch(name, dtype):
    case = load_cases("recurrent.h5")[name]
    layer_type, directions, _ = name.split(".")
    layer = LAYER_TYPES[layer_type](3, 5, returnState=True)
    layer = nn.Bidirectional(layer) if directions == "2" else layer
    parameters, gradParameters = (layer.double() if dtype == "float64" else layer).getParameters()
    parameters[:] = flatten_pytorch_parameters(layer_type, case["parameters"], False)
    input = read_table(case["input"]) + ([case["lengths"]] if "lengths" in case else [])
    expected = read_table(case["gradInput"])
    tolerance = STEP_TOLERANCE[dtype]
    for call_count in (1, 2):
        assert_close(layer.forward(input), read_table(case["output"]), tolerance, dtype)
        assert_close(
            layer.backward(input, read_table(case["gradOutput"]))[: len(expected)],
            expected,
            tolerance,
        )
        assert_close(
            gradParameters / call_count,
            flatten_pytorch_parameters(layer_type, case["gradParameters"], True),
            tolerance,
        )


@parametrize_layer_types
@pytest.mark.parametrize("wrap", [nn.Sequential, nn.Bidirectional])
def test_padding_is_never_read(build, wrap):
    layer = wrap(build(2, 3)).double()
    lengths = np.array([5, 1, 7])
    gradParameters = layer.getParameters()[1]
    padding = np.arange(8) >= lengths[:, None]
    x = np.where(padding[..., None], np.nan, X)
    output = layer.forward([x, lengths])
    gradInput = layer.backward([x, lengths], np.where(padding[..., None], np.inf, output))[0]
    assert not output[padding].any() and not gradInput[padding].any()
    for row, length in enumerate(lengths):
        assert_close(layer.forward(x[row, :length]), output[row, :length], 1e-12)
        sample_gradient = layer.backward(x[row, :length], output[row, :length], -1.0)
        assert_close(sample_gradient, gradInput[row, :length], 1e-12)
    assert_close(gradParameters, np.zeros_like(gradParameters), 1e-12)


@parametrize_layer_types
def test_nan_propagates_only_to_later_steps_of_its_sequence(build):
    x = X.copy()
    x[1, 3, 0] = np.nan
    expected = np.zeros((3, 8, 3), bool)
    expected[1, 3:] = True
    np.testing.assert_array_equal(np.isnan(build(2, 3).forward(x)), expected)


@parametrize_layer_types
def test_remembered_state_continues_across_chunks(build):
    reference = build(2, 3).double()
    layer = reference.clone()
    layer.rememberStates = True
    for x in (X, X, X[:2], X[0], X):
        layer.resetStates()
        chunks = [layer.forward(chunk) for chunk in np.split(x, 4, -2)]
        assert_close(np.concatenate(chunks, -2), reference.forward(x), 1e-12)
        assert_close(layer.finalState(), reference.finalState(), 1e-12)
    with pytest.raises(ValueError, match=r"that of 3 sequences.*has 2; call resetStates"):
        layer.forward(X[:2])


def test_truncated_backpropagation_through_closure():
    reference = nn.LSTM(2, 2).double()
    criterion = nn.MSECriterion()
    layer = reference.clone()
    layer.rememberStates = True
    state = []
    for chunk in np.split(X, 4, 1):
        loss, gradient = nn.closure(layer, criterion, chunk, chunk)(layer.getParameters()[0])
        reference.zeroGradParameters()
        output = reference.forward([chunk, *state])
        assert_close(loss, criterion.forward(output, chunk), 1e-12)
        reference.backward([chunk, *state], criterion.backward(output, chunk))
        assert_close(gradient, reference.getParameters()[1], 1e-12)
        state = reference.finalState()


@parametrize_layer_types
def test_closure_without_lengths_is_replayed(build, monkeypatch):
    model = nn.Sequential(build(2, 3, rememberStates=True), nn.Bidirectional(build(3, 1)))
    feval = nn.closure(model, nn.MSECriterion(), X, X)
    parameters = model.getParameters()[0]
    for _ in range(3):
        expected = feval(parameters)[0]
        model[0].resetStates()
    monkeypatch.delattr(base, "run_steps")  # tracing again would now fail
    assert feval(parameters)[0] == expected


def test_closure_reads_lengths_of_each_batch():
    layer = nn.GRU(2, 2).double()
    criterion = nn.MSECriterion()
    parameters = layer.getParameters()[0]
    for lengths in np.array([[8, 8, 8], [1, 2, 3], [7, 8, 2]]):
        loss = nn.closure(layer, criterion, [X, lengths], X)(parameters)[0]
        assert_close(loss, np.mean((layer.forward([X, lengths]) - X) ** 2), 1e-12)


@parametrize_layer_types
def test_update_grad_input_and_acc_grad_parameters_work_separately(build):
    layer = build(2, 3).double()
    output = layer.forward(X)
    expected = layer.backward(X, output, -1.0)
    assert_close(layer.updateGradInput(X, output), expected, 1e-12)
    layer.accGradParameters(X, output)
    assert_close(layer.gradWeight, np.zeros_like(layer.weight), 1e-12)


def test_empty_batch_gives_empty_output():
    layer = nn.LSTM(2, 3)
    assert layer.backward(X[:0], layer.forward(X[:0])).shape == (0, 8, 2)


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (X[..., :1], r"expected \(N, T, 2\) or \(T, 2\), got \(3, 8, 1\)"),
        (X[:, :0], "at least one time step"),
        ([X, np.zeros((3, 4))], r"\[x, h0, c0\].*states of shape \(3, 4\)"),
        ([X, [np.zeros((3, 4))] * 2], "a list within the list"),
        ([X, np.ones(2)], r"lengths of \(3,\)"),
        (list(X), "np.stack"),
        ([X, np.array([1, 9, 2])], "length 9, .* from 1 to 8"),
        ([X, np.array([1, 0, 2])], "length 0"),
        ([X, np.array([1, 1.5, np.nan])], "length 1.5"),
    ],
)
def test_invalid_input_is_rejected_after_valid_call(input, message):
    layer = nn.LSTM(2, 4)
    layer.forward([X, np.array([1, 2, 3])])
    with pytest.raises((TypeError, ValueError), match=f"LSTM: .*{message}"):
        layer.forward(input)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.GRU(2, 0), "hiddenSize"),
        (lambda: nn.RNN(2, 3, "sigmoid"), "nonlinearity"),
        (lambda: nn.LSTM(2, 3).finalState(), "needs a forward"),
        (lambda: nn.Bidirectional(nn.Tanh()), "layers such as nn.LSTM"),
        (lambda: nn.Bidirectional(nn.LSTM(2, 3), nn.GRU(2, 3)), "state arrays"),
        (lambda: nn.Bidirectional(nn.GRU(2, 3, rememberStates=True)), "cannot remember"),
    ],
)
def test_invalid_call_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()
