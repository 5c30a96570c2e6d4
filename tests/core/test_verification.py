"""A user's class is replayed only if it says so, and only if that is true."""

import numpy as np
import pytest
from graphs import count_callbacks, get_counts, get_latest_graph

import nnmod as nn
from nnmod import kernels
from nnmod.core.criterion import KernelCriterion
from optim.runtime.cpu.launch import kernel

ONES = np.ones(3, np.float32)


def test_a_subclass_that_overrides_any_computation_is_not_replayable():
    class Clipped(nn.Sequential):
        def backpropagate(self, input, gradOutput, scale, needed):
            return super().backpropagate(input, np.clip(gradOutput, -1, 1), scale, needed)

    assert not Clipped.replayable
    model = Clipped(nn.MulConstant(1.0))
    for value in (0.25, 0.5, 7.0):
        model.forward(ONES)
        np.testing.assert_allclose(model.backward(ONES, value * ONES), min(value, 1))


def test_a_subclass_with_only_a_constructor_runs_the_librarys_code_and_is_traced():
    class Network(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3), nn.Tanh())

    model = Network()
    model.forward(ONES), model.forward(ONES)
    assert get_counts(model) == (1, 1)


def test_numpy_on_the_input_makes_a_callback():
    class Sine(nn.Module):
        replayable = True

        def updateOutput(self, input):
            return np.sin(input)

    model = nn.Sequential(Sine())
    for value in (0.0, 1.0, 2.0):
        np.testing.assert_allclose(model.forward(value * ONES), np.sin(value), atol=1e-6)
    assert count_callbacks(get_latest_graph(model)) == 1


class StaleWeight(nn.Module):
    replayable = True

    def __init__(self):
        self.addParameter("weight", (3,))

    def updateOutput(self, input):
        return kernels.add(input, 2 * self.weight)


class StaleNoise(nn.Module):
    replayable = True

    def updateOutput(self, input):
        return kernels.add(input, kernels.constant(np.random.rand(3), input))


def test_numpy_on_a_parameter_is_detected():
    model = nn.Sequential(StaleWeight())
    with pytest.warns(RuntimeWarning, match="StaleWeight declares replayable"):
        model.forward(ONES)
    for value in (1, 2):
        model[0].weight[...] = value
        np.testing.assert_array_equal(model.forward(ONES), 1 + 2 * value)


def test_noise_from_numpy_is_detected():
    model = nn.Sequential(StaleNoise())
    with pytest.warns(RuntimeWarning, match="StaleNoise declares replayable"):
        outputs = {model.forward(ONES)[0] for _ in range(3)}
    assert len(outputs) == 3


@kernel
def accumulate_rows(start, stop, x, out, width):
    for row in range(start, stop):
        total = 0.0
        for index in range(row * width, (row + 1) * width):
            total += x[index]
            out[index] = total


def test_a_correct_module_with_its_own_kernel_is_replayed_without_a_callback():
    class CumulativeSum(nn.Module):
        replayable = True

        def updateOutput(self, input):
            out = kernels.empty(input.shape, input)
            accumulate_rows(len(input), input.size, kernels.contiguous(input), out, input.shape[1])
            return out

    model = nn.Sequential(nn.MulConstant(2), CumulativeSum())
    for seed in range(2):
        x = np.random.default_rng(seed).normal(size=(2, 3))
        np.testing.assert_allclose(model.forward(x), 2 * x.cumsum(1), atol=1e-5)
    assert (get_counts(model), count_callbacks(get_latest_graph(model))) == ((1, 1), 0)


def test_a_users_kernel_criterion_is_verified_and_replayed():
    class Product(KernelCriterion):
        replayable = True

        def checkedTarget(self, input, target):
            return target

        def loss(self, input, target):
            return kernels.multiply.sum(input, target)

        def gradient(self, input, target):
            return kernels.copy(target)

    model, criterion = nn.Sequential(nn.Mul()), Product(sizeAverage=False)
    for value in (1, 2):
        x = np.full((2, 3), value, np.float32)
        loss, gradient = nn.closure(model, criterion, x, x)(np.float32([5]))
        assert (loss, gradient[0]) == (15 * value**2, 3 * value**2)
    assert (get_counts(model), count_callbacks(get_latest_graph(model))) == ((1, 1), 0)
