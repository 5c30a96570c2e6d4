"""Kernels for CPUs with narrower vectors than the host's."""

import pytest

from optim.runtime.cpu.target import VECTOR_BYTES

COMPARE_CONVNET_WITH_REFERENCE = """
import numpy as np, nnmod as nn
from nnmod.kernels.cpu import convolution
from optim.runtime import portable

convolution._is_winograd_cheaper = lambda weight_shape, *arguments: weight_shape[2:] == (3, 3)
model = nn.Sequential(nn.SpatialConvolution(3, 21, 3, 3, 1, 1, 1), nn.SpatialMaxPooling(2, 2))
model.add(nn.Tanh()).add(nn.SpatialConvolution(21, 5, 2, 2, 2, 2))
model.add(nn.View(20)).add(nn.Linear(20, 3))
x = np.random.default_rng(0).normal(size=(5, 3, 9, 9))
x[0, :, :5] = 0

def compute_gradients():
    model.zeroGradParameters()
    return np.append(model.backward(x, model.forward(x)), model.getParameters()[1])

actual = compute_gradients()
with portable():
    np.testing.assert_allclose(actual, compute_gradients(), atol=1e-5)
"""


def test_generic_cpu(run_python):
    run_python(COMPARE_CONVNET_WITH_REFERENCE, NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(VECTOR_BYTES < 64, reason="the host either has AVX2 at most, or lacks it")
def test_avx2_cpu(run_python):
    features = "+avx,+avx2,+fma"
    run_python(
        COMPARE_CONVNET_WITH_REFERENCE, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features
    )
