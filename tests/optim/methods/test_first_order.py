"""The guarantees of every first-order method, and the update rules of other libraries."""

import copy

import numpy as np
import pytest

import optim

METHODS = {
    "muon without matrices": (optim.muon, {"shapes": [4]}),
    "sgd": (optim.sgd, {}),
    "sgd with momentum": (optim.sgd, {"momentum": 0.9}),
    "sgd with the rate inside": (optim.sgd, {"momentum": 0.9, "rateInMomentum": True}),
    **{
        name: (getattr(optim, name), {})
        for name in [
            "asgd",
            "adagrad",
            "adadelta",
            "adam",
            "adamw",
            "adamax",
            "rmsprop",
            "rprop",
            "nag",
            "lion",
        ]
    },
}
for_each_method = pytest.mark.parametrize(("method", "options"), METHODS.values(), ids=METHODS)
CURVATURE = np.array([1.0, 3.0, 0.5, 2.0])


def create_point(dtype=np.float64):
    return np.array([1.0, -2.0, 0.75, 3.0], dtype)


def evaluate_quadratic(x):
    return float(CURVATURE @ x**2) / 2, (CURVATURE * x).astype(x.dtype)


def run_steps(method, config, steps=5, feval=evaluate_quadratic, x=None, state=None):
    x = create_point() if x is None else x
    for _ in range(steps):
        method(feval, x, config, state)
    return x


@for_each_method
def test_frozen_elements_stay_bit_identical(method, options):
    config = {**options, "weightDecays": np.full(4, 0.1)}
    x = run_steps(method, config)
    x[0] = -0.0
    before = x.copy()
    config["learningRates"] = np.array([0.0, 0.0, 1.0, 1.0])
    with np.errstate(invalid="ignore"):
        run_steps(method, config, feval=lambda x: (0.0, np.array([-1, np.nan, 1, 1])), x=x)
    assert x[:2].tobytes() == before[:2].tobytes()
    assert np.isfinite(x).all() and (x[2:] != before[2:]).all()


@for_each_method
def test_per_element_options_match_scalar_options(method, options):
    if method is optim.asgd:
        options = {"alpha": 0}  # its annealing depends on the plain rate
    rates = np.array([1.0, 0.5, 2.0, 1.0])
    decays = np.array([0.1, 0.3, 0.2, 0.4])
    vectors = {"learningRates": rates, "weightDecays": decays}
    x = run_steps(method, {**options, "learningRate": 0.01, **vectors})
    for i in range(4):
        scalar_result = run_steps(
            method, {**options, "learningRate": 0.01 * rates[i], "weightDecay": decays[i]}
        )
        assert x[i] == pytest.approx(scalar_result[i], rel=1e-12)


@for_each_method
def test_gradient_and_loss_are_not_modified(method, options):
    gradient = np.ones(4)
    loss = object()  # float(loss) would raise
    config = {**options, "weightDecay": 0.5}
    for _ in range(2):
        assert method(lambda x: (loss, gradient), create_point(), config)[1] == [loss]
    np.testing.assert_array_equal(gradient, 1)


@for_each_method
def test_copied_state_resumes_exactly(method, options):
    config = dict(options)
    state = {}
    x = run_steps(method, config, state=state)
    assert config == options
    assert all(isinstance(value, np.ndarray | int) for value in state.values())
    resumed = run_steps(method, config, x=x.copy(), state=copy.deepcopy(state))
    np.testing.assert_array_equal(resumed, run_steps(method, dict(options), steps=10))


@for_each_method
def test_schedule_matches_manual_rate_changes(method, options):
    x = create_point()
    config = dict(options)
    for rate in (0.08, 0.04, 0.02):
        config["learningRate"] = rate
        method(evaluate_quadratic, x, config)
    schedule = optim.schedules.exponential(0.08, 0.5)
    np.testing.assert_array_equal(
        x, run_steps(method, {**options, "learningRate": schedule}, steps=3)
    )
    assert not np.array_equal(x, run_steps(method, {**options, "learningRate": 0.08}, steps=3))


@for_each_method
def test_decayed_state_never_becomes_denormal(method, options):
    x = create_point(np.float32)
    state = {}
    tiny = np.finfo(np.float32).tiny
    for step in range(200):
        gradient = np.array([1e-32, 1e-17, 1e-20, 0], np.float32) * (step == 0)
        method(lambda x, gradient=gradient: (0.0, gradient), x, options, state)
    for value in state.values():
        assert not np.any((value != 0) & (np.abs(value) < tiny))
    assert np.isfinite(x).all()


