"""FFDNet's layers, registered layer types, and reading a network as plain data."""

import numpy as np
import pytest
from mat_files import save_version73

import nnmod as nn
from nnmod.formats import matconvnet
from nnmod.formats.matconvnet.converters import CONVERTERS, INPUT_COUNTS
from optim.runtime import portable

random = np.random.default_rng(0)


@pytest.fixture
def load(tmp_path):
    def load_layers(*layers, **options):
        save_version73(tmp_path / "net.mat", {"net": {"layers": list(layers)}})
        return nn.load(tmp_path / "net.mat", **options)

    with portable():
        yield load_layers


def create_subpixel(scale):
    return {"type": "SubP", "scale": np.array([[scale]], float)}


def test_subpixel_rows_vary_fastest(load):
    x = random.normal(size=(2, 2, 6, 9))
    blocks = [x[:, c, row::3, column::3] for c in (0, 1) for column in range(3) for row in range(3)]
    expected = np.stack(blocks, 1)
    np.testing.assert_allclose(load(create_subpixel(1 / 3)).forward(x), expected, 1e-6)
    np.testing.assert_allclose(load(create_subpixel(3)).forward(expected), x, 1e-6)


@pytest.mark.parametrize("scale", [0, -2, 1.5, 0.4])
def test_fractional_subpixel_scale_is_rejected(load, scale):
    with pytest.raises(ValueError, match="scale must be an integer or its reciprocal"):
        load(create_subpixel(scale))


def test_ffdnet_takes_the_noise_level_as_a_second_input(load):
    filters = np.vstack([np.eye(4), np.ones(4)]).astype("f")[None, None]  # adds the fifth channel
    convolution = {"type": "conv", "weights": [filters]}
    layers = create_subpixel(0.5), {"type": "concat"}, convolution, create_subpixel(2)
    model = load(*layers, {"type": "loss"})
    x = random.normal(size=(2, 1, 4, 6))
    sigmas = np.array([[10.0], [20.0]])
    assert model.inputNames == ["input", "sigmas"]
    np.testing.assert_allclose(model.forward([x, sigmas]), x + sigmas[..., None, None], 1e-6)


def test_registered_type_loads_and_raw_needs_none(load, monkeypatch):
    gains = np.array([[[2, 3]]], "f")
    layer = {"type": "Gain", "name": "first", "weights": [gains]}
    np.testing.assert_equal(load(layer, raw=True)["net"]["layers"][0]["weights"][0], gains)
    with pytest.raises(ValueError, match=r"Gain \(first\).*matconvnet.register"):
        load(layer)
    for table in (CONVERTERS, INPUT_COUNTS):
        monkeypatch.setitem(table, "gain", None)  # so that it is removed afterwards

    @matconvnet.register("dagnn.Gain")
    def convert_gain(stored):
        module = nn.CMul(stored.weights[0].shape)
        module.weight[...] = stored.weights[0]
        return module

    model = load(layer)
    assert model[0].name == "first"
    np.testing.assert_equal(model.forward(np.ones((1, 2, 1, 1))).ravel(), [2, 3])
