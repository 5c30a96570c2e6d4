import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import shapes, strided_copies

from optim.runtime import formula, portable

SPECIAL_VALUES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-42,
    1e-30,
    88.5,
    -100.0,
    1e30,
    -3.0,
]


@formula
def blend(a, b, fraction):
    return a + fraction * (b - a)


@formula
def apply_function(x, name):
    return getattr(np, name)(x)


@formula
def power(x, y):
    return x**y


@formula
def update_position(x, velocity, rate):
    if velocity is None:
        return x * (1 - rate), None
    return x - rate * velocity, x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sign", "sqrt"])
def test_elementary_functions_are_accurate_over_the_float_range(name, dtype):
    info = np.finfo(dtype)
    magnitudes = np.geomspace(float(info.smallest_subnormal), float(info.max) / 2, 3000)
    x = np.concatenate(
        [SPECIAL_VALUES, magnitudes, -magnitudes, np.linspace(-750, 750, 5001)]
    ).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(
        apply_function(x, name), expected, 6 * info.eps, 2 * info.smallest_subnormal
    )


def test_power_handles_signs_and_special_values():
    x = np.array(SPECIAL_VALUES)[:, None]
    y = np.array([0, 1, 2, 3, -1, -2, 0.5, -1.5, np.inf])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(power(x, y), x**y, rtol=1e-13)


@given(st.data(), shapes(), st.integers(0, 99))
def test_any_strides_broadcasts_and_axes_match_numpy(data, shape, seed):
    rng = np.random.default_rng(seed)
    broadcast_shape = tuple(n if data.draw(st.booleans()) else 1 for n in shape)
    a = data.draw(strided_copies(rng.normal(size=shape)))
    b = data.draw(strided_copies(rng.normal(size=broadcast_shape)))
    expected = a + 0.25 * (b - a)
    np.testing.assert_allclose(blend(a, b, 0.25), expected, atol=1e-14)
    out = data.draw(strided_copies(np.zeros(shape)))
    np.testing.assert_allclose(blend(a, b, 0.25, out=out), expected, atol=1e-14)
    axis = tuple(i for i in range(len(shape)) if data.draw(st.booleans()))
    actual = blend.sum(a, b, 0.25, axis=axis)
    np.testing.assert_allclose(actual, expected.sum(axis, keepdims=True), atol=1e-11)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_large_reductions_are_accurate_and_propagate_nan(axis):
    x = np.random.default_rng(0).uniform(1, 2, (5000, 301)).astype(np.float32)
    expected = np.sqrt(x.astype(float)).sum(axis, keepdims=True)
    np.testing.assert_allclose(apply_function.sum(x, "sqrt", axis=axis), expected, rtol=2e-6)
    x[77, 300] = np.nan
    expected = np.sqrt(x).max(axis, keepdims=True)
    np.testing.assert_array_equal(apply_function.max(x, "sqrt", axis=axis), expected)


def test_results_may_overwrite_operands_in_both_backends():
    x = np.full(5, 3.0)
    velocity = np.ones(5)
    update_position(x, velocity, 0.5, out=(x, velocity))
    with portable():
        update_position(x, velocity, 0.5, out=(x, velocity))
    update_position(x, None, 0.5, out=(x, None))
    assert (x.tolist(), velocity.tolist()) == ([0.5] * 5, [2.5] * 5)


def test_scalar_subexpressions_are_computed_in_float64():
    actual, _ = update_position(np.full(3, 1e9, np.float32), None, 1 - 1e-9)
    np.testing.assert_allclose(actual, 1, rtol=1e-6)


def test_integer_arrays_and_numpy_scalars_are_converted():
    actual = blend(np.zeros(2, np.float32), np.array([2, 4]), np.float64(0.5))
    assert (actual.dtype, actual.tolist()) == (np.float32, [1, 2])


def test_invalid_operands_raise():
    x = np.zeros(3)
    with pytest.raises(ValueError, match="broadcast"):
        blend(x, np.zeros(4), 0.5)
    with pytest.raises(ValueError, match="cannot write"):
        blend(x, x, 0.5, out=np.zeros(1))
    with pytest.raises(ValueError, match="read-only"):
        blend(x, x, 0.5, out=np.broadcast_to(x, 3))
    with pytest.raises(TypeError, match="not list"):
        blend(x, [1, 2, 3], 0.5)
    with pytest.raises(TypeError, match=r"np\.where"):
        formula(lambda x, y: x if y > 0 else -x)(x, 1.0)


def test_constants_that_differ_in_the_sign_of_zero_compile_separately():
    x = np.ones(3)
    assert formula(lambda x: np.copysign(x, 0.0))(x).tolist() == [1, 1, 1]
    assert formula(lambda x: np.copysign(x, -0.0))(x).tolist() == [-1, -1, -1]
