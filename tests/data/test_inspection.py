import matplotlib.image
import numpy as np
import pytest
from sklearn.datasets import load_sample_image

from nnmod.data import inspect, loadImages


@pytest.fixture(scope="module")
def digits():
    train = loadImages("digits")[0]
    return train.inputs, train.targets


@pytest.fixture(scope="module")
def photos():
    """Patches of a photograph, as (N, H, W, C)."""
    patches = load_sample_image("china.jpg")[:416:2, :640:2][:192].reshape(8, 24, 10, 32, 3)
    return patches.swapaxes(1, 2).reshape(80, 24, 32, 3)


def get_warnings(inputs, targets=None):
    return " | ".join(inspect((inputs, targets), verbose=False).warnings)


def test_summary_is_printed(capsys):
    report = inspect((np.float32([[0, 2], [4, 2], [2, 2]]), np.float32([[2], [0], [2]])))
    assert capsys.readouterr().out.splitlines() == [
        "3 samples",
        "inputs: float32 (3, 2), from 0 to 4, mean 2, std 1.155",
        "targets: float32 (3, 1), from 0 to 2, mean 1.333, std 0.9428",
        "  label counts  0: 1, 2: 2",
    ]
    assert report.labelCounts == {0: 1, 2: 2}


def test_valid_data_gives_no_warning(digits, photos):
    inputs, targets = digits
    assert not get_warnings(inputs, targets)
    assert not get_warnings(inputs.swapaxes(2, 3), np.linspace(1, 2, len(inputs)))
    assert not get_warnings(inputs > 0.5, targets > 4)
    assert not get_warnings(photos.transpose(0, 3, 1, 2))
    noise = np.random.default_rng(0).normal(0, 40, photos.shape)
    assert not get_warnings((photos + noise).transpose(0, 3, 1, 2))
    assert not get_warnings(np.random.default_rng(0).normal(size=(50, 20, 8)))


def test_warns_of_one_based_labels(digits):
    assert "start at 1" in get_warnings(digits[0], digits[1] + 1.0)


def test_warns_of_constant_and_non_finite_values(digits):
    inputs, targets = digits
    assert "inputs are constant" in get_warnings(0 * inputs, targets)
    assert "inputs[1] are constant" in get_warnings([inputs, inputs[0 * targets]], targets)
    assert "targets are constant" in get_warnings(inputs, 0 * targets)
    corrupted = inputs.copy()
    corrupted[[17, 900], 0, 0, 0] = np.nan, np.inf
    assert "2 of 1437 samples (first in sample 17)" in get_warnings(corrupted, targets)
    assert "1437 of 1437" in get_warnings(inputs * np.nan, targets)


def test_warns_of_wrong_reshapes(digits, photos):
    inputs, targets = digits
    for order in (np.arange(len(targets)), np.argsort(targets)):
        across_samples = inputs[order].reshape(-1, 64).T.reshape(inputs.shape)
        assert "scrambled" in get_warnings(across_samples, targets)
    assert "offset of 96" in get_warnings(photos.reshape(-1, 3, 24, 32))
    assert "offset of 32" in get_warnings(photos.transpose(0, 3, 1, 2).reshape(-1, 3, 32, 24))
    assert "(H, W, C)" in get_warnings(photos)


def test_warns_of_scrambled_samples_sorted_by_class():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(10, 256)).repeat(100, axis=0) + rng.normal(size=(1000, 256))
    assert "scrambled" in get_warnings(samples.T.reshape(-1, 1, 16, 16))


def test_image_grid_is_plotted_and_saved(tmp_path, digits, photos):
    report = inspect((digits[0][:3], digits[1][:3]), tmp_path / "grid.png")
    assert matplotlib.image.imread(tmp_path / "grid.png").std() > 0
    images_by_label = {
        int(axes.get_title()): axes.images[0].get_array() for axes in report.figure.axes
    }
    np.testing.assert_allclose(images_by_label[digits[1][0]], digits[0][0, 0])
    color_report = inspect((photos[:1].transpose(0, 3, 1, 2), None), picture=True)
    assert color_report.figure.axes[0].images[0].get_array().shape == (24, 32, 3)
    with pytest.raises(ValueError, match="picture needs"):
        inspect((np.eye(3), None), picture=True)
