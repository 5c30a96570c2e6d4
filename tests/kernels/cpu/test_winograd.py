import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import strided_copies

import nnmod as nn
from nnmod import kernels
from nnmod.kernels.cpu import convolution, winograd
from nnmod.kernels.cpu.layout import to_channels_last
from optim.runtime import portable

channel_counts = st.sampled_from([3, 16, 20, 70])
axis_paddings = st.tuples(st.integers(0, 3), st.integers(0, 3))


def create_geometry(padding):
    return kernels.ConvolutionGeometry((1, 1), padding, (1, 1))


def get_shapes(batch_size, channel_count, filter_count, size, width, geometry):
    """The shapes of the input, the weight, the bias and the output gradient."""
    return (
        (batch_size, channel_count, *size),
        (filter_count, channel_count, width, width),
        (filter_count,),
        (batch_size, filter_count, *geometry.get_output_size(size, (width, width))),
    )


def create_arrays(shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def run_passes(x, weight, bias, gradient, geometry):
    weight_gradient = kernels.zeros_like(weight)
    kernels.accumulate_weight_gradient(weight_gradient, x, gradient, geometry, 0.5)
    input_gradient = kernels.convolve_transposed(gradient, weight, geometry, x.shape[2:])
    return kernels.convolve(x, weight, bias, geometry), input_gradient, weight_gradient


def run_winograd(arrays, geometry):
    algorithm = convolution.BackwardAlgorithm.WINOGRAD_SCATTER
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_is_winograd_cheaper", lambda *arguments: True)
        patch.setattr(convolution, "_choose_backward_algorithm", lambda *arguments: algorithm)
        return run_passes(*arrays, geometry)


def run_reference(arrays, geometry):
    with portable(), np.errstate(all="ignore"):
        return run_passes(*(array.astype(np.float64) for array in arrays), geometry)


def assert_close_in_max_norm(results, arrays, geometry, tolerance):
    tolerance *= {3: 1, 5: 3}[arrays[1].shape[-1]]  # 8 points round more than 6
    for actual, expected in zip(results, run_reference(arrays, geometry), strict=True):
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def assert_close_elementwise(arrays, geometry, tolerance):
    """Each error is small relative to the absolute sum of that element's own terms."""
    results = zip(run_winograd(arrays, geometry), run_reference(arrays, geometry), strict=True)
    scales = run_reference([np.abs(array) for array in arrays], geometry)
    for (actual, expected), scale in zip(results, scales, strict=True):
        assert np.max(np.abs(actual - expected) / (scale + 1e-30)) <= tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 1e-14)])
@settings(max_examples=20)
@given(
    data=st.data(),
    width=st.sampled_from([3, 5]),
    counts=st.tuples(st.integers(1, 7), channel_counts, channel_counts),
    size=st.tuples(st.integers(5, 19), st.integers(5, 19)),
    padding=st.tuples(axis_paddings, axis_paddings),
)
def test_matches_the_reference(dtype, tolerance, data, width, counts, size, padding):
    geometry = create_geometry(padding)
    rng = np.random.default_rng(0)
    arrays = [
        data.draw(strided_copies(rng.normal(size=shape).astype(dtype)))
        for shape in get_shapes(*counts, size, width, geometry)
    ]
    assert_close_in_max_norm(run_winograd(arrays, geometry), arrays, geometry, tolerance)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
def test_fallback_is_decided_at_each_replay(value):
    geometry = create_geometry(((0, 0), (0, 0)))
    shapes = get_shapes(16, 64, 64, (14, 14), 5, geometry)
    assert convolution._is_winograd_cheaper(shapes[1], shapes[3], geometry, 4)
    x, weight, bias, gradient = arrays = create_arrays(shapes)
    model = nn.Sequential(nn.SpatialConvolution(64, 64, 5, 5))
    model[0].weight[...] = weight
    model[0].bias[...] = bias
    for element in (1.0, 1.0, value, 1.0):
        x[1, 2, 3, 4] = gradient[5, 6, 7, 8] = element
        model.zeroGradParameters()
        results = model.forward(x), model.backward(x, gradient), 0.5 * model[0].gradWeight
        assert_close_in_max_norm(results, arrays, geometry, 5e-6)
        assert_close_in_max_norm(run_passes(*arrays, geometry), arrays, geometry, 5e-6)


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("value", [-9999.0, 1e20])
@pytest.mark.parametrize(
    ("array_index", "element"),
    [
        (0, np.s_[0, :, 6, 7]),
        (0, np.s_[1, 19, 0, 0]),
        (0, np.s_[:, :, 13, 12]),
        (1, np.s_[3, 4, 0, 1]),
        (1, np.s_[:, :, 2, 2]),
        (3, np.s_[0, :, 5, 4]),
        (3, np.s_[2, 7, 0, 0]),
    ],
)
def test_large_value_affects_only_the_sums_that_contain_it(array_index, element, value, width):
    geometry = create_geometry(((1, 2), (2, 0)))
    arrays = create_arrays(get_shapes(3, 20, 24, (14, 13), width, geometry))
    x, weight, _, gradient = arrays
    weight += np.sign(weight)  # so that the large value dominates each sum that contains it
    x[x < 0] = 0
    gradient[gradient < 0] = 0
    arrays[array_index][element] = value
    assert_close_elementwise(arrays, geometry, {3: 2e-5, 5: 6e-5}[width])


