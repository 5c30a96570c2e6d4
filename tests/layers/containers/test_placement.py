"""DontCast."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3))


def test_dont_cast_keeps_dtype_when_model_is_cast():
    inner = nn.Linear(3, 3)
    model = nn.Sequential(nn.Linear(3, 3), nn.DontCast(inner, True)).double()
    assert (model[0].weight.dtype, inner.weight.dtype) == (np.float64, np.float32)
    assert (model.forward(X).dtype, inner.output.dtype) == (np.float64, np.float32)
    assert model.backward(X, X).dtype == np.float64
    with pytest.raises(TypeError, match="cannot share a flat vector"):
        model.getParameters()


@pytest.mark.parametrize(("castout", "dtype"), [(True, np.float32), (False, np.float64)])
def test_dont_cast_converts_output_with_castout(castout, dtype):
    model = nn.Sequential(nn.Tanh(), nn.DontCast(nn.Tanh(), True, castout, np.float64))
    for _ in ("traced", "replayed"):
        assert (model.forward(X).dtype, model[0].output.dtype) == (dtype, np.float32)


@pytest.mark.gpu
def test_dont_cast_keeps_its_module_on_the_cpu():
    model = nn.Sequential(nn.Tanh(), nn.DontCast(nn.Linear(3, 3), True), nn.Tanh())
    expected = model.forward(X), model.backward(X, X)
    model.cuda()
    assert_allclose([model.forward(X).get(), model.backward(X, X).get()], expected, atol=1e-5)
    assert isinstance(model[1][0].weight, np.ndarray)
