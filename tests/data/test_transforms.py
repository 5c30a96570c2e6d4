import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nnmod import data
from nnmod.data import (
    ArrayDataset,
    Augmented,
    Normalized,
    Subset,
    meanStd,
)

IMAGES = np.arange(1, 1 + 40 * 2 * 5 * 6).reshape(40, 2, 5, 6)
NUMBERS = np.arange(40)


@pytest.mark.parametrize(
    ("axis", "reduced"), [(1, (0, 2, 3)), (None, None), ((1, 2, 3), 0), (-1, (0, 1, 2))]
)
def test_streaming_mean_and_std_match_numpy(monkeypatch, axis, reduced):
    monkeypatch.setattr(data.batching, "_SCAN_ELEMENT_COUNT", 400)
    inputs = 1e8 + np.random.default_rng(0).normal(size=IMAGES.shape)
    mean, std = meanStd(ArrayDataset(inputs), axis)
    assert_allclose(mean, inputs.mean(reduced, keepdims=True)[0], rtol=1e-14, strict=True)
    assert_allclose(std, inputs.std(reduced, keepdims=True)[0], rtol=1e-10, strict=True)


def test_normalized_uses_per_channel_statistics():
    pixels = np.full((2, 2, 1, 2), 10, np.uint8)
    inputs, _ = Normalized(ArrayDataset(pixels), [20, 4], [5, 2]).getBatch([0])
    assert_array_equal(inputs, np.float32([[[[-2, -2]], [[3, 3]]]]), strict=True)
    table = ArrayDataset([pixels, np.array([[0.1, 1], [0.1, 5]])])
    (first, second), _ = Normalized(table, *meanStd(table)).getBatch([0, 1])
    assert not first.any()
    assert second.tolist() == [[0, -1], [0, 1]]


def test_crops_and_flips_are_uniformly_distributed():
    image = IMAGES[0]
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)])
    windows = [
        padded[:, top : top + 5, left : left + 5][..., ::step]
        for top in range(3)
        for left in range(4)
        for step in (1, -1)
    ]
    dataset = Augmented(ArrayDataset(np.stack([image] * 4800)), 5, pad=1, flip=True)
    inputs, _ = dataset.getBatch(np.arange(4800))
    counts = [(inputs == window).all(axis=(1, 2, 3)).sum() for window in windows]
    assert sum(counts) == 4800
    assert (
        140 < min(counts) <= max(counts) < 260
    )  # the expected count is 200, with a standard deviation of 14


def test_augmentation_depends_only_on_seed_epoch_and_index():
    def read_epoch(groups, epoch, seed=0):
        inner = Augmented(ArrayDataset(IMAGES), (3, 4), flip=True, seed=seed)
        dataset = Subset(Normalized(inner, 0), NUMBERS)
        return np.concatenate([x for x, _ in data.readBatches(dataset, groups, epoch=epoch)])

    expected = read_epoch([NUMBERS], epoch=3)
    assert_array_equal(read_epoch([[7], [], [39, 2, 7]], epoch=3), expected[[7, 39, 2, 7]])
    assert (read_epoch([NUMBERS], epoch=4) != expected).any()
    assert (read_epoch([NUMBERS], epoch=3, seed=1) != expected).any()


def test_targets_get_the_same_transform_and_source_is_unchanged():
    source = ArrayDataset([IMAGES.copy(), NUMBERS], IMAGES[:, 0])
    for crop in (None, 3):
        (images, numbers), masks = Augmented(source, crop, flip=True, targets=True).getBatch(
            NUMBERS
        )
        assert_array_equal(images[:, 0], masks)
        assert_array_equal(numbers, NUMBERS)
    assert_array_equal(source.inputs[0], IMAGES)


def test_center_crop():
    inputs, _ = data.CenterCropped(ArrayDataset(IMAGES), (3, 2)).getBatch([4])
    assert_array_equal(inputs, IMAGES[4:5, :, 1:4, 2:4])
