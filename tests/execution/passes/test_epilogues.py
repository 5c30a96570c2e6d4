import numpy as np
import pytest
from graphs import get_names, run_graph, trace_graph
from hypothesis import given, settings
from hypothesis import strategies as st

import nnmod as nn
from nnmod import kernels
from nnmod.execution.passes.epilogues import fuse_epilogues
from optim.runtime import portable

RANDOM = np.random.default_rng(0)
SIZES = st.sampled_from([1, 2, 7, 33, 300])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(SIZES, SIZES, SIZES, st.booleans())
def test_a_product_is_clamped_after_its_whole_sum(row_count, depth, column_count, is_transposed):
    a, bias = RANDOM.normal(size=(row_count, depth)), RANDOM.normal(size=column_count)
    b = np.asarray(RANDOM.normal(size=(depth, column_count)), order="CF"[is_transposed])
    a[-1, -1] = np.nan if row_count > 1 else 0

    def compute_layer(a):
        return nn.HardTanh.function(kernels.matmul(a, b, bias=bias), -0.5, 2.0)

    graph = fuse_epilogues(trace_graph(compute_layer, a))
    assert get_names(graph) == ["matmul+clamp"]
    np.testing.assert_allclose(run_graph(graph, a)[0], np.clip(a @ b + bias, -0.5, 2), atol=1e-12)


@pytest.mark.parametrize(("channel_count", "groups"), [(3, 1), (32, 1), (3, 3), (12, 12)])
def test_each_convolution_algorithm_clamps(channel_count, groups):
    x = RANDOM.normal(size=(4, 16, 16, channel_count))
    weight = RANDOM.normal(size=(channel_count, channel_count // groups, 3, 3))
    geometry = kernels.ConvolutionGeometry((1, 1), ((1, 1), (1, 1)), (1, 1), groups)

    def convolve_images(x):
        return kernels.convolve(x.transpose(0, 3, 1, 2), weight, None, geometry)

    graph = fuse_epilogues(trace_graph(lambda x: nn.ReLU.function(convolve_images(x)), x))
    assert get_names(graph) == ["convolve+clamp"]
    np.testing.assert_array_equal(run_graph(graph, x)[0], np.maximum(convolve_images(x), 0))


def test_a_product_that_is_also_an_output_stays_unclamped():
    def compute_both(a):
        product = kernels.matmul(a, a)
        return product, nn.ReLU.function(product)

    assert get_names(fuse_epilogues(trace_graph(compute_both, np.eye(3)))) == ["matmul", "formula"]


@pytest.mark.parametrize("outlier", [1.0, 1e9, np.nan])
@pytest.mark.parametrize(("channel_count", "groups"), [(3, 1), (32, 1), (3, 3), (12, 12)])
def test_each_convolution_algorithm_adds_a_residual(channel_count, groups, outlier):
    """With Winograd's method, an outlier takes the repair path, and NaN the direct fallback."""
    x = RANDOM.normal(size=(4, 16, 16, channel_count))
    x[1, 5, 5, 0] = outlier
    weight = RANDOM.normal(size=(channel_count, channel_count // groups, 3, 3))
    geometry = kernels.ConvolutionGeometry((1, 1), ((1, 1), (1, 1)), (1, 1), groups)

    def compute_block(x):
        images = x.transpose(0, 3, 1, 2)
        return nn.ReLU.function(
            kernels.add(kernels.convolve(images, weight, None, geometry), images)
        )

    graph = fuse_epilogues(trace_graph(compute_block, x))
    assert get_names(graph) == ["convolve+add+clamp"]
    with portable():
        expected = compute_block(x)
    np.testing.assert_allclose(run_graph(graph, x)[0], expected, rtol=1e-9, atol=1e-9)


@settings(max_examples=15)
@given(SIZES, SIZES, SIZES)
def test_a_residual_is_added_to_a_reshaped_product(row_count, depth, column_count):
    a, b = RANDOM.normal(size=(row_count, depth)), RANDOM.normal(size=(depth, column_count))
    residual = RANDOM.normal(size=(1, row_count, column_count))

    def compute_layer(a, residual):
        product = kernels.matmul(a, b, kernels.empty((row_count, column_count), a))
        return kernels.add(residual, product[None])

    graph = fuse_epilogues(trace_graph(compute_layer, a, residual))
    assert get_names(graph) == ["matmul+add"]
    np.testing.assert_allclose(run_graph(graph, a, residual)[0], a @ b + residual, atol=1e-12)


def test_a_sum_of_two_products_merges_into_the_later_one():
    a = RANDOM.normal(size=(5, 5))
    graph = trace_graph(lambda a: kernels.add(kernels.matmul(a, a), kernels.matmul(a.T, a)), a)
    graph = fuse_epilogues(graph)
    assert get_names(graph) == ["matmul", "matmul+add"]
    np.testing.assert_allclose(run_graph(graph, a)[0], a @ a + a.T @ a, atol=1e-12)
