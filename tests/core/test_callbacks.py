"""Modules and criterions in plain NumPy, inside an otherwise compiled graph."""

import numpy as np
import pytest
from graphs import count_callbacks, get_counts, get_latest_graph, get_names

import nnmod as nn
from optim.runtime import portable

X = np.random.default_rng(0).normal(size=(6, 4))


class MaskedReLU(nn.Module):
    call_count = 0

    def updateOutput(self, input):
        self.call_count += 1
        self.mask = input > 0
        return input * self.mask

    def updateGradInput(self, input, gradOutput):
        return gradOutput * self.mask


class Quartic(nn.Criterion):
    batchReduction = "mean"

    def updateOutput(self, input, target):
        return ((input - target) ** 4).mean()

    def updateGradInput(self, input, target):
        return 4 * (input - target) ** 3 / input.size


class FirstColumns(nn.Module):
    """Its output shape depends on its state, not on its input's shape."""

    def __init__(self, widths):
        self.widths = iter(widths)

    def updateOutput(self, input):
        return input[:, : next(self.widths)]

    def updateGradInput(self, input, gradOutput):
        return np.pad(gradOutput, ((0, 0), (0, input.shape[1] - gradOutput.shape[1])))


def create_model(activation):
    nn.manualSeed(0)
    # A dropout mask follows the memory order of its input, which depends on the backend.
    layers = nn.Linear(4, 4), nn.BatchNormalization(4), nn.Contiguous(), nn.Dropout(), activation
    return nn.Sequential(*layers, nn.Contiguous(), nn.Dropout(), nn.Sum(1)).double()


def run_steps(model, criterion, count):
    parameters = model.getParameters()[0]
    steps = (nn.closure(model, criterion, X + i, X[:, 0])(parameters) for i in range(count))
    return [np.append(gradient, [loss, *model[1].running_mean]) for loss, gradient in steps]


def test_a_numpy_layer_is_one_callback_in_each_direction_and_runs_once_per_step():
    model = create_model(MaskedReLU())
    actual = run_steps(model, nn.MSECriterion(), 3)
    np.testing.assert_allclose(
        actual, run_steps(create_model(nn.ReLU()), nn.MSECriterion(), 3), atol=1e-12
    )
    assert (model[4].call_count, get_counts(model)) == (3, (1, 2))
    assert count_callbacks(get_latest_graph(model)) == 2


def test_a_numpy_criterion_is_one_callback():
    model = create_model(nn.ReLU())
    actual = run_steps(model, Quartic(), 3)
    assert (count_callbacks(get_latest_graph(model)), get_counts(model)) == (1, (1, 2))
    with portable():
        expected = run_steps(create_model(nn.ReLU()), Quartic(), 3)
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_a_callback_may_change_its_output_shape_without_repeating_side_effects():
    widths = [2, 2, 3, 1, 1] + [2, 3] * 6
    actual = run_steps(create_model(FirstColumns(widths)), nn.MSECriterion(), len(widths))
    with portable():
        expected = run_steps(create_model(FirstColumns(widths)), nn.MSECriterion(), len(widths))
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_a_numpy_layer_may_read_the_output_of_a_layer_that_it_holds():
    class AddEarlier(nn.Module):
        def __init__(self, earlier):
            self.earlier = earlier

        def updateOutput(self, input):
            return input + self.earlier.output

    first = nn.MulConstant(2)
    model = nn.Sequential(first, nn.MulConstant(3), AddEarlier(first))
    for x in (X, -X):
        np.testing.assert_allclose(model.forward(x), 8 * x, rtol=1e-6)
        np.testing.assert_allclose(nn.train.predict(model, 2 * x), 16 * x, rtol=1e-6)


def test_an_error_in_a_callback_names_the_layer_once_also_in_a_replay():
    class Positive(nn.Module):
        def updateOutput(self, input):
            if (input < 0).any():
                raise ValueError("negative input")
            return input

    model = nn.Sequential(nn.Identity(), nn.Sequential(Positive()))
    for _ in range(2):
        with pytest.raises(
            ValueError, match=r"^Sequential\[1\] Sequential\[0\] Positive: negative"
        ):
            model.forward(X)
        model.forward(abs(X))


def test_frozen_layers_have_no_backward_operations():
    model = nn.Sequential(
        nn.Linear(4, 4), MaskedReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
    )
    parameters, gradient = model.getParameters()
    feval = nn.closure(model, nn.MSECriterion(), X, X)
    expected = feval(parameters)[1].copy()
    nn.freeze(model, [model[0], model[2]])
    feval(parameters)
    expected[:40] = 0
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
    graph = get_latest_graph(model)
    assert (get_names(graph).count("matmul"), count_callbacks(graph)) == (4, 1)
