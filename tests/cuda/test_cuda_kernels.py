"""Each kernel on the device against NumPy, or against the reference backend on the CPU."""

import numpy as np
import pytest

import nnmod as nn
from nnmod import kernels
from nnmod.kernels import reference
from nnmod.kernels.cuda import convolution, cudnn, matrices, small_products
from optim.runtime import portable
from tests.cuda.comparison import both_floats, check_with_many_seeds, compare_devices
from tests.cuda.stand_in import libraries


@both_floats
@pytest.mark.parametrize("implementation", ["small", "cublas"])
def test_matrix_products(cupy, monkeypatch, dtype, implementation):
    if implementation == "cublas":
        monkeypatch.setattr(small_products, "MAX_ROW_COUNT", 0)

    def check_case(random):
        m, k, n, batch = random.integers(1, 5, 4)
        batch_shape = [batch][: random.integers(2)]
        biased, accumulate = random.random(2) < 0.5
        shapes = (*batch_shape, m, k), (*batch_shape, k, n), (*batch_shape, m, n), (n,)

        def run_kernels(a, b, out, bias):
            bias = bias if biased else None
            kernels.matmul(a, b, out, bias=bias, scale=0.5, accumulate=bool(accumulate))
            return kernels.matmul(a, b, bias=bias)

        compare_devices(
            cupy, run_kernels, [random.normal(size=shape).astype(dtype) for shape in shapes], random
        )

    check_with_many_seeds(check_case)


@both_floats
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("k", "n"), [(128, 512), (500, 10), (1, 2500), (7, 2052), (65, 132)])
def test_small_products_with_several_tiles(cupy, dtype, transposed, k, n):
    random = np.random.default_rng(0)
    a, b, bias = (random.normal(size=shape).astype(dtype) for shape in [(2, k), (k, n), n])
    device_b = cupy.asarray(b.T.copy()).T if transposed else cupy.asarray(b)
    actual = kernels.matmul(cupy.asarray(a), device_b, bias=cupy.asarray(bias)).get()
    np.testing.assert_allclose(actual, a.astype(float) @ b + bias, atol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_cublas_gets_aligned_copies(cupy, monkeypatch, batch_shape):
    monkeypatch.setattr(small_products, "MAX_ROW_COUNT", 0)
    monkeypatch.setattr(matrices, "MIN_ALIGNED_MULTIPLICATION_COUNT", 0)
    monkeypatch.setattr(matrices, "MIN_ALIGNED_USE_COUNT", 0)
    describe_matrix = matrices._describe_matrix

    def describe_aligned_matrix(matrix):
        pointer, _, leading_dimension, batch_stride = description = describe_matrix(matrix)
        assert pointer.value % 16 == leading_dimension % 4 == batch_stride.value % 4 == 0
        return description

    monkeypatch.setattr(matrices, "_describe_matrix", describe_aligned_matrix)
    nn.setPrecision("tf32")

    def check_case(random):
        m, k, n = random.integers(3, 9, 3)
        shapes = (m + 1, k), (k + 1, n), (m + 1, n)
        arrays = [random.normal(size=batch_shape + shape).astype(np.float32) for shape in shapes]

        def run_kernels(a, b, out):
            a, b, out = (x[..., 1:, :] for x in (a, b, out))
            kernels.matmul(a, b, out, accumulate=True)
            return kernels.matmul(a, b)

        compare_devices(cupy, run_kernels, arrays, random, 2e-2)

    check_with_many_seeds(check_case)


def check_convolution(cupy, random, dtype, tolerance=None):
    rank, groups = random.integers(1, [4, 3]).tolist()
    kernel, stride, dilation = (tuple(random.integers(1, 3, rank).tolist()) for _ in range(3))
    padding = tuple(map(tuple, random.integers(0, 2, (rank, 2)).tolist()))
    geometry = kernels.ConvolutionGeometry(stride, padding, dilation, groups)
    size = tuple(random.integers(3, 5, rank).tolist())
    output = (2, 3 * groups, *geometry.get_output_size(size, kernel))
    shapes = (2, 2 * groups, *size), (3 * groups, 2, *kernel), (3 * groups,), output

    def run_kernels(x, weight, bias, gradient):
        forward = kernels.convolve(x, weight, bias, geometry)
        backward = kernels.convolve_transposed(gradient, weight, geometry, size)
        kernels.accumulate_weight_gradient(weight, x, gradient, geometry, 0.5)
        return forward, backward

    arrays = [random.normal(size=shape).astype(dtype) for shape in shapes]
    compare_devices(cupy, run_kernels, arrays, random, tolerance)


@both_floats
def test_convolution(cupy, dtype):
    check_with_many_seeds(lambda random: check_convolution(cupy, random, dtype))


def test_channels_last_convolution(cupy):
    nn.setPrecision("tf32")
    check_with_many_seeds(lambda random: check_convolution(cupy, random, np.float32, 2e-2))


@pytest.fixture
def allow_fallback(cupy, monkeypatch):
    """Permit the reference backend, and forget cached plans and warnings."""
    monkeypatch.setattr(convolution, "reference", reference)
    cudnn.plan_convolution.cache_clear()
    convolution._warn_once.cache_clear()


@pytest.mark.parametrize("status", [3000, 3007])
def test_convolution_skips_unsupported_algorithm(simulated, cupy, monkeypatch, status):
    cudnn.plan_convolution.cache_clear()
    monkeypatch.setattr(libraries, "algorithm_statuses", {1: status})
    check_convolution(cupy, np.random.default_rng(3), np.float64)


@pytest.mark.filterwarnings("error")
def test_unsupported_convolution_uses_reference(simulated, cupy, allow_fallback, monkeypatch):
    monkeypatch.setattr(libraries, "algorithm_statuses", dict.fromkeys(range(4), 3000))
    check_convolution(cupy, np.random.default_rng(3), np.float64)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (3005, "driver is too old.*Update the driver"),
        (3006, "CUDA runtime does not match.*pip install"),
        (3007, "architecture.*Install a cuDNN"),
        (3008, "NVRTC.*pip install"),
        (3009, "sublibraries is missing.*pip install"),
    ],
)
def test_cudnn_installation_fault_warns_once(
    simulated, cupy, allow_fallback, monkeypatch, status, message
):
    monkeypatch.setattr(libraries, "algorithm_statuses", dict.fromkeys(range(4), status))
    with pytest.warns(RuntimeWarning, match=f"slow: {status}.*{message}") as warnings:
        for seed in (3, 4):
            check_convolution(cupy, np.random.default_rng(seed), np.float64)
    assert len(warnings) == 1


