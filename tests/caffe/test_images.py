"""Preprocessing an image for a Caffe model."""

import numpy as np
import pytest
from PIL import Image

from nnmod import caffe

PIXELS = np.array([[[0, 10, 20], [40, 50, 60]]], np.uint8)  # one row of two RGB pixels


def test_image_is_resized_reordered_and_normalized():
    Image.fromarray(PIXELS).save("image.png")
    expected = np.array([[[[20, 30, 50, 60]], [[10, 20, 40, 50]], [[0, 10, 30, 40]]]], np.float32)
    expected = 0.5 * (expected - np.float32([1, 2, 3])[:, None, None])
    for image in ("image.png", Image.fromarray(PIXELS), PIXELS):
        actual = caffe.prepare_image(image, (1, 4), mean=(1, 2, 3), scale=0.5)
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert caffe.prepare_image(PIXELS[..., 0]).tolist() == [[[[0, 40]]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PIXELS / 255,), "must be uint8"),
        ((PIXELS, 300), "a height and a width, got 300"),
        ((PIXELS, (0, 3)), "size"),
        ((PIXELS, None, (1, 2)), r"mean must be .* got \(2,\)"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        caffe.prepare_image(*arguments)
