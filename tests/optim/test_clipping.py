"""optim.clipped."""

import numpy as np
import pytest

import optim


@pytest.mark.parametrize(
    ("gradient", "limits", "expected"),
    [
        ([3, -4], {"maxNorm": 1}, [0.6, -0.8]),
        ([3, -4], {"maxNorm": 6}, [3, -4]),
        ([0, 0], {"maxNorm": 1}, [0, 0]),
        ([3e30, -4e30], {"maxNorm": 1}, [0.6, -0.8]),
        ([3, -40], {"maxValue": 4}, [3, -4]),
        ([3, -np.inf], {"maxValue": 4, "maxNorm": 2.5}, [1.5, -2]),
        ([3, -4], {"maxNorm": 2, "learningRates": [1, 0]}, [2, 0]),
    ],
)
def test_clipped_gradient_matches_hand_calculation(gradient, limits, expected):
    original = np.array(gradient, np.float32)
    loss, actual = optim.clipped(lambda x: (7.0, original), **limits)(np.zeros(2, np.float32))
    assert (loss, actual.dtype) == (7, np.float32)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_array_equal(original, np.float32(gradient))


def test_invalid_limits_raise_at_construction():
    with pytest.raises(ValueError, match="give maxNorm"):
        optim.clipped(lambda x: (0.0, x))
    with pytest.raises(ValueError, match="maxNorm must be a number above 0"):
        optim.clipped(lambda x: (0.0, x), -1)
