"""When a model is traced again, and what its graphs keep alive."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from graphs import get_counts

import nnmod as nn
from nnmod import kernels
from nnmod.core.cache import get_cache
from nnmod.execution.function import SETTLED_CALL_COUNT
from nnmod.train import predict

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
LABELS = np.arange(6) % 4


def run_step(model, criterion, x=X, targets=LABELS):
    return nn.closure(model, criterion, x, targets)(model.getParameters()[0])


def compute_cross_entropy(scores, weights):
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(6), LABELS]
    return np.average(losses, weights=weights[LABELS])


def test_equal_criterions_share_a_graph_and_supply_their_own_weights():
    model = nn.Sequential(nn.Linear(4, 4))
    scores = X @ model[0].weight.T + model[0].bias
    for step in range(4):
        weights = np.float32([1, 2, 3, step])
        loss, _ = run_step(model, nn.CrossEntropyCriterion(weights))
        assert loss == pytest.approx(compute_cross_entropy(scores, weights), rel=1e-5)
    assert get_counts(model) == (1, 3)


def test_a_float_that_changes_becomes_an_input_of_the_graph_until_it_settles():
    model = nn.Sequential(nn.Mul(), nn.GradientReversal())
    model[0].weight[...] = 1
    for step in range(10):
        model[1].setLambda(step + 1)
        gradient = run_step(model, nn.MSECriterion(), X, 0 * X)[1]
        assert gradient[0] == pytest.approx(-2 * (step + 1) * np.mean(X * X), rel=1e-5)
    assert get_counts(model) == (2, 8)
    for _ in range(SETTLED_CALL_COUNT + 5):
        run_step(model, nn.MSECriterion(), X, 0 * X)
    assert get_counts(model)[0] == 3


def test_a_branch_on_a_changing_float_is_guarded():
    model = nn.Sequential(nn.Dropout(0.5))
    for p in (0.5, 0.75, 0.0, 0.875, 0.0):
        model[0].p = p
        assert set(model.forward(np.ones(500))) == ({0, 1 / (1 - p)} if p else {1})


def test_changes_to_other_models_and_undone_changes_cause_no_trace():
    model, other = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), nn.Dropout()
    for _ in range(3):
        other.training().evaluate()
        model.training().forward(X)
        model.evaluate().forward(X)
    assert get_counts(model) == (2, 4)
    version = get_cache(model).version
    other.training()
    assert get_cache(model).version == version


def test_a_change_to_a_shared_layer_reaches_every_model_that_contains_it():
    layer = nn.MulConstant(2)
    models = nn.Sequential(layer), nn.Sequential(nn.Identity(), layer)
    for factor in (2.0, 3.0, 4):
        layer.constant_scalar = factor
        assert [model.forward(np.ones(1))[0] for model in models] == [factor, factor]


def test_repeating_the_module_list_is_noticed():
    model = nn.Sequential(nn.MulConstant(2))
    model.forward(np.ones(1))
    model.modules *= 3
    assert model.forward(np.ones(1)) == 8


class Weighted(nn.Module):
    replayable = True

    def __init__(self):
        self.table = np.array([1.0, 2.0])
        self.offsets = [0.0]

    def updateOutput(self, input):
        scaled = kernels.multiply(input, kernels.constant(self.table[::-1] ** 2, input))
        return kernels.add(scaled, self.offsets[0])


def test_edits_to_an_array_or_a_list_that_a_graph_has_copied_are_noticed():
    model = nn.Sequential(Weighted())
    for _ in range(2):
        assert model.forward(np.ones(2)).tolist() == [4, 1]
    assert get_counts(model) == (1, 1)
    model[0].table[0] = 3
    assert model.forward(np.ones(2)).tolist() == [4, 9]
    model[0].offsets[0] = 10.0
    assert model.forward(np.ones(2)).tolist() == [14, 19]


def test_a_replaced_flat_vector_is_freed():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    run_step(model, nn.CrossEntropyCriterion())
    predict(model, X)
    memory = weakref.ref(model.getParameters()[0].base)
    model[2] = nn.Linear(4, 4)
    model.getParameters()
    gc.collect()
    assert memory() is None


def measure_allocated_bytes(function):
    """The bytes that stay allocated after a call, and the peak during it."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def create_deep_model():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(20)))


def test_predict_keeps_only_live_activations():
    x = np.ones((8192, 64), np.float32)
    predict(create_deep_model(), x, 8192)  # compiles the kernels
    model = create_deep_model()
    assert measure_allocated_bytes(lambda: predict(model, x, 8192))[1] < 8 * x.nbytes


def test_a_shorter_batch_reuses_the_memory_of_a_longer_one():
    x = np.ones((8192, 64), np.float32)
    model, criterion = create_deep_model(), nn.MSECriterion()
    run_step(model, criterion, x, x)
    allocated, _ = measure_allocated_bytes(lambda: run_step(model, criterion, x[:4096], x[:4096]))
    assert allocated < x.nbytes


def test_the_previous_output_may_be_the_next_input():
    model, criterion = nn.Sequential(nn.Linear(128, 128)), nn.MSECriterion()
    x, y = np.random.default_rng(0).normal(size=(2, 128, 128)).astype(np.float32)
    first = nn.closure(model, criterion, x, y)
    first(model.getParameters()[0])
    state = first.output.astype(np.float64)
    run_step(model, criterion, first.output, y)
    expected = 2 * (state @ model[0].weight.T + model[0].bias - y).T @ state / y.size
    np.testing.assert_allclose(model[0].gradWeight, expected, atol=1e-6)


@pytest.mark.parametrize("last", [nn.Identity(), nn.NaN(nn.Identity())])
def test_backward_does_not_read_the_callers_refilled_input(last):
    model, buffer = nn.Sequential(nn.Linear(4, 4), last), X.copy()
    model.forward(buffer)
    buffer[...] = 0
    model.backward(X, X)
    np.testing.assert_allclose(model[0].gradWeight, X.T @ X, atol=1e-5)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_call_leaves_the_model_and_the_thread_as_they_were():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    expected = np.tanh(X @ model[0].weight.T + model[0].bias)
    run_step(model, nn.CrossEntropyCriterion())
    for call_index in range(1, 3000, 23):
        model.clearState()
        remaining = iter(range(call_index))

        def interrupt(frame, event, argument, remaining=remaining):
            if next(remaining, None) is None:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            run_step(model, nn.CrossEntropyCriterion())
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert isinstance(model[0].output, np.ndarray)
        assert nn.Squeeze().forward(np.ones((1, 3))).shape == (3,)
        np.testing.assert_allclose(model.forward(X), expected, atol=1e-6)
