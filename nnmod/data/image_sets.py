"""The standard image datasets of the tutorials, loaded by name."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optim.extras import require
from optim.files import PathLike

from .datasets import ArrayDataset
from .download import download_file, get_cache_directory
from .readers import parse_cifar, readCIFAR, readIDX, readSVHN

type TrainTestSplit = tuple[ArrayDataset, ArrayDataset]

_DIGIT_NAMES = tuple("0123456789")
_DIGITS_TEST_COUNT = 360
_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]


def loadImages(
    name: str, folder: PathLike | None = None
) -> tuple[ArrayDataset, ArrayDataset, list[str]]:
    """(train, test, class names), with float32 inputs (N, C, H, W) in [0, 1] and int64 targets.

    "digits" is part of scikit-learn. "mnist", "fashion-mnist", "cifar10" and "svhn" are read from
    `folder`; by default they are downloaded once, to $NNMOD_DATA or else ~/.cache/nnmod.
    """
    if name == "digits":
        if folder is not None:
            raise ValueError(
                f"digits is part of scikit-learn, so folder must be None, got {folder}"
            )
        return *_load_digits(), list(_DIGIT_NAMES)
    if name not in IMAGE_SETS:
        raise ValueError(f"unknown image set {name!r}; choose from digits, {', '.join(IMAGE_SETS)}")
    image_set = IMAGE_SETS[name]
    if folder is None:
        directory = get_cache_directory() / name
        for file_name, md5 in image_set.checksums.items():
            download_file(image_set.base_url + file_name, md5, directory / file_name)
    else:
        directory = Path(folder).expanduser()
    train, test = (
        ArrayDataset(np.divide(np.asarray(split.inputs), 255, dtype=np.float32), split.targets)
        for split in image_set.read_splits(directory)
    )
    return train, test, list(image_set.class_names)


def _load_digits() -> TrainTestSplit:
    digits = require("sklearn.datasets", extra="tutorial").load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    labels = digits.target.astype(np.int64)
    # RandomState gives the same permutation in every NumPy version.
    order = np.random.RandomState(0).permutation(len(images))
    test, train = (
        ArrayDataset(images[rows], labels[rows]) for rows in np.split(order, [_DIGITS_TEST_COUNT])
    )
    return train, test


def _find_file(directory: Path, *names: str) -> Path:
    """The first of `names` that exists in `directory`."""
    for name in names:
        if (directory / name).is_file():
            return directory / name
    problem = "contains no" if directory.is_dir() else "is not a directory; it should contain"
    raise FileNotFoundError(
        f"{directory} {problem} {' or '.join(names)}. Pass the directory of the files as `folder`, "
        "or omit `folder` to download them"
    )


def _read_mnist(directory: Path) -> TrainTestSplit:
    def read_array(stem: str, rank: int) -> np.ndarray:
        name = f"{stem}-idx{rank}-ubyte"
        path = _find_file(directory, name, f"{name}.gz", f"{stem}.idx{rank}-ubyte")
        array = readIDX(path)
        if array.ndim != rank:
            raise ValueError(f"{path}: expected {rank} axes, got the shape {array.shape}")
        return array

    def read_split(prefix: str) -> ArrayDataset:
        images = read_array(f"{prefix}-images", 3)
        labels = read_array(f"{prefix}-labels", 1)
        return ArrayDataset(images[:, None], labels.astype(np.int64))

    return read_split("train"), read_split("t10k")


def _read_cifar10(directory: Path) -> TrainTestSplit:
    first_name = _CIFAR_FILES[0]
    path = _find_file(directory, first_name, f"cifar-10-batches-bin/{first_name}", _CIFAR_ARCHIVE)
    if path.name == first_name:
        paths = [_find_file(path.parent, name) for name in _CIFAR_FILES]
        return readCIFAR(paths[:-1]), readCIFAR(paths[-1])
    files = _read_archive(path, _CIFAR_FILES)
    return parse_cifar(files[:-1], 10), parse_cifar(files[-1:], 10)


def _read_archive(path: Path, names: list[str]) -> list[tuple[str, bytes]]:
    """A description and the content of each of the members `names` of a tar archive."""
    import tarfile

    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if name in names and member.isfile() and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except (EOFError, tarfile.TarError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); copy it again") from error
    if missing := [name for name in names if name not in contents]:
        raise ValueError(
            f"{path} does not contain {', '.join(missing)}; use CIFAR's binary version"
        )
    return [(f"{name} in {path}", contents[name]) for name in names]


def _read_svhn(directory: Path) -> TrainTestSplit:
    train = readSVHN(_find_file(directory, "train_32x32.mat"))
    test = readSVHN(_find_file(directory, "test_32x32.mat"))
    return train, test


class ImageSet(NamedTuple):
    """The download location and the reader of a dataset. `checksums` has an MD5 per file name."""

    base_url: str
    checksums: dict[str, str]
    read_splits: Callable[[Path], TrainTestSplit]
    class_names: tuple[str, ...]


IMAGE_SETS = {
    "mnist": ImageSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        _read_mnist,
        _DIGIT_NAMES,
    ),
    "fashion-mnist": ImageSet(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        _read_mnist,
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "cifar10": ImageSet(
        "https://www.cs.toronto.edu/~kriz/",
        {_CIFAR_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
        _read_cifar10,
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    ),
    "svhn": ImageSet(
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
        _read_svhn,
        _DIGIT_NAMES,
    ),
}
