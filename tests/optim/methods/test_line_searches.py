"""lbfgs, cg and lswolfe beyond Torch7's cases: failures, reused arrays and the history."""

import copy

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import optim

WOLFE = {"lineSearch": optim.lswolfe}
for_each_method = pytest.mark.parametrize(
    ("method", "options"), [(optim.lbfgs, {}), (optim.lbfgs, WOLFE), (optim.cg, {})]
)


def evaluate_rosenbrock(x):
    return rosen(x.ravel()), rosen_der(x.ravel()).reshape(x.shape)


def evaluate_with_nan(x):
    """A quadratic with its minimum at 10, which is NaN from 1 on."""
    return (((x - 10) ** 2).sum(), 2 * (x - 10)) if x.max() < 1 else (np.nan, x * np.nan)


@for_each_method
def test_x_stays_where_the_loss_is_finite(method, options):
    x = np.zeros(3)
    state = {}
    for _ in range(5):
        losses = method(evaluate_with_nan, x, options, state)[1]
        assert np.isfinite(losses).all()
        assert evaluate_with_nan(x)[0] == losses[-1] <= 300
    assert state["stopReason"] in ("non-finite loss or gradient", "line search failed")


@for_each_method
@pytest.mark.parametrize("result", [(np.nan, np.ones(2)), (1.0, np.array([np.inf, 0]))])
def test_non_finite_start_leaves_x_unchanged(method, options, result):
    x = np.ones(2)
    config = dict(options)
    method(lambda x: result, x, config)
    np.testing.assert_array_equal(x, 1)
    assert config["stopReason"] == "non-finite loss or gradient"


@pytest.mark.parametrize("moved_by_caller", [False, True])
def test_next_call_undoes_an_unevaluated_step(moved_by_caller):
    x = np.zeros(3)
    config = {"maxIter": 2}
    optim.lbfgs(evaluate_with_nan, x, config)
    np.testing.assert_allclose(x, 10)
    x += moved_by_caller
    optim.lbfgs(evaluate_with_nan, x, config)
    np.testing.assert_allclose(x, 11 if moved_by_caller else 1 / 3)
    assert config["stopReason"] == "non-finite loss or gradient"


@pytest.mark.parametrize(("method", "options"), [(optim.lbfgs, WOLFE), (optim.cg, {})])
def test_wrong_gradient_fails_the_line_search(method, options):
    x = np.ones(3)
    state = {}
    method(lambda x: (x @ x, -x), x, options, state)
    np.testing.assert_array_equal(x, 1)
    assert state["stopReason"] == "line search failed"


@pytest.mark.parametrize(("method", "options"), [(optim.lbfgs, WOLFE), (optim.cg, {})])
def test_interrupted_search_restores_x(method, options):
    x = np.ones(3)
    with pytest.raises(ZeroDivisionError):
        method(lambda x: (x @ x, 2 * x) if x[0] == 1 else 1 / 0, x, dict(options))
    np.testing.assert_array_equal(x, 1)


@for_each_method
def test_minimum_is_a_fixed_point(method, options):
    x = np.ones(4)
    assert method(evaluate_rosenbrock, x, dict(options))[1:] == ([0], 1)
    np.testing.assert_array_equal(x, 1)


@for_each_method
def test_reused_gradient_buffer_and_strided_x_give_the_same_result(method, options):
    shared = np.empty((2, 3))

    def evaluate_into_buffer(x):
        loss, shared[...] = evaluate_rosenbrock(x)
        return loss, shared

    plain = np.zeros(6)
    strided = np.zeros((3, 4)).T[::2]
    method(evaluate_rosenbrock, plain, {**options, "maxIter": 8})
    method(evaluate_into_buffer, strided, {**options, "maxIter": 8})
    np.testing.assert_allclose(strided.ravel(), plain, atol=1e-9)


