"""Layers that permute, repeat or copy elements."""

import numpy as np

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3, 4))


def test_copy_casts_unless_the_model_was_cast():
    def output_type(module):
        return module.forward(X).dtype.name

    assert output_type(nn.Copy(None, "torch.DoubleTensor")) == "float64"
    assert output_type(nn.Copy(None, np.float64).float()) == "float32"
    assert output_type(nn.Copy(None, np.float64, dontCast=True).float()) == "float64"
    model = nn.Sequential(nn.Copy("torch.FloatTensor", "torch.LongTensor"))
    for value in (1, 2):
        assert model.forward(np.array([value + 0.5])).tolist() == [value]
    assert model.backward(np.array([2.5]), np.ones(1)).dtype == np.float32
