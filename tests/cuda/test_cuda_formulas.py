"""The kernels that are generated from formulas, against NumPy."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnmod import kernels
from optim.runtime import formula
from optim.runtime.axes import Axis
from optim.runtime.cuda import indexing, maps, plans
from optim.runtime.trace import ARRAY
from tests.cuda import nvrtc
from tests.cuda.comparison import both_floats, check_with_many_seeds, compare_devices

pytestmark = pytest.mark.usefixtures("generated_kernels")


@formula
def apply_all_operations(x, y, number, flag):
    logic = ((x < y) & (x >= 0)) | (~(x == y) ^ (number > 1)), (x <= y) * 2 + (x > y), x != y
    rounded = np.floor(x), np.ceil(x), np.rint(x), np.copysign(x, y), np.sign(x), abs(x)
    transcendental = (
        np.exp(x),
        np.expm1(x),
        np.log(x),
        np.log1p(x),
        np.tanh(x),
        np.sin(x),
        np.cos(x),
    )
    powers = np.sqrt(x), x**y, x**number, -x / y - np.exp(number) * number**0.3
    limits = np.maximum(x, y), np.clip(x, -np.inf, number), np.where(np.isinf(x), np.nan, -2.5)
    return *logic, *rounded, *transcendental, *powers, *limits, None, number if flag else 0.0


@both_floats
def test_all_formula_operations_match_reference(cupy, dtype):
    values = np.array([0, -0.0, 0.5, 1.5, 2.5, -1, -2.3, 7, np.inf, -np.inf, np.nan], dtype)
    arrays = [values[:, None].copy(), values]
    random = np.random.default_rng(0)
    compare_devices(cupy, lambda x, y: apply_all_operations(x, y, 1.7, True), arrays, random)


blend = formula(lambda a, b, fraction: (a + fraction * (b - a), a * b))


def test_formulas_broadcast_reduce_and_work_in_place(cupy):
    def check_case(random):
        shape = random.integers(1, 6, random.integers(0, 4))
        a, b = (random.normal(size=s) for s in (shape, np.where(shape % 2, shape, 1)))
        axis = tuple(np.flatnonzero(random.random(len(shape)) < 0.5).tolist())

        def run_kernels(a, b):
            results = blend(a, b, 0.3), blend.sum(a, b, 2, axis=axis), kernels.reduce_max(a, axis)
            return results, kernels.add_scaled(a, b, 0.5)

        compare_devices(cupy, run_kernels, [np.array(a), np.array(b)], random)

    check_with_many_seeds(check_case, 12)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((40000,), None), ((700, 33), 0), ((3, 1000), 1), ((90, 3, 200), (0, 2)), ((300, 3), 1)],
)
def test_reductions_that_span_blocks(cupy, shape, axis):
    x = np.random.default_rng(0).normal(size=shape)
    expected = x.sum(axis, keepdims=True)
    np.testing.assert_allclose(kernels.reduce_sum(cupy.asarray(x), axis).get(), expected, 1e-9)
    x.flat[-1] = np.nan
    expected = x.max(axis, keepdims=True)
    np.testing.assert_array_equal(kernels.reduce_max(cupy.asarray(x), axis).get(), expected)


def test_formula_on_large_and_empty_arrays(cupy):
    x = np.arange(plans.MIN_VECTORIZED_SIZE + 3, dtype=np.float32)
    np.testing.assert_array_equal(kernels.multiply(cupy.asarray(x), 2).get(), 2 * x)
    empty_array = cupy.zeros((0, 3))
    assert kernels.multiply(empty_array, 2).shape == (0, 3)
    assert kernels.reduce_sum(empty_array, 1).shape == (0, 1)
    assert kernels.reduce_sum(empty_array, 0).tolist() == [[0, 0, 0]]


def create_view(xp, values, layout):
    """`values`, of shape (3, 4, 8), in one of several layouts."""
    match layout:
        case "misaligned":
            return xp.asarray(np.append(0, values).astype(values.dtype))[1:].reshape(values.shape)
        case "transposed":
            return xp.asarray(values.T.copy()).T
        case "padded":
            return xp.asarray(np.pad(values, [(0, 0), (0, 1), (0, 1)]))[:, :-1, :-1]
        case "rows":
            return xp.asarray(values[..., :1].copy())
        case "columns":
            return xp.asarray(values[0, 0].copy())
    return xp.asarray(values)


@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        (np.float32, ["dense", "misaligned"]),
        (np.float32, ["dense", "padded"]),
        (np.float32, ["dense", "rows"]),
        (np.float32, ["misaligned", "columns"]),
        (np.float64, ["transposed", "dense"]),
    ],
)
def test_vector_accesses_in_each_layout(cupy, monkeypatch, dtype, layouts):
    monkeypatch.setattr(plans, "MIN_VECTORIZED_SIZE", 0)
    values = np.random.default_rng(0).integers(-9, 9, (2, 3, 4, 8)).astype(dtype)
    a, b = (create_view(cupy, x, layout) for x, layout in zip(values, layouts, strict=True))
    product = a.get() * b.get()
    for axis in (0, 1), (1, 2):
        actual = kernels.multiply.sum(a, b, axis=axis).get()
        np.testing.assert_array_equal(actual, product.sum(axis, keepdims=True))
    np.testing.assert_array_equal(kernels.multiply(a, b, out=a).get(), product)


@pytest.mark.parametrize("axis", [0, None])
def test_vectorized_reduction_in_two_stages(cupy, axis):
    x = np.random.default_rng(0).integers(-9, 9, (plans.MIN_VECTORIZED_SIZE // 12 + 1, 12))
    actual = kernels.reduce_sum(cupy.asarray(x, np.float32), axis).get()
    np.testing.assert_array_equal(actual, x.sum(axis, keepdims=True))


def test_64_bit_indices(cupy, monkeypatch):
    monkeypatch.setattr(indexing, "MAX_NARROW_INDEX", 0)
    x = np.random.default_rng(0).normal(size=(3, 5, 7))
    compare_devices(cupy, lambda x: blend.sum(x[::-1], x, 2, axis=1), [x], np.random.default_rng(0))
    np.testing.assert_array_equal(kernels.contiguous(cupy.asarray(x).T).get(), x.T)


def test_index_width_follows_count_and_offsets():
    assert not indexing.needs_wide_indices([Axis(2**15, (2**14, 0)), Axis(2**13, (1, 1))])
    assert indexing.needs_wide_indices([Axis(2**16, (0, 1)), Axis(2**16, (1, 0))])
    assert indexing.needs_wide_indices([Axis(3, (1, -(2**30)))])


@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1))
def test_reciprocal_divides_exactly(divisor, dividend):
    multiplier, shift = indexing.compute_reciprocal(divisor)
    assert multiplier < 2**32
    for n in dividend, (2**31 // divisor) * divisor - 1:
        assert n * multiplier >> shift == n // divisor


@pytest.mark.skipif(not nvrtc.load_library(), reason='NVRTC is missing: install ".[cuda-tests]"')
def test_bias_addition_compiles_to_128_bit_accesses_without_division():
    expression = plans.trace_formula(kernels.add.function, (ARRAY, ARRAY))
    axes = [Axis(4096, (64, 0, 64)), Axis(64, (1, 1, 1))]
    program = maps.configure_map(expression, np.dtype(np.float32), axes, [True] * 3)[0]
    assembly = nvrtc.compile_to_ptx(program.generate_source())
    accesses = re.findall(r"(ld|st)\.global\.(\S+)", assembly)
    assert [operation for operation, _ in accesses] == ["ld", "ld", "st"]
    assert all(re.fullmatch(r"v4\..32|v2\..64", width) for _, width in accesses)
    assert not re.search(r"\b(div|rem)\.", assembly)
    assert "undefined" in nvrtc.collect_diagnostics(
        [program._replace(definitions="").generate_source()]
    )
