"""Activation functions: extreme values, options and invalid arguments."""

import math

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn
from optim.runtime import portable

parametrize_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def run_forward_backward(module, x, dtype=np.float64):
    """The output, and the gradient of its sum."""
    module = module.double() if dtype == np.float64 else module
    x = np.asarray(x, dtype)
    y = module.forward(x)
    return y, module.backward(x, np.ones_like(y))


# A layer, its limit and slope towards minus infinity, and the same towards plus infinity.
# None stands for y = x.
LIMITS = [
    (nn.ELU, -1, 0, None, 1),
    (nn.GELU, 0, 0, None, 1),
    (lambda: nn.GELU("tanh"), 0, 0, None, 1),
    (nn.HardShrink, None, 1, None, 1),
    (nn.HardTanh, -1, 0, 1, 0),
    (nn.LogSigmoid, None, 1, 0, 0),
    (nn.ReLU6, 0, 0, 6, 0),
    (nn.Sigmoid, 0, 0, 1, 0),
    (nn.SiLU, 0, 0, None, 1),
    (nn.SoftPlus, 0, 0, None, 1),
    (nn.SoftShrink, None, 1, None, 1),
    (nn.SoftSign, -1, 0, 1, 0),
    (nn.TanhShrink, None, 1, None, 1),
    (nn.Threshold, 0, 0, None, 1),
]


@parametrize_dtypes
@pytest.mark.parametrize("build, low, low_slope, high, high_slope", LIMITS)
def test_huge_inputs_give_limit_values(build, low, low_slope, high, high_slope, dtype):
    huge = np.array([1e18, np.finfo(dtype).max, np.inf], dtype)
    for x, limit, slope in ((-huge, low, low_slope), (huge, high, high_slope)):
        y, gradient = run_forward_backward(build(), x, dtype)
        np.testing.assert_allclose(y, x if limit is None else limit, rtol=1e-15, atol=1e-30)
        np.testing.assert_allclose(gradient, slope, atol=1e-30)


@pytest.mark.parametrize(
    "build",
    [row[0] for row in LIMITS]
    + [nn.Abs, nn.Exp, nn.Log, nn.Sqrt, nn.LeakyReLU, nn.PReLU, nn.RReLU, lambda: nn.Power(1.5)],
)
def test_nan_propagates_only_to_its_own_element(build):
    assert np.isnan(run_forward_backward(build(), [1, np.nan, 2], np.float32)[0]).tolist() == [
        False,
        True,
        False,
    ]


@parametrize_dtypes
def test_gelu_is_accurate_to_rounding_in_the_tail(dtype):
    x = np.linspace(-12, 12, 1537)
    cdf = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x])
    y, gradient = run_forward_backward(nn.GELU(), x, dtype)
    eps = np.finfo(dtype).eps
    # Rounding the argument of erfc, or of exp, costs a relative x² eps.
    assert (abs(y - x * cdf) <= eps * (4 + np.minimum(x, 0) ** 2) * abs(x * cdf)).all()
    assert_close(gradient, cdf + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi), 4 * eps)


def test_approximate_gelu_and_silu_match_formulas():
    x = np.linspace(-6, 6, 49)
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    for approximate in (True, "tanh"):
        assert_close(
            run_forward_backward(nn.GELU(approximate), x)[0], x * (1 + np.tanh(inner)) / 2, 1e-15
        )
    assert_close(
        run_forward_backward(nn.GELU("none"), x)[0], run_forward_backward(nn.GELU(), x)[0], 0
    )
    assert_close(run_forward_backward(nn.SiLU(), x)[0], x / (1 + np.exp(-x)), 1e-15)


@pytest.mark.parametrize("p", [-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 4, 5, 7])
def test_power_matches_numpy_for_any_exponent(p):
    x = np.array([0.3, 1, 2.5] + ([-1.5] if p % 1 == 0 else []))
    assert_close(list(run_forward_backward(nn.Power(p), x)), [x**p, p * x ** (p - 1)], 1e-14)


def test_derivatives_at_zero():
    modules = [nn.Power(0), nn.Power(1), nn.Power(2), nn.Sqrt(), nn.Abs(), nn.ReLU6()]
    assert [run_forward_backward(module, [0])[1][0] for module in modules] == [0, 1, 0, 0, 1, 0]


