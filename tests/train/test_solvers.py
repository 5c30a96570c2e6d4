"""The solvers of fit, and freezing."""

import gc

import numpy as np
import pytest

import nnmod as nn
import optim

NLL = nn.ClassNLLCriterion


def get_weights(model):
    return model.getParameters()[0]


def create_regression(samples):
    """A Linear(4, 1), its data, and the mean gradient of (x w + b - t)^2 by hand."""
    x, t = samples[0], samples[0] @ [[1], [2], [-1], [0]] + 3
    design = np.c_[x, np.ones(len(x))]

    def compute_gradient(w, rows):
        return 2 * design[rows].T @ (design[rows] @ w - t[rows, 0]) / len(rows)

    return nn.Linear(4, 1).double(), (x, t), compute_gradient


def test_rmsprop_with_a_schedule_matches_hand_calculation(fit, samples):
    model, data, compute_gradient = create_regression(samples)
    w = get_weights(model).copy()
    s = 0
    for step, rows in enumerate(np.split(np.arange(23), [10, 20]) * 3):
        g = compute_gradient(w, rows) + 0.0005 * w
        s = 0.5 * s + 0.5 * g**2
        w = w - 0.1 * 0.9**step * g / (np.sqrt(s) + 1e-8)
    schedule = optim.schedules.exponential(0.1, 0.9)
    options = {"solver": optim.rmsprop, "solverOpts": {"alpha": 0.5}, "shuffle": False}
    fit(model, nn.MSECriterion(), data, learningRate=schedule, **options)
    np.testing.assert_allclose(get_weights(model), w, rtol=1e-10)


@pytest.mark.parametrize(
    "solver", ["nag", "asgd", "adagrad", "adadelta", "adam", "adamw", "adamax", "rprop", "cmaes"]
)
def test_every_solver_reduces_the_loss(fit, samples, solver):
    model, data, _ = create_regression(samples)
    extra_options = {"cmaes": {"learningRate": None, "solverOpts": {"maxEval": 40}}}.get(solver, {})
    stats = fit(model, nn.MSECriterion(), data, data, solver=solver, batchSize=23, **extra_options)
    assert stats["val"][-1]["objective"] < stats["train"][0]["objective"]


def test_back_prop_depth_and_freezing_skip_the_backward_pass(fit, samples, build_network):
    class NoBackward(nn.Module):
        def updateOutput(self, input):
            return input

    shallow = build_network(NoBackward())
    frozen = build_network(NoBackward())
    reference = build_network()
    flat = get_weights(shallow)
    before = get_weights(shallow).copy()
    fit(shallow, NLL(), samples, backPropDepth=3)
    fit(nn.freeze(frozen, frozen[0]), NLL(), samples)
    fit(nn.Sequential(*reference[2:]), NLL(), (np.tanh(reference[0](samples[0])), samples[1]))
    assert get_weights(shallow) is flat and flat[:25].tobytes() == before[:25].tobytes()
    np.testing.assert_allclose(flat, get_weights(reference), atol=1e-12)
    np.testing.assert_allclose(get_weights(frozen), flat, atol=1e-12)


@pytest.mark.parametrize("solver", ["lbfgs", "cg", "scipy"])
def test_search_methods_reach_the_ridge_solution_with_a_frozen_bias(fit, samples, solver):
    model, (x, t), _ = create_regression(samples)
    bias = nn.freeze(model, parameters="bias").bias.copy()
    options = {"solver": solver, "learningRate": None, "weightDecay": 0.3, "batchSize": 23}
    fit(model, nn.MSECriterion(), (x, t), **options)
    expected = np.linalg.solve(2 * x.T @ x / 23 + 0.3 * np.eye(4), 2 * x.T @ (t - bias) / 23)
    np.testing.assert_allclose(model.weight.T, expected, atol=1e-3)
    assert model.bias == bias


def take_sign_step(feval, x, config, state):
    loss, gradient = feval(x)
    x -= config["learningRate"] * (np.sign(gradient) + 0.5)
    return x, [loss]


@pytest.mark.parametrize("bias_rate", [1, 3])
def test_custom_solver_obeys_freezing_and_rate_multipliers(fit, samples, bias_rate):
    model, data, compute_gradient = create_regression(samples)
    nn.freeze(model, parameters="weight")
    nn.setMultipliers(model, parameters="bias", learningRate=bias_rate)
    initial = get_weights(model).copy()
    fit(model, nn.MSECriterion(), data, solver=take_sign_step, numEpochs=1, batchSize=23)
    assert model.weight.tobytes() == initial[:4].tobytes()
    direction = np.sign(compute_gradient(initial, np.arange(23))[4]) + 0.5
    assert model.bias[0] == pytest.approx(initial[4] - 0.1 * bias_rate * direction)


def test_wrapped_optim_method_applies_the_multipliers_once(fit, samples, build_network):
    results = []
    for solver in ("adam", lambda *arguments: optim.adam(*arguments)):
        model = build_network()
        nn.setMultipliers(model, parameters="bias", learningRate=2, weightDecay=0)
        nn.freeze(model, model[2], "weight")
        fit(model, NLL(), samples, solver=solver, weightDecay=0.1)
        results.append(get_weights(model))
    np.testing.assert_allclose(*results, atol=1e-12)


def test_freezing_still_holds_after_fit(fit, samples, build_network):
    model = build_network()
    nn.freeze(model, model[0])
    parameters = get_weights(model)
    frozen_values = model[0].weight.copy()
    fit(model, NLL(), samples, conserveMemory=False)
    gc.collect()
    optim.sgd(lambda x: (0.0, np.ones_like(x)), parameters)
    assert model[0].weight.tobytes() == frozen_values.tobytes()
