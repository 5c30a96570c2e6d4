"""Max, Min and Normalize at ties and extreme values."""

import numpy as np
import pytest

import nnmod as nn


@pytest.mark.parametrize("layer_class, sign", [(nn.Max, 1), (nn.Min, -1)])
def test_extremum_selects_first_tie_and_propagates_nan(layer_class, sign):
    x = sign * np.array([[1, 3, 3], [-np.inf] * 3, [9, np.nan, np.nan]])
    module = layer_class(1)
    np.testing.assert_array_equal(module.forward(x), sign * np.array([3, -np.inf, np.nan]))
    assert module.backward(x, np.array([1, 2, 3])).tolist() == [[0, 1, 0], [2, 0, 0], [0, 3, 0]]


@pytest.mark.parametrize("p", [0.1, 1, 2, 10, np.inf])
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e25])
def test_normalize_neither_overflows_nor_divides_by_zero(p, size):
    x = size * np.array([3.0, 0, -4])
    module = nn.Normalize(p)
    norm = abs(x).max() + 1e-10 if p == np.inf else ((abs(x) ** p).sum() + 1e-10) ** (1 / p)
    np.testing.assert_allclose(module.forward(x), x / norm, rtol=1e-4)
    assert np.isfinite(module.backward(x, np.ones(3))).all()
