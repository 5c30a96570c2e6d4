"""optim.checkgrad."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import optim

TARGET = np.array([0.5, -2.0, 3.0])


def evaluate_quadratic(x):
    return float(((x - TARGET) ** 2).sum()), (2 * (x - TARGET)).astype(x.dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-7), ("float32", 1e-3)])
def test_error_is_small_only_for_the_correct_gradient(dtype, tolerance):
    x = np.array([0.1, 0.7, -0.3], dtype)
    before = x.copy()
    error, gradient, estimate = optim.checkgrad(lambda x: (rosen(x), rosen_der(x)), x)
    assert error < tolerance
    np.testing.assert_array_equal(x, before)
    np.testing.assert_allclose(estimate, gradient, rtol=10 * tolerance)
    assert optim.checkgrad(lambda x: (rosen(x), 2 * rosen_der(x)), x)[0] == pytest.approx(
        1 / 3, 1e-2
    )
    with pytest.raises(ValueError, match="lost in rounding"):
        optim.checkgrad(evaluate_quadratic, x, 1e-30)
