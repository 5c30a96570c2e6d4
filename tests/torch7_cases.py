"""Reading the numbers that Torch7 computed (tests/reference/*.h5), and comparing with them."""

from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest

from optim.runtime.arrays import to_host

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"

# Allowed error by dtype name, for one forward and backward pass and for a run of updates.
STEP_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}
TRAJECTORY_TOLERANCE = {"float32": 5e-3, "float64": 1e-6}

# layers/normalization/test_layer_normalization.py reproduces Torch7's values for these.
TORCH7_BUG_CASES = {"LayerNormalization.1", "LayerNormalization.2"}

# From August 2017, torch/nn used the running statistics for a training batch of one image.
# torch/distro, cudnn.torch, MatConvNet and PyTorch use the image's own, and so does nnmod.
WITHDRAWN_CASES = {"SpatialBatchNormalization.5"}


@cache
def load_cases(filename):
    """Name -> case, as nested dicts, lists and read-only arrays. See `copy_as_dtype`."""
    with h5py.File(REFERENCE_DIRECTORY / filename) as file:
        return _read_group(file)


def get_case_parameters(filename, marker):
    """The cases that have the key `marker`, for `parametrize`."""
    expected_failure = pytest.mark.xfail(
        reason="Torch7 subtracts other samples' means", strict=True
    )
    return [
        pytest.param(case, id=name, marks=[expected_failure] if name in TORCH7_BUG_CASES else [])
        for name, case in load_cases(filename).items()
        if marker in case and name not in WITHDRAWN_CASES
    ]


def _read_group(group):
    content = {name: _read_attribute(value) for name, value in group.attrs.items()}
    for name, member in group.items():
        if isinstance(member, h5py.Group):
            content[name] = _read_group(member)
        else:
            content[name] = np.asarray(member)
            content[name].flags.writeable = False
    if "length" in content:
        return [content.get(str(index)) for index in range(content["length"])]
    return content


def _read_attribute(value):
    value = np.asarray(value).item()
    return value.decode() if isinstance(value, bytes) else value


def copy_as_dtype(value, dtype):
    """A writable deep copy of nested dicts, lists and arrays, with float arrays in `dtype`."""
    match value:
        case dict():
            return {name: copy_as_dtype(item, dtype) for name, item in value.items()}
        case list():
            return [copy_as_dtype(item, dtype) for item in value]
        case np.ndarray():
            return np.array(value, dtype if np.issubdtype(value.dtype, np.floating) else None)
    return value


def assert_close(actual, expected, tolerance, dtype=None):
    """Assert max|actual - expected| <= tolerance * max(1, max|expected|), through nested lists.

    NaN fails. An `expected` of None means that Torch7 gave no value. With `dtype`, float arrays
    must also have that type.
    """
    if expected is None:
        return
    is_table = isinstance(actual, list | tuple)
    assert actual is not None and is_table == isinstance(expected, list), (
        f"unexpected {type(actual).__name__}"
    )
    if is_table:
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item, tolerance, dtype)
        return
    actual = np.asarray(to_host(actual))
    expected = np.asarray(expected)
    if dtype is not None and expected.ndim > 0 and np.issubdtype(expected.dtype, np.floating):
        assert actual.dtype == dtype, f"dtype {actual.dtype}, expected {dtype}"
    if actual.ndim == 0 and expected.shape == (1,):  # Torch7's smallest tensor is a vector of one
        expected = expected[0]
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    limit = tolerance * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=limit, equal_nan=False)