@pytest.mark.parametrize(("options", "step"), [({}, 0.001), ({"dampening": 0}, 0.01)])
def test_dampening_defaults_to_momentum(options, step):
    def evaluate_linear(x):
        return 0, np.ones(4)

    config = {"momentum": 0.9, **options}
    x = run_steps(optim.sgd, config, 300, evaluate_linear)
    np.testing.assert_allclose(x - run_steps(optim.sgd, config, 1, evaluate_linear, x.copy()), step)


def test_nag_undoes_its_look_ahead_when_interrupted():
    config = {"learningRate": 0.1}
    x = run_steps(optim.nag, config)
    before = x.copy()
    with pytest.raises(ZeroDivisionError):
        optim.nag(lambda x: 1 / 0, x, config)
    np.testing.assert_allclose(x, before, rtol=1e-14)


def test_asgd_rejects_two_rates():
    with pytest.raises(ValueError, match="give only one"):
        optim.asgd(evaluate_quadratic, create_point(), {"eta0": 0.1, "learningRate": 0.2})


# Other libraries' rules as they state them: (g, r, h, k, t, w) -> (u, h, k), and then w -= u.


def apply_caffe_sgd(g, r, h, k, t, w):
    return 0.8 * h + r * g, 0.8 * h + r * g, k


def apply_caffe_nesterov(g, r, h, k, t, w):
    new = 0.8 * h + r * g
    return 1.8 * new - 0.8 * h, new, k


def apply_caffe_adadelta(g, r, h, k, t, w):
    h = 0.8 * h + 0.2 * g**2
    s = g * np.sqrt((k + 1e-3) / (h + 1e-3))
    return r * s, h, 0.8 * k + 0.2 * s**2


def apply_matconvnet_nesterov(g, r, h, k, t, w):
    h = 0.8 * h - g
    return -r * (0.8 * h - g), h, k


def apply_matconvnet_adagrad(g, r, h, k, t, w):
    h = 0.8 * h + g**2
    return r * g / (np.sqrt(h) + 1e-3), h, k


def apply_decoupled_adam(g, r, h, k, t, w):
    g = CURVATURE * w
    h, k = 0.9 * h + 0.1 * g, 0.999 * k + 0.001 * g**2
    return r * (h / (1 - 0.9**t) / (np.sqrt(k / (1 - 0.999**t)) + 1e-3) + 0.1 * w), h, k


UNDAMPED = {"momentum": 0.8, "dampening": 0}


@pytest.mark.parametrize(
    ("rule", "method", "options"),
    [
        (apply_caffe_sgd, optim.sgd, {**UNDAMPED, "rateInMomentum": True}),
        (apply_caffe_sgd, optim.sgd, {**UNDAMPED, "rateInMomentum": True, "l1Decay": True}),
        (apply_caffe_nesterov, optim.sgd, {**UNDAMPED, "rateInMomentum": True, "nesterov": True}),
        (apply_caffe_adadelta, optim.adadelta, {"rho": 0.8, "eps": 1e-3}),
        (apply_matconvnet_nesterov, optim.sgd, {**UNDAMPED, "nesterov": True}),
        (apply_matconvnet_adagrad, optim.adagrad, {"rho": 0.8, "epsilon": 1e-3}),
        (apply_decoupled_adam, optim.adamw, {"epsilon": 1e-3}),
    ],
)
def test_update_matches_the_rule_of_another_library(rule, method, options):
    rates = np.array([1.0, 2.0, 0.5, 1.0])
    w = create_point()
    h = k = 0
    for i in range(8):
        g = CURVATURE * w + 0.1 * (np.sign(w) if options.get("l1Decay") else w)
        u, h, k = rule(g, (0.1 if i < 4 else 0.01) * rates, h, k, i + 1, w)
        w = w - u
    schedule = optim.schedules.step(0.1, 4)
    config = {**options, "learningRate": schedule, "learningRates": rates, "weightDecay": 0.1}
    np.testing.assert_allclose(run_steps(method, config, steps=8), w, rtol=1e-12)


def test_momentum_is_stored_in_state_or_else_in_config():
    options = {"learningRate": 0.1, "momentum": 0.9}
    with_config, with_state, without_state = create_point(), create_point(), create_point()
    config = dict(options)
    state = {}
    for _ in range(3):
        optim.sgd(evaluate_quadratic, with_config, config)
        optim.sgd(evaluate_quadratic, with_state, new_config := dict(options), state)
        optim.sgd(evaluate_quadratic, without_state, dict(options))
        assert new_config == options
    assert (with_config == with_state).all() and (with_config != without_state).any()


def test_sgd_docstring_starts_with_the_dampening_default():
    assert "`dampening` defaults to `momentum`" in optim.sgd.__doc__.splitlines()[0]
