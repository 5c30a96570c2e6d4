"""The CPU backend against the reference backend, on random shapes, strides, ties, NaN and inf."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import strided_copies

import nnmod as nn
from nnmod import kernels
from optim.runtime import portable

sizes = st.sampled_from([1, 2, 3, 7, 16, 20, 33, 64, 70, 128])
small_sizes = st.integers(1, 3)
pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def draw_arrays(data, dtype, *shapes):
    """Small integers, which tie often and sum exactly, and occasionally a NaN or an infinity."""
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    for shape in shapes:
        array = rng.integers(-3, 4, shape).astype(dtype)
        if data.draw(st.integers(0, 5)) == 5:
            array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
        yield data.draw(strided_copies(array)) if data.draw(st.booleans()) else array


def assert_matches_reference(function):
    with portable(), np.errstate(all="ignore"):
        expected = function()
    np.testing.assert_allclose(function(), expected, rtol=0, atol=0, strict=True)


@settings(max_examples=60)
@given(st.data(), st.sampled_from([(), (), (3,)]), sizes, st.one_of(sizes, st.just(1100)), sizes)
def test_matmul(dtype, data, batch, rows, depth, columns):
    shapes = (*batch, rows, depth), (*batch, depth, columns), (*batch, rows, columns), columns
    a, b, initial, bias = draw_arrays(data, dtype, *shapes)
    assert_matches_reference(lambda: kernels.matmul(a, b, bias=bias))
    assert_matches_reference(
        lambda: kernels.matmul(a, b, initial.copy("K"), scale=0.5, accumulate=True)
    )


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_matmul_with_packed_operands(dtype, orders):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 256, 256))
    actual = kernels.matmul(a.astype(dtype, orders[0]), b.astype(dtype, orders[1]))
    np.testing.assert_array_equal(actual, a @ b)


@settings(max_examples=12)
@given(st.tuples(*[st.sampled_from([5, 67, 290, 531])] * 3), st.text("CF", min_size=3, max_size=3))
def test_matmul_with_several_blocks_on_each_axis(dtype, shape, orders):
    rows, depth, columns = shape
    random = np.random.default_rng(0)
    a, b, out = (
        random.integers(-3, 4, size).astype(dtype, order)
        for size, order in zip(
            [(rows, depth), (depth, columns), (rows, columns)], orders, strict=True
        )
    )
    expected = out + a @ b + b[0]
    np.testing.assert_array_equal(kernels.matmul(a, b, out, bias=b[0], accumulate=True), expected)


def test_overlapping_windows_of_one_microkernel_call_all_accumulate(dtype):
    geometry = kernels.ConvolutionGeometry((1, 2), ((0, 0), (0, 0)), (1, 1))
    gradient, weight = np.ones((1, 1, 1, 3), dtype), np.ones((1, 1, 1, 3), dtype)
    actual = kernels.convolve_transposed(gradient, weight, geometry, (1, 7))
    assert actual.ravel().tolist() == [1, 1, 2, 1, 2, 1, 1]


@st.composite
def geometries_and_kernels(draw, rank):
    def draw_per_axis(strategy):
        return tuple(draw(strategy) for _ in range(rank))

    usually_one = st.sampled_from([1, 1, 1, 2, 3])
    geometry = kernels.ConvolutionGeometry(
        stride=draw_per_axis(usually_one),
        padding=draw_per_axis(st.tuples(*[st.integers(0, 2)] * 2)),
        dilation=draw_per_axis(usually_one),
        groups=draw(usually_one),
    )
    return geometry, draw_per_axis(small_sizes)


@settings(max_examples=60)
@given(st.data(), small_sizes.flatmap(geometries_and_kernels), st.sampled_from([1, 2, 5]))
def test_convolution_and_its_gradients(dtype, data, geometry_and_kernel, batch_size):
    geometry, kernel = geometry_and_kernel
    channel_counts = st.sampled_from([1, 1, 3, 16, 20, 70])
    channels_per_group = data.draw(channel_counts)
    filter_count = data.draw(channel_counts) * geometry.groups
    window_counts = st.integers(1, 24 // len(kernel) ** 2 + 2)
    size = tuple(
        (length - 1) * dilation + data.draw(window_counts)
        for length, dilation in zip(kernel, geometry.dilation, strict=True)
    )
    x, weight, bias, gradient = draw_arrays(
        data,
        dtype,
        (batch_size, channels_per_group * geometry.groups, *size),
        (filter_count, channels_per_group, *kernel),
        filter_count,
        (batch_size, filter_count, *geometry.get_output_size(size, kernel)),
    )

    def compute_weight_gradient():
        out = np.ones_like(weight)
        kernels.accumulate_weight_gradient(out, x, gradient, geometry, 0.5)
        return out

    assert_matches_reference(lambda: kernels.convolve(x, weight, bias, geometry))
    assert_matches_reference(compute_weight_gradient)
    # An infinite weight times the padding is either NaN or skipped, depending on the algorithm.
    finite_weight = np.nan_to_num(weight, copy=False, nan=0, posinf=0, neginf=0)
    assert_matches_reference(
        lambda: kernels.convolve_transposed(gradient, finite_weight, geometry, size)
    )


@st.composite
def windows(draw):
    size = draw(st.integers(1, 7))
    starts = draw(st.lists(st.integers(-2, 7), min_size=1, max_size=5))
    stops = [start + draw(st.integers(1, 4)) for start in starts]
    step = draw(st.integers(1, 2))
    return kernels.Windows(size, starts, stops, step, scales=draw(st.sampled_from([1, 0.5])))


@given(st.data(), st.lists(windows(), min_size=1, max_size=3), small_sizes, sizes)
def test_pooling(dtype, data, axes, batch_size, channel_count):
    size = tuple(axis.size for axis in axes)
    x, gradient = draw_arrays(
        data,
        dtype,
        (batch_size, channel_count, *size),
        (batch_size, channel_count, *map(len, axes)),
    )
    assert_matches_reference(lambda: kernels.max_pool(x, axes)[0])
    assert_matches_reference(lambda: kernels.max_pool(x, axes)[1])
    argmax_indices = kernels.max_pool(x, axes)[1]
    assert_matches_reference(lambda: kernels.scatter_to_argmax(gradient, argmax_indices, size))
    assert_matches_reference(lambda: kernels.gather_at_argmax(x, argmax_indices))
    assert_matches_reference(lambda: kernels.sum_pool(x, axes))
    assert_matches_reference(lambda: kernels.sum_pool_backward(gradient, axes))


def test_random_numbers_are_uniform_and_uncorrelated(dtype):
    like = np.empty(100_000, dtype)

    def draw_twice():
        nn.manualSeed(3)
        return np.stack([kernels.uniform(like), kernels.uniform(like)])

    assert_matches_reference(draw_twice)
    first, second = draw_twice()
    assert np.abs(np.histogram(first, 10, (0, 1))[0] - 10_000).max() < 400
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.015


def test_mismatched_shapes_raise_before_a_launch(dtype):
    x = np.zeros((1, 2, 4), dtype)
    weight = np.zeros((3, 2, 2), dtype)
    geometry = kernels.ConvolutionGeometry((1,), ((0, 0),), (1,))
    axes = [kernels.create_pooling_windows(5, 2, 2)]
    for call in (
        lambda: kernels.matmul(x[0], x[0]),
        lambda: kernels.matmul(x[0], x[0].T, x[0]),
        lambda: kernels.matmul(x[0], x[0].T, bias=x[0, 0]),
        lambda: kernels.convolve(x, weight[:, :1], None, geometry),
        lambda: kernels.convolve(x[..., :1], weight, None, geometry),
        lambda: kernels.convolve_transposed(x, weight, geometry, (4,)),
        lambda: kernels.accumulate_weight_gradient(weight, x, x, geometry),
        lambda: kernels.max_pool(x, axes),
        lambda: kernels.sum_pool_backward(x, axes),
        lambda: kernels.scatter_to_argmax(x, np.zeros((1, 2, 5), np.int32), (4,)),
    ):
        with pytest.raises(ValueError):
            call()
    assert not kernels.scatter_to_argmax(x + 1, np.full(x.shape, 4, np.int32), (4,)).any()