def test_masked_fill_values_do_not_affect_the_weight_gradient():
    geometry = create_geometry(((0, 0), (0, 0)))
    x, _, _, gradient = arrays = create_arrays(get_shapes(2, 16, 16, (14, 14), 3, geometry))
    x[:, :, 5:] = 1e20
    gradient[:, :, 3:] = 0
    assert_close_elementwise(arrays, geometry, 2e-5)


@settings(max_examples=20)
@given(st.sampled_from([3, 5]), st.tuples(axis_paddings, axis_paddings), st.integers(0, 99))
def test_window_of_zeros_gives_exactly_the_bias(width, padding, seed):
    geometry = create_geometry(padding)
    arrays = create_arrays(get_shapes(2, 20, 70, (13, 10), width, geometry))
    x, weight, bias, gradient = arrays
    rng = np.random.default_rng(seed)
    for image in (x, gradient):
        image *= rng.random(image[:, :1].shape) < 0.05
    bias[::2] = 0
    output, input_gradient, _ = results = run_winograd(arrays, geometry)
    scales = run_reference([abs(x), abs(weight), 0 * bias, abs(gradient)], geometry)
    assert (output == bias[:, None, None])[scales[0] == 0].all()
    assert not input_gradient[scales[1] == 0].any()
    assert_close_in_max_norm(results, arrays, geometry, 5e-6)


def test_relu_passes_no_gradient_through_a_window_of_zeros():
    nn.manualSeed(0)
    model = nn.init.he(nn.Sequential(nn.SpatialConvolution(32, 32, 3, 3), nn.ReLU()))
    (x,) = create_arrays([(4, 32, 18, 18)])
    x[:, :, 6:] = 0
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (2, 3))
    preactivations = np.einsum("ncijuv,fcuv->nfij", windows, model[0].weight, optimize=True)
    model.backward(x, np.ones_like(model.forward(x)))
    np.testing.assert_array_equal(model[0].gradBias, (preactivations > 0).sum((0, 2, 3)))


@pytest.mark.parametrize("width", [3, 5])
def test_sparse_activations_and_uneven_sample_gradients_need_no_fallback(width):
    geometry = create_geometry(((1, 1), (1, 1)))
    x, weight, bias, gradient = create_arrays(get_shapes(8, 16, 16, (12, 12), width, geometry))
    x[x < 1] = 0
    x[:, :, :4] = 0
    gradient *= np.random.default_rng(1).random(gradient.shape) < 0.125
    gradient *= np.logspace(0, -12, 8)[:, None, None, None]
    weight[:8] *= 1e-20
    out = to_channels_last(np.empty_like(gradient))
    assert np.isfinite(winograd.convolve(out, x, weight, bias, geometry))
    assert np.isfinite(winograd.compute_weight_gradient(x, gradient, geometry, width)[1])


@pytest.mark.parametrize("shape", [(1, 80, 9, 9), (3, 72, 25, 22)])
def test_large_filters_are_divided_among_threads_by_point(shape, monkeypatch):
    monkeypatch.setattr(winograd, "get_thread_count", lambda: 4)
    random = np.random.default_rng(0)
    x, weight = random.normal(size=shape), random.normal(size=(130, shape[1], 3, 3))
    geometry = kernels.ConvolutionGeometry((1, 1), ((1, 1), (1, 1)), (1, 1))
    with portable():
        expected = kernels.convolve(x, weight, None, geometry)
        expected_gradient = np.zeros_like(weight)
        kernels.accumulate_weight_gradient(expected_gradient, x, expected, geometry)
    out = to_channels_last(np.empty_like(expected))
    assert np.isfinite(winograd.convolve(out, x, weight, None, geometry))
    np.testing.assert_allclose(out, expected, atol=1e-11)
    gradient, _ = winograd.compute_weight_gradient(x, out, geometry, 3)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-8)
