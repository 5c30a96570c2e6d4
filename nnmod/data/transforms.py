"""Normalization, cropping and flipping, as datasets that wrap another."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from optim.array_like import convert_array_like
from optim.runtime import Array, namespace, to_host
from optim.validation import require_integer

from ..trees import ArrayTree, is_table, iter_leaves, map_arrays
from .batching import scan_dataset
from .datasets import Batch, TreeLike, read_batch, validate_indices
from .sources import DatasetWrapper, Source


class MomentAccumulator:
    """The running mean and standard deviation of batches, for each index of `axis`."""

    def __init__(self, first_batch: Array, axis: int | Sequence[int] | None) -> None:
        rank = first_batch.ndim
        retained_axes = () if axis is None else normalize_axis_tuple(axis, rank, "axis")
        if 0 in retained_axes:
            raise ValueError(
                f"axis must not include the sample axis 0, got {axis}; "
                "use axis=None for one mean of all elements"
            )
        self.reduced_axes = tuple(index for index in range(rank) if index not in retained_axes)
        # Subtracting the first batch's median keeps the sums precise for values far from zero, and
        # makes the standard deviation of a constant exactly 0.
        values = to_host(first_batch).astype(np.float64)
        self.shift = np.median(values, self.reduced_axes, keepdims=True)
        self.count = 0
        self.sum = np.zeros_like(self.shift)
        self.sum_of_squares = np.zeros_like(self.shift)

    def add_batch(self, batch: Array) -> None:
        values = to_host(batch) - self.shift
        self.count += values.size // self.shift.size
        self.sum += values.sum(self.reduced_axes, keepdims=True)
        self.sum_of_squares += np.square(values, out=values).sum(self.reduced_axes, keepdims=True)

    def compute_mean(self) -> np.ndarray:
        return (self.shift + self.sum / self.count)[0]

    def compute_std(self) -> np.ndarray:
        variance = self.sum_of_squares / self.count - (self.sum / self.count) ** 2
        return np.sqrt(np.maximum(variance, 0))[0]


def meanStd(dataset: Source, axis: int | Sequence[int] | None = 1) -> tuple[ArrayTree, ArrayTree]:
    """The inputs' mean and standard deviation for each index of `axis`, in one streaming pass.

    For inputs (N, C, H, W) both are (C, 1, 1); axis=(1, 2, 3) gives the mean image, and None one
    value. A table of inputs gives two lists.
    """
    accumulators = None
    with np.errstate(invalid="ignore"):
        for inputs, _ in scan_dataset(dataset):
            if accumulators is None:
                accumulators = map_arrays(lambda array: MomentAccumulator(array, axis), inputs)
            map_arrays(MomentAccumulator.add_batch, accumulators, inputs)
        mean = map_arrays(MomentAccumulator.compute_mean, accumulators)
        std = map_arrays(MomentAccumulator.compute_std, accumulators)
    if not all(np.isfinite(values).all() for values in iter_leaves(std)):
        raise ValueError(
            "the inputs contain NaN or infinity; inspect(dataset) reports the first such sample"
        )
    return mean, std


class Normalized(DatasetWrapper):
    """inputs -> (inputs - mean) / std, in float32 unless the inputs are float64.

    `mean` and `std` are numbers, one value per channel of (N, C, H, W), or arrays with the axes of
    a sample, as from `meanStd`; for a table, lists of those. A `std` of 0 is replaced by 1.
    """

    def __init__(self, dataset: Source, mean: TreeLike, std: TreeLike = 1.0) -> None:
        super().__init__(dataset)
        inputs, _ = read_batch(self.dataset, np.arange(min(len(self), 1)))
        self.mean = _align_statistic(mean, inputs, "mean")
        self.std = map_arrays(
            lambda values: np.where(values == 0, 1, values), _align_statistic(std, inputs, "std")
        )

    def getBatch(self, indices: ArrayLike) -> Batch:
        inputs, targets = read_batch(self.dataset, validate_indices(indices, len(self)))
        return map_arrays(_normalize_array, inputs, self.mean, self.std), targets


def _align_statistic(values: object, inputs: ArrayTree, name: str) -> ArrayTree:
    """`values` as a tree like `inputs`, of arrays that broadcast against its samples."""
    if is_table(inputs):
        entries = [values] * len(inputs) if np.isscalar(values) else values
        if not is_table(entries) or len(entries) != len(inputs):
            raise ValueError(
                f"Normalized: {name} needs an entry for each of {len(inputs)} inputs, got {values}"
            )
        return [_align_statistic(*pair, name) for pair in zip(entries, inputs, strict=True)]
    original = to_host(convert_array_like(values)).astype(np.float64)
    sample_shape = inputs.shape[1:]
    sample_rank = len(sample_shape)
    array = original
    if array.size == 1 or (array.ndim == 1 and sample_rank >= 3):
        array = array.reshape((-1, *[1] * sample_rank)[:sample_rank])
    if array.ndim != sample_rank or any(
        size not in (1, expected) for size, expected in zip(array.shape, sample_shape, strict=True)
    ):
        raise ValueError(
            f"Normalized: {name} of shape {original.shape} does not fit samples of shape "
            f"{sample_shape}; it needs the same axes, each of that size or 1"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"Normalized: {name} contains NaN or infinity")
    return array


def _normalize_array(inputs: Array, mean: np.ndarray, std: np.ndarray) -> Array:
    xp = namespace(inputs)
    dtype = np.float64 if inputs.dtype == np.float64 else np.float32
    result = xp.subtract(inputs, xp.asarray(mean, dtype), dtype=dtype)
    result /= xp.asarray(std, dtype)
    return result


class CenterCropped(DatasetWrapper):
    """The central `crop` (a size, or height and width) of images (N, ..., H, W).

    Every input with at least three axes is cropped, and with `targets` every such target too.
    """

    def __init__(
        self, dataset: Source, crop: int | Sequence[int] | None, *, targets: bool = False
    ) -> None:
        super().__init__(dataset)
        self.crop = None if crop is None else _validate_crop(crop)
        self.transformsTargets = targets
        self.pad = 0

    def getBatch(self, indices: ArrayLike) -> Batch:
        rows = validate_indices(indices, len(self))
        inputs, targets = read_batch(self.dataset, rows)
        trees = [inputs, targets] if self.transformsTargets else [inputs]
        image_size = self._get_image_size(trees)
        crop = self.crop or image_size
        max_offsets = np.add(image_size, 2 * self.pad) - crop
        if max_offsets.min() < 0:
            raise ValueError(f"crop {crop} does not fit images of {image_size} with pad {self.pad}")
        offsets, flips = self._choose_windows(rows, max_offsets)
        cropped = map_arrays(lambda x: _crop_images(x, crop, self.pad, offsets, flips), trees)
        return cropped[0], cropped[1] if self.transformsTargets else targets

    def _get_image_size(self, trees: Sequence[ArrayTree | None]) -> Sequence[int]:
        """The common (height, width). Each tree must contain at least one batch of images."""
        sizes = [{x.shape[-2:] for x in iter_leaves(tree) if x.ndim >= 3} for tree in trees]
        if not all(sizes) or len(set.union(*sizes)) != 1:
            raise ValueError(
                f"{type(self).__name__} needs images (N, ..., H, W) of one size, got "
                f"{[array.shape for array in iter_leaves(trees)]}"
            )
        return sizes[0].pop()

    def _choose_windows(
        self, rows: np.ndarray, max_offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's (top, left) offset, and whether it is flipped."""
        return np.tile(max_offsets // 2, (len(rows), 1)), np.zeros(len(rows), bool)


class Augmented(CenterCropped):
    """Images padded with `pad` zeros per side, randomly cropped to `crop`, and optionally flipped.

    `crop` defaults to the image size. With `flip`, each sample is flipped horizontally with
    probability 1/2. A sample's transform depends only on `seed`, the epoch and its index.
    """

    def __init__(
        self,
        dataset: Source,
        crop: int | Sequence[int] | None = None,
        *,
        pad: int = 0,
        flip: bool = False,
        seed: int = 0,
        targets: bool = False,
    ) -> None:
        super().__init__(dataset, crop, targets=targets)
        self.pad = require_integer("pad", pad, minimum=0)
        self.flip = flip
        self.seed = require_integer("seed", seed, minimum=0)
        self.epoch = 0

    def setEpoch(self, epoch: int) -> None:
        self.epoch = require_integer("epoch", epoch, minimum=0)
        super().setEpoch(epoch)

    def _choose_windows(
        self, rows: np.ndarray, max_offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        keys = np.random.SeedSequence([self.seed, self.epoch]).generate_state(3, np.uint64)
        random_bits = _compute_splitmix64(keys, rows[:, None].astype(np.uint64))
        offsets = random_bits[:, :2] % (max_offsets + 1).astype(np.uint64)
        flips = (random_bits[:, 2] % 2 == 1) & bool(self.flip)
        return offsets.astype(np.int64), flips


def _validate_crop(crop: int | Sequence[int]) -> list[int]:
    sizes = np.ravel(crop).tolist() if np.ndim(crop) else [crop, crop]
    if len(sizes) != 2:
        raise ValueError(f"crop must be a size or (height, width), got {crop}")
    return [require_integer("crop", size) for size in sizes]


def _compute_splitmix64(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Output number `counter` of the SplitMix64 stream `key` (Steele, Lea and Flood, 2014)."""
    bits = key + counter * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _crop_images(
    images: Array, crop: Sequence[int], pad: int, offsets: np.ndarray, flips: np.ndarray
) -> Array:
    """Pad, crop and flip each sample. An array with fewer than three axes is returned as is."""
    if images.ndim < 3:
        return images
    xp = namespace(images)
    if pad:
        images = xp.pad(images, [(0, 0)] * (images.ndim - 2) + [(pad, pad)] * 2)
    windows = xp.lib.stride_tricks.sliding_window_view(images, tuple(crop), axis=(-2, -1))
    top, left = xp.asarray(offsets.T)
    cropped = windows[xp.arange(len(images)), ..., top, left, :, :]
    flips = xp.asarray(flips)
    cropped[flips] = cropped[flips][..., ::-1]
    return cropped
