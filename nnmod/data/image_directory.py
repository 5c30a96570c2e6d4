"""A dataset of image files, with a subdirectory for each class."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from optim.extras import require
from optim.files import PathLike
from optim.validation import require_integer

from .datasets import Batch, format_dataset, validate_indices
from .image_files import read_image

_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


class ImageDirectory:
    """The images root/class/file, read on demand as float32 (C, H, W) from 0 to 1, and labels.

    `size` is a side or (height, width). With resize="crop" an image is scaled until it covers that
    size and its center is taken; "stretch" changes its aspect ratio. Without `size`, the images of
    a batch must have one size. `channels` is 3 for RGB or 1 for grayscale.

    `classes` are the names of the subdirectories in sorted order. Pass those of the training set
    to give another directory the same labels. Without subdirectories there are no targets.
    """

    def __init__(
        self,
        root: PathLike,
        size: int | Sequence[int] | None = None,
        resize: Literal["crop", "stretch"] = "crop",
        channels: int = 3,
        classes: Sequence[str] | None = None,
    ) -> None:
        if resize not in ("crop", "stretch"):
            raise ValueError(f'ImageDirectory: resize must be "crop" or "stretch", got {resize!r}')
        if channels not in (1, 3):
            raise ValueError(f"ImageDirectory: channels must be 1 or 3, got {channels!r}")
        require("PIL.Image", extra="images")
        self.root = Path(root).expanduser().absolute()
        self.size = None if size is None else _validate_size(size)
        self.resize = resize
        self.channels = channels
        self.classes, self.paths, self.targets = _index_directory(self.root, classes)

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return format_dataset(self, f"in {len(self.classes)} classes from {self.root}")

    def getBatch(self, indices: ArrayLike) -> Batch:
        rows = validate_indices(indices, len(self))
        paths = [self.paths[row] for row in rows.tolist() or [0]]  # no rows still have a shape
        images = [self._read_pixels(path) for path in paths]
        for path, image in zip(paths, images, strict=True):
            if image.shape != images[0].shape:
                raise ValueError(
                    f"ImageDirectory: {path} has the shape {image.shape}, but {paths[0]} has "
                    f"{images[0].shape}; pass size to resize them"
                )
        inputs = np.divide(np.array(images)[: len(rows)], 255, dtype=np.float32)
        return inputs, None if self.targets is None else self.targets[rows]

    def _read_pixels(self, path: Path) -> np.ndarray:
        from PIL import Image, ImageOps

        with path.open("rb") as file:
            try:
                image = read_image(file, self.channels == 3)
            except (OSError, SyntaxError, ValueError) as error:  # Pillow's errors for damaged files
                raise ValueError(f"ImageDirectory: cannot decode {path}: {error}") from error
        if self.size is not None:
            resize_image = ImageOps.fit if self.resize == "crop" else Image.Image.resize
            image = resize_image(image, self.size[::-1], Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _validate_size(size: int | Sequence[int]) -> tuple[int, int]:
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"ImageDirectory: size must be a side or (height, width), got {size!r}")
    height, width = np.broadcast_to(size, 2).tolist()
    name = "ImageDirectory: size"
    return require_integer(name, height), require_integer(name, width)


def _index_directory(
    root: Path, classes: Sequence[str] | None
) -> tuple[list[str], list[Path], np.ndarray | None]:
    """The class names, the paths of the images, and their labels."""
    entries = _list_entries(root)
    paths_by_class = {entry.name: _find_images(entry) for entry in entries if entry.is_dir()}
    unlabelled_paths = list(filter(_is_image_file, entries))
    names = list(paths_by_class if classes is None else classes)
    if isinstance(classes, str) or len(set(names)) < len(names):
        raise ValueError(f"ImageDirectory: classes must list distinct names, got {classes!r}")
    if not any(paths_by_class.values()):
        if not unlabelled_paths:
            raise ValueError(f"ImageDirectory: {root} has no files ending in {' '.join(_SUFFIXES)}")
        return [] if classes is None else names, unlabelled_paths, None
    if unknown := [name for name, paths in paths_by_class.items() if paths and name not in names]:
        raise ValueError(f"ImageDirectory: {root} has the subdirectories {unknown}, not in classes")
    if classes is None and (empty := [name for name in names if not paths_by_class[name]]):
        raise ValueError(
            f"ImageDirectory: the subdirectories {empty} of {root} have no images; remove them, "
            "or pass classes to state which names get a label"
        )
    if unlabelled_paths:
        warnings.warn(
            f"ImageDirectory: skipping {len(unlabelled_paths)} images that are in no class's "
            f"subdirectory, such as {unlabelled_paths[0]}",
            stacklevel=3,
        )
    groups = [paths_by_class.get(name, []) for name in names]
    labels = np.repeat(np.arange(len(names), dtype=np.int64), list(map(len, groups)))
    return names, [path for group in groups for path in group], labels


def _list_entries(directory: Path) -> list[Path]:
    """Sorted by code point on every platform, without hidden entries such as macOS's ._ files."""
    return [directory / name for name in sorted(os.listdir(directory)) if not name.startswith(".")]


def _is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def _find_images(directory: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """The images at any depth. Links are followed, except for those that form a cycle."""
    if (resolved := directory.resolve()) in ancestors:
        return []
    paths = []
    for entry in _list_entries(directory):
        if _is_image_file(entry):
            paths.append(entry)
        elif entry.is_dir():
            paths += _find_images(entry, ancestors | {resolved})
    return paths