def compute_two_loop_direction(pairs, gradient):
    q = -gradient
    alphas = []
    for s, y in reversed(pairs):
        alphas.insert(0, s @ q / (s @ y))
        q = q - alphas[0] * y
    s, y = pairs[-1]
    q = q * (s @ y) / (y @ y)
    for (s, y), alpha in zip(pairs, alphas, strict=True):
        q = q + (alpha - y @ q / (s @ y)) * s
    return q


@pytest.mark.parametrize(
    ("size", "rate", "dtype", "tolerance"),
    [
        (1, 0.3, "float64", 1e-9),
        (5, 0.3, "float64", 1e-9),
        (40, 0.1, "float64", 1e-9),
        (5, 0.005, "float32", 1e-3),
    ],
)
def test_directions_match_the_two_loop_recursion(size, rate, dtype, tolerance):
    curvature = np.geomspace(1, 100, 200, dtype=dtype)
    x = np.ones(200, dtype)
    state = {}
    pairs = []
    config = {"maxIter": 1, "nCorrection": size, "learningRate": rate}
    for _ in range(50):
        gradient = (curvature * x).astype(float)
        optim.lbfgs(lambda x: (curvature @ x**2 / 2, curvature * x), x, config, state)
        if pairs:
            expected = compute_two_loop_direction(pairs[-size:], gradient)
            np.testing.assert_allclose(
                state["d"], expected, atol=tolerance * np.abs(expected).max()
            )
        pairs.append((state["t"] * state["d"].astype(float), curvature * x - gradient))


def test_copied_state_resumes_exactly():
    x = np.zeros(6)
    config = {**WOLFE, "maxIter": 5, "nCorrection": 3}
    state = {}
    optim.lbfgs(evaluate_rosenbrock, x, config, state)
    assert all(isinstance(value, np.ndarray | int | float | str) for value in state.values())
    resumed = optim.lbfgs(evaluate_rosenbrock, x.copy(), config, copy.deepcopy(state))[0]
    np.testing.assert_array_equal(optim.lbfgs(evaluate_rosenbrock, x, config, state)[0], resumed)


def test_history_length_may_change_between_calls():
    x = np.zeros(6)
    state = {}
    for size in (10, 3, 7, 50):
        config = {**WOLFE, "maxIter": 15, "nCorrection": size}
        optim.lbfgs(evaluate_rosenbrock, x, config, state)
    np.testing.assert_allclose(x, 1, atol=1e-3)


@pytest.mark.parametrize("initial_step", [1e-6, 1e-3, 1.0, 100.0])
def test_lswolfe_satisfies_the_wolfe_conditions(initial_step):
    x = np.array([-1.2, 1.0])
    f, g = evaluate_rosenbrock(x)
    loss, gradient, _, t, _ = optim.lswolfe(
        evaluate_rosenbrock, x, initial_step, -g, f, g, -g @ g, {"c2": 0.1}
    )
    np.testing.assert_allclose(x, [-1.2, 1.0] - t * g)
    assert loss == rosen(x) <= f - 1e-4 * t * (g @ g)
    assert abs(gradient @ g) <= 0.1 * (g @ g)


def test_line_search_options_need_a_line_search():
    with pytest.raises(ValueError, match=r"optim\.lswolfe"):
        optim.lbfgs(evaluate_rosenbrock, np.zeros(2), {"lineSearchOptions": {"c2": 0.5}})


@pytest.mark.parametrize("options", [{}, {**WOLFE, "lineSearchOptions": {"tolX": -1}}])
def test_negative_tolerances_disable_early_stopping(options):
    x = np.ones(3)
    config = {**options, "tolX": -1, "tolFun": -1, "maxIter": 12, "maxEval": 1000}
    optim.lbfgs(lambda x: (x @ x, 2 * x), x, config)
    assert (config["nIter"], config["stopReason"]) == (12, "reached maxIter")
    np.testing.assert_allclose(x, 0, atol=1e-12)
