"""Newton-CG, Levenberg-Marquardt and SciPy's exact products, on analytic functions."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import optim
from optim.runtime.registry import Multipliers, register_multipliers

TIMES = np.linspace(0, 800, 15)
NOISE = np.random.default_rng(0).normal(size=15)


class Rosenbrock:
    product_count = 0

    def __call__(self, x):
        return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)

    def hessianProduct(self, x, v):
        self.product_count += 1
        return scipy.optimize.rosen_hess_prod(x, v)


def compute_valley(x):
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def compute_valley_jacobian(x):
    return np.array([[-20 * x[0], 10], [-1, 0]])


def compute_saturation(x):
    """Its two parameters differ by a factor of a million."""
    return x[0] * (1 - np.exp(-x[1] * TIMES)) - 240 * (1 - np.exp(-5e-4 * TIMES)) - 0.1 * NOISE


def minimize_with_newton(residuals, x, config=None):
    return optim.newtonCG(optim.leastSquares(residuals), x, config)


for_each_method = pytest.mark.parametrize(
    "minimize", [minimize_with_newton, optim.levenbergMarquardt]
)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("curvature", ["hessian", "differences"])
def test_newton_minimizes_rosenbrock(dtype, curvature):
    feval = Rosenbrock()
    config = {"curvature": curvature}
    x, losses, evaluation_count = optim.newtonCG(feval, np.array([0.2, -1, 0.5, 2], dtype), config)
    np.testing.assert_allclose(x, 1, atol=1e-4 if dtype is np.float32 else 1e-9)
    assert losses == sorted(losses, reverse=True) and losses[-1] == feval(x)[0]
    assert (config["nIter"], config["funcEval"]) == (len(losses) - 1, evaluation_count)
    assert bool(feval.product_count) == (curvature == "hessian")


def test_newton_follows_negative_curvature():
    def feval(x):
        return (x[0] ** 2 - 1) ** 2 + x[1] ** 2, np.array([4 * x[0] * (x[0] ** 2 - 1), 2 * x[1]])

    np.testing.assert_allclose(optim.newtonCG(feval, np.array([1e-3, 0]))[0], [1, 0], atol=1e-9)


@pytest.mark.parametrize("max_dense_size", [0, 2])
@pytest.mark.parametrize(
    "feval",
    [
        compute_valley,
        lambda x: (compute_valley(x), compute_valley_jacobian(x)),
        lambda x: compute_valley(x).tolist(),
        optim.leastSquares(compute_valley, compute_valley_jacobian),
        optim.leastSquares(
            compute_valley, lambda x: scipy.sparse.csr_array(compute_valley_jacobian(x))
        ),
    ],
)
def test_levenberg_marquardt_takes_each_kind_of_residual_function(feval, max_dense_size):
    config = {"maxDenseSize": max_dense_size}
    x, losses, _ = optim.levenbergMarquardt(feval, np.array([-1.2, 1]), config)
    np.testing.assert_allclose(x, 1, atol=1e-9)
    assert losses[0] == pytest.approx(12.1) and losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("start", [(500, 1e-4), (10, 1e-3), (250, 1e-17)])
def test_levenberg_marquardt_matches_scipy_on_a_badly_scaled_fit(start):
    tolerances = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
    expected = scipy.optimize.least_squares(compute_saturation, [240, 5e-4], "cs", **tolerances).x
    actual = optim.levenbergMarquardt(compute_saturation, np.array(start, float))[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


def test_levenberg_marquardt_solves_an_underdetermined_problem():
    x = optim.levenbergMarquardt(lambda x: np.array([x.sum() - 4]), np.zeros((2, 2)))[0]
    np.testing.assert_allclose(x, np.ones((2, 2)), atol=1e-8)


@for_each_method
def test_single_steps_match_one_call(minimize):
    expected = minimize(compute_valley, np.array([-1.2, 1]), {"maxIter": 5})[0]
    x = np.array([-1.2, 1])
    config = {"maxIter": 1}
    for _ in range(5):
        minimize(compute_valley, x, config)
    np.testing.assert_array_equal(x, expected)
    assert config["stopReason"] == "reached maxIter"


@for_each_method
def test_convergence_does_not_stall_the_next_objective(minimize):
    x = np.array([-1.2, 1])
    config = {}
    minimize(lambda x: np.r_[compute_valley(x), x[0]], x, config)
    np.testing.assert_allclose(minimize(lambda x: x - 50, x, config)[0], 50)


@for_each_method
def test_frozen_elements_stay_bit_identical(minimize):
    x = np.array([-0.0, 5.0])
    register_multipliers(x, lambda: Multipliers(np.array([0.0, 1.0])))
    minimize(compute_valley, x)
    assert x[0] == 0 and np.signbit(x[0]) and abs(x[1]) < 1e-9


@for_each_method
def test_non_finite_losses_leave_the_last_finite_point(minimize):
    def compute_residuals(x):
        return np.where(x < 1, x - 3, np.nan)

    config = {}
    x, losses, _ = minimize(compute_residuals, np.zeros(1), config)
    assert 0.99 < x[0] < 1 and losses[-1] == (x[0] - 3) ** 2 / 2
    assert config["stopReason"] == "non-finite loss or gradient"
    assert minimize(compute_residuals, np.array([2.0]))[0][0] == 2


@for_each_method
def test_exception_leaves_the_last_accepted_point(minimize):
    def compute_residuals(x):
        if x[0] > 0:
            raise KeyboardInterrupt
        return compute_valley(x)

    x = np.array([-1.2, 1])
    with pytest.raises(KeyboardInterrupt):
        minimize(compute_residuals, x)
    assert -1.2 < x[0] <= 0


def test_errors_name_what_is_missing():
    x = np.zeros(2)
    with pytest.raises(TypeError, match="do not determine the residuals"):
        optim.levenbergMarquardt(Rosenbrock(), x)
    with pytest.raises(ValueError, match=r"Jacobian of shape \(3, 2\)"):
        optim.levenbergMarquardt(lambda x: (np.ones(3), np.ones((2, 3))), x)
    with pytest.raises(TypeError, match=r"needs feval\.gaussNewtonProduct"):
        optim.newtonCG(Rosenbrock(), x, {"curvature": "gaussNewton"})


@pytest.mark.parametrize("method", ["Newton-CG", "trust-ncg", "trust-exact", "trust-constr"])
def test_scipy_uses_the_exact_product(method):
    feval = Rosenbrock()
    x = optim.scipy(feval, np.array([0.5, 0.5]), {"method": method})[0]
    np.testing.assert_allclose(x, 1, atol=1e-3)
    assert feval.product_count


def test_clipping_drops_the_products():
    assert not hasattr(optim.clipped(Rosenbrock(), maxNorm=1), "hessianProduct")
