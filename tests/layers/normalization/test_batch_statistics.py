import numpy as np
import pytest

import nnmod as nn


@pytest.mark.parametrize("size", [(3, 3), (9, 9), (1, 70), (33, 2)])
def test_statistics_of_images_with_large_and_distinct_offsets(size):
    random = np.random.default_rng(0)
    offsets = 1e4 + random.normal(size=(5, 2, 1, 1))
    x = (offsets + random.normal(size=(5, 2, *size))).astype(np.float32)
    layer = nn.SpatialBatchNormalization(2, momentum=1.0)
    layer.forward(x)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(layer.running_mean, exact.mean((0, 2, 3)), rtol=3e-7)
    np.testing.assert_allclose(layer.running_var, exact.var((0, 2, 3), ddof=1), rtol=1e-3)