def test_convolution_without_cudnn_warns(cupy, allow_fallback, monkeypatch):
    def fail_to_load(library_name):
        raise ImportError("install it")

    monkeypatch.setattr(convolution.libraries, "load", fail_to_load)
    monkeypatch.setattr(convolution, "_has_cudnn", convolution._has_cudnn.__wrapped__)
    with pytest.warns(RuntimeWarning, match="slow: install it"):
        check_convolution(cupy, np.random.default_rng(3), np.float64)


@both_floats
def test_pooling(cupy, dtype):
    def check_case(random):
        size = tuple(random.integers(1, 6, random.integers(1, 4)).tolist())
        windows = []
        for n in size:  # windows may overlap, be empty, or extend past the ends
            starts = random.integers(-1, n + 1, random.integers(1, 4))
            scales = random.random(len(starts))
            windows.append(kernels.Windows(n, starts, starts + 3, random.integers(1, 3), scales))
        x = random.choice([-np.inf, 0, 1, 2, np.nan], (2, 3, *size)).astype(dtype)
        finite = random.normal(size=x.shape).astype(dtype)
        gradient = random.normal(size=(2, 3, *map(len, windows))).astype(dtype)

        def run_kernels(x, finite, gradient):
            output, argmax_indices = kernels.max_pool(x, windows)
            return (
                (output, argmax_indices, kernels.gather_at_argmax(finite, argmax_indices)),
                kernels.scatter_to_argmax(gradient, argmax_indices, size),
                (kernels.sum_pool(finite, windows), kernels.sum_pool_backward(gradient, windows)),
            )

        compare_devices(cupy, run_kernels, [x, finite, gradient], random)

    check_with_many_seeds(check_case)


def test_out_of_range_argmax_indices_are_skipped(cupy):
    argmax_indices = cupy.asarray(np.array([[[-5, 1, 3, 2**31 - 1]]], np.int32))
    assert kernels.scatter_to_argmax(cupy.ones((1, 1, 4)), argmax_indices, (3,)).tolist() == [
        [[0, 1, 0]]
    ]
    assert kernels.gather_at_argmax(cupy.ones((1, 1, 3)), argmax_indices).tolist() == [
        [[0, 1, 0, 0]]
    ]


@both_floats
def test_take_rows_and_add_rows(cupy, dtype):
    def check_case(random):
        batch_shape = [2][: random.integers(2)]
        height, width, count = random.integers(1, 6, 3)
        table, rows = (
            random.normal(size=(*batch_shape, n, width)).astype(dtype) for n in (height, count)
        )

        def run_kernels(table, rows, indices):
            return kernels.take_rows(table, indices), kernels.add_rows(table, indices, rows, 0.5, 1)

        compare_devices(
            cupy, run_kernels, [table, rows, random.integers(-1, height + 1, count)], random
        )

    check_with_many_seeds(check_case)


@both_floats
def test_uniform_matches_reference(cupy, dtype):
    nn.manualSeed(5)
    with portable():
        expected = [kernels.uniform(np.zeros((7, 50), dtype)) for _ in range(2)]
    for _ in ("first use", "seeded again"):
        nn.manualSeed(5)
        actual = [kernels.uniform(cupy.zeros((7, 50), dtype)).get() for _ in range(2)]
        np.testing.assert_array_equal(actual, expected)
