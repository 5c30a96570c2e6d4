"""Comparing a function on the device, with random strides, to the reference backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnmod.trees import iter_leaves, map_arrays
from optim.runtime import portable, to_host

both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def upload_with_random_strides(cupy, values, random):
    """`values` on the device, with its axes in any order, some reversed and some with gaps."""
    order = random.permutation(values.ndim)
    steps = random.choice([1, 1, 1, 1, 2, -1], values.ndim).tolist()
    storage_shape = [
        values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)
    ]
    block = cupy.full(storage_shape, np.nan if values.dtype.kind == "f" else 0, values.dtype)
    view = block[(..., *(slice(None, None, step) for step in steps))]
    view = view.transpose(np.argsort(order).tolist())
    view[...] = cupy.asarray(values)
    return view


def compare_devices(cupy, function, arrays, random, tolerance=None):
    """`function` has the same results, and the same effect on its arguments, on both devices."""
    device_arrays = [upload_with_random_strides(cupy, array, random) for array in arrays]
    actual = map_arrays(to_host, [function(*device_arrays), device_arrays])
    with portable():
        expected = [function(*arrays), arrays]
    tolerance = tolerance or (2e-5 if arrays[0].dtype == np.float32 else 1e-12)
    for actual_leaf, expected_leaf in zip(iter_leaves(actual), iter_leaves(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, tolerance, tolerance, strict=True)


def check_with_many_seeds(check_case, example_count=40):
    @settings(max_examples=example_count)
    @given(st.integers(0, 2**32))
    def check_seed(seed):
        check_case(np.random.default_rng(seed))

    check_seed()