def test_changed_option_affects_compiled_model():
    reversal = nn.GradientReversal()
    power = nn.Power(2)
    model = nn.Sequential(reversal, power)
    assert run_forward_backward(model, [3])[1] == -6
    reversal.setLambda(0.5)
    power.pow = 3
    assert run_forward_backward(model, [3])[1] == -13.5


@pytest.mark.parametrize("dimension", [0, 2, -1])
def test_softmax_along_any_axis(dimension):
    x = np.random.default_rng(0).normal(size=(2, 1, 3, 2, 4))
    expected = np.exp(x) / np.exp(x).sum(dimension, keepdims=True)
    assert_close(nn.SoftMax(dimension).double().forward(x + 1000), expected, 1e-12)
    assert_close(nn.SoftMin(dimension).double().forward(-x), expected, 1e-12)
    assert_close(nn.LogSoftMax(dimension).double().forward(x), np.log(expected), 1e-12)


@pytest.mark.parametrize(
    "build, sample",
    [(nn.SoftMax, (2, 3)), (lambda: nn.L1Penalty(0.5, True), (3,)), (nn.Squeeze, (1, 3))],
)
@pytest.mark.parametrize("count", [1, 4])
def test_closure_matches_per_sample_loop(build, sample, count):
    model = nn.Sequential(nn.CMul(3), build()).double()
    criterion = nn.MSECriterion().double()
    inputs = np.random.default_rng(0).normal(size=(count, *sample))
    parameters, gradient = model.getParameters()
    for input in inputs:
        output = model.forward(input)
        model.backward(input, criterion.backward(output, np.ones_like(output)), 1 / count)
    expected = gradient.copy()
    targets = np.ones((count, *output.shape))
    assert_close(nn.closure(model, criterion, inputs, targets)(parameters)[1], expected, 1e-12)


def test_l1_penalty_reports_latest_loss():
    penalty = nn.L1Penalty(0.5)
    assert penalty.loss == 0
    for size in (1, 3, 5):
        penalty.forward(np.array([size, -1.0]))
        assert penalty.loss == (size + 1) / 2


def test_rrelu_draws_uniform_slopes_and_reuses_them_in_backward():
    nn.manualSeed(0)
    y, slopes = run_forward_backward(nn.RReLU(0.2, 0.6), -np.ones(10000))
    assert_close(y, -slopes, 0)
    assert_close(np.quantile(slopes, [0, 0.25, 0.5, 1]), np.array([0.2, 0.3, 0.4, 0.6]), 0.01)


def test_reference_backend_keeps_float32():
    with portable():
        for module in (nn.GELU(), nn.Power(0), nn.WhiteNoise(), nn.RReLU(), nn.Normalize(2, 0)):
            assert {a.dtype.name for a in run_forward_backward(module, [1, 2], np.float32)} == {
                "float32"
            }


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Clamp(1, 0), "Clamp: max_value must be a number from 1.0"),
        (lambda: nn.SoftPlus(0), "beta must be finite and not 0"),
        (lambda: nn.HardShrink(-1), "lam must be a number from 0"),
        (lambda: nn.RReLU(0.5, 0.1), "upper must be a number from 0.5"),
        (lambda: nn.GELU("erf"), "approximate must be"),
        (lambda: nn.Power("2"), "p must be a number"),
        (lambda: nn.AddConstant(np.ones((2, 2))), "constant_scalar must be"),
        (lambda: nn.SoftMax(0.5), "dimension must be an integer"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        (nn.PReLU(3), (3, 2, 2), r"PReLU: expected \(3,\) or \(N, 3, ...\), got \(3, 2, 2\)"),
        (nn.AddConstant([1, 2]), (2, 1), r"expected \(..., 2\)"),
        (nn.GatedLinearUnit(), (2, 3), "must have an even size"),
        (nn.SoftMax(2), (2, 3), "no axis 2"),
    ],
)
def test_shape_error_names_the_shape(module, shape, message):
    with pytest.raises(ValueError, match=message):
        module.forward(np.ones(shape))
