"""The channels-last depthwise kernels, against the reference backend."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nnmod import kernels
from optim.runtime import portable

# An axis is its size beyond the minimum, kernel size, stride, dilation and two paddings.
AXES = st.tuples(
    *(st.integers(*limits) for limits in [(0, 6), (1, 4), (1, 3), (1, 2), (0, 3), (0, 3)])
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(AXES, min_size=1, max_size=3), st.sampled_from([8, 19, 32, 70]), st.integers(1, 3))
def test_output_and_gradients_match_the_reference(axes, channel_count, batch_size):
    random = np.random.default_rng(0)
    extra, kernel_size, stride, dilation, before, after = zip(*axes, strict=True)
    size = tuple(e + d * (k - 1) + 1 for e, d, k in zip(extra, dilation, kernel_size, strict=True))
    padding = tuple(zip(before, after, strict=True))
    geometry = kernels.ConvolutionGeometry(stride, padding, dilation, channel_count)
    x = np.moveaxis(random.normal(size=(batch_size, *size, channel_count)), -1, 1)
    weight = random.normal(size=(channel_count, 1, *kernel_size))
    bias = random.normal(size=channel_count)

    def compute_results():
        y = kernels.convolve(x, weight, bias, geometry)
        gradient = np.moveaxis(np.ascontiguousarray(np.moveaxis(np.cos(y), 1, -1)), -1, 1)
        grad_weight = np.ones_like(weight)
        kernels.accumulate_weight_gradient(grad_weight, x, gradient, geometry, 0.5)
        return y, kernels.convolve_transposed(gradient, weight, geometry, size), grad_weight

    with portable():
        expected = compute_results()
    for pair in zip(compute_results(), expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-11)
