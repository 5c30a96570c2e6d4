"""The preprocessing that a data layer's `transform_param` specifies."""

from collections.abc import Sequence

import numpy as np

from optim.runtime import Shape

from ..kernels.random import generator
from .files import read_blob
from .schema import Message


class Transform:
    """y = scale * (x - mean), then cropped and, with probability 1/2, mirrored.

    The crop is at a random position in training, and at the center otherwise.
    """

    def __init__(self, options: Message, is_training: bool) -> None:
        if options.mean_file and options.mean_value:
            raise ValueError("set mean_file or mean_value, not both")
        if options.force_color and options.force_gray:
            raise ValueError("set force_color or force_gray, not both")
        self._options = options
        self._is_training = is_training
        if options.mean_file:
            mean = read_blob(options.mean_file)
            self._mean = mean.reshape(mean.shape[-3:])
        else:
            self._mean = np.array(options.mean_value or [0], np.float32)[:, None, None]

    def infer_shape(self, image_shape: Shape) -> Shape:
        """The output shape for one image of shape (C, H, W)."""
        channels = image_shape[0]
        if self._options.mean_file and self._mean.shape != image_shape:
            raise ValueError(f"mean_file is {self._mean.shape}, but an image is {image_shape}")
        if len(self._mean) not in (1, channels):
            raise ValueError(f"there are {len(self._mean)} mean values for {channels} channels")
        crop_size = self._options.crop_size
        if crop_size > min(image_shape[1:]):
            raise ValueError(f"crop_size {crop_size} is larger than an image of {image_shape}")
        return (channels, crop_size, crop_size) if crop_size else image_shape

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """The float32 batch of the transformed `images`."""
        shapes = set(map(self.infer_shape, {image.shape for image in images}))
        if len(shapes) > 1:
            raise ValueError(
                f"a batch has images of {sorted(shapes)}; set crop_size, or resize the images"
            )
        if self._options.crop_size or self._options.mirror:
            batch = np.stack([self._crop_and_mirror(image) for image in images])
        else:
            batch = np.array(images, np.float32)
            batch -= self._mean
        batch *= self._options.scale
        return batch

    def _crop_and_mirror(self, image: np.ndarray) -> np.ndarray:
        """Crop, subtract the mean, and mirror, in that order."""
        window = np.s_[:, self._choose_crop(image.shape[1]), self._choose_crop(image.shape[2])]
        image = image[window] - (self._mean[window] if self._options.mean_file else self._mean)
        return image[..., ::-1] if self._options.mirror and generator.integers(2) else image

    def _choose_crop(self, size: int) -> slice:
        length = self._options.crop_size or size
        margin = size - length
        start = generator.integers(margin + 1) if self._is_training else margin // 2
        return slice(start, start + length)
