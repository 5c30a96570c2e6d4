import concurrent.futures

import numpy as np
import pytest

import nnmod as nn
from nnmod.core.inference import open_evaluator
from nnmod.train import predict

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def test_it_follows_weights_statistics_and_attributes_without_changing_the_model():
    model = nn.Sequential(nn.BatchNormalization(4), nn.Dropout(), nn.MulConstant(1.0))
    for step in range(3):
        output = model.forward(X + step)
        model[0].weight[...] = step
        model[2].constant_scalar = step + 0.5
        mean, variance = model[0].running_mean.copy(), model[0].running_var.copy()
        expected = (X - mean) / np.sqrt(variance + 1e-5) * step * (step + 0.5)
        np.testing.assert_allclose(predict(model, X), expected, atol=1e-5)
        np.testing.assert_array_equal(model[0].running_mean, mean)
        np.testing.assert_array_equal(model.output, output)
        assert all(module.train for module in model.listModules())


def test_remembered_state_is_read_but_not_written():
    model = nn.Sequential(nn.LSTM(4, 3, rememberStates=True))
    from_zeros = predict(model, X[None])
    np.testing.assert_array_equal(predict(model, X[None]), from_zeros)
    np.testing.assert_allclose(model.forward(X[None]), from_zeros, atol=1e-6)
    continued = predict(model, X[None])
    assert not np.allclose(continued, from_zeros, atol=1e-3)
    with open_evaluator(model, reset_states=True) as evaluate:
        np.testing.assert_array_equal(evaluate(X[None]), from_zeros)
    np.testing.assert_allclose(model.forward(X[None]), continued, atol=1e-6)


def test_a_users_own_mode_and_state_stay_in_the_replica():
    class Counter(nn.Module):
        def __init__(self):
            self.offset = 1.0
            self.calls = np.zeros(1)

        def evaluate(self):
            self.offset = 0.0
            return super().evaluate()

        def updateOutput(self, input):
            self.calls += 1
            return input + self.offset

    model = nn.Sequential(Counter())
    for _ in range(2):
        np.testing.assert_array_equal(predict(model, X), X)
    assert (model[0].offset, model[0].calls[0], model[0].train) == (1, 0, True)


@pytest.mark.parametrize("method", ["predict", "forward"])
def test_several_threads_get_their_own_results(method):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def run_calls(offset):
        expected = np.tanh((X + offset) @ model[0].weight.T + model[0].bias)
        run_model = model.forward if method == "forward" else lambda x: predict(model, x)
        return all(np.allclose(run_model(X + offset), expected, atol=1e-5) for _ in range(50))

    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        assert all(executor.map(run_calls, range(3)))
