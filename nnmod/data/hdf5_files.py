"""Opening HDF5 files and their datasets, with errors that name the file."""

import posixpath
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from optim.files import PathLike
from optim.runtime import Shape

from ..trees import iter_leaves

if TYPE_CHECKING:
    import h5py

type Names = str | Sequence[str]

_MAX_SOFT_LINKS = 16  # HDF5's own limit


@contextmanager
def open_hdf5(path: PathLike) -> Iterator[h5py.File]:
    """Open a file for reading. An h5py error within the block becomes an OSError with `path`."""
    import h5py

    with translate_hdf5_errors(path), h5py.File(path, "r") as file:
        yield file


@contextmanager
def translate_hdf5_errors(path: PathLike) -> Iterator[None]:
    """Raise an OSError that names `path` for any of the errors that a damaged file causes.

    An OSError, TypeError or ValueError from the caller's own validation propagates unchanged.
    """
    try:
        yield
    except (ArithmeticError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, OSError | TypeError | ValueError) and not _is_raised_by_h5py(error):
            raise
        raise OSError(
            f"cannot read {path} as HDF5: {error}. It may be truncated, damaged, of another "
            "format, or still open for writing"
        ) from error


def _is_raised_by_h5py(error: BaseException) -> bool:
    *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
    return innermost_frame.f_globals.get("__name__", "").startswith("h5py")


def is_hdf5_path(path: PathLike) -> bool:
    """Whether the suffix or the content of `path` identifies an HDF5 file."""
    import h5py

    if Path(path).suffix in (".h5", ".hdf5"):
        return True
    with translate_hdf5_errors(path):
        return Path(path).is_file() and h5py.is_hdf5(path)


def flatten_names(inputs: Names, targets: Names | None) -> list[str]:
    """The dataset names of the inputs, followed by those of the targets."""
    names = list(iter_leaves([inputs, targets]))
    if not list(iter_leaves(inputs)) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "expected the name of an HDF5 dataset, such as 'data', or a list of names; "
            f"got {inputs!r} for the inputs and {targets!r} for the targets"
        )
    return names


def find_external_link(file: h5py.File, name: str) -> h5py.ExternalLink | None:
    """The first external link on the path `name`, if any. Soft links are followed."""
    import h5py

    remaining = name.split("/")
    parent = "/"
    soft_link_count = 0
    while remaining and soft_link_count <= _MAX_SOFT_LINKS:
        if not isinstance(group := file.get(parent), h5py.Group):
            break
        component = remaining.pop(0)
        if component in ("", "."):
            continue
        link = group.get(component, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            return link
        if isinstance(link, h5py.SoftLink):
            remaining = posixpath.join(parent, link.path).split("/") + remaining
            parent = "/"
            soft_link_count += 1
        else:
            parent = posixpath.join(parent, component)
    return None


def get_dataset(file: h5py.File, name: str, path: PathLike, hint: str = "") -> h5py.Dataset:
    """The dataset `name` of `file`, which was opened from `path`."""
    import h5py

    if isinstance(dataset := file.get(name), h5py.Dataset):
        return dataset
    if dataset is None and (link := find_external_link(file, name)) is not None:
        raise FileNotFoundError(
            f"{name!r} in {path} is an external link to {link.path!r} in {link.filename}, "
            "which is missing or unreadable"
        )
    if dataset is None and name in file:
        raise OSError(f"cannot open {name!r} in {path}: it is damaged, or a dangling link")
    raise ValueError(f"{path} has no dataset {name!r}; it contains {list(file)[:20]}{hint}")


def get_sample_datasets(
    file: h5py.File, names: Sequence[str], path: PathLike
) -> list[h5py.Dataset]:
    """The datasets `names`, which must be numeric and have the same number of samples."""
    hint = ". Pass the names that the file uses, or None for the labels if it has none"
    datasets = [get_dataset(file, name, path, hint) for name in names]
    for name, dataset in zip(names, datasets, strict=True):
        if dataset.dtype.kind not in "biuf" or not dataset.shape or 0 in dataset.shape[1:]:
            raise ValueError(
                f"{name!r} in {path} must contain real numbers and have a sample axis, "
                f"got {dataset.dtype} of shape {dataset.shape}"
            )
    if len({len(dataset) for dataset in datasets}) > 1:
        shapes = ", ".join(f"{dataset.name} is {dataset.shape}" for dataset in datasets)
        raise ValueError(
            f"the numbers of samples in {path} differ: {shapes}; the first axis "
            "(MATLAB's last) must be the sample axis"
        )
    return datasets


def have_same_sample_shape(shape: Shape, other_shape: Shape) -> bool:
    """Whether the two can be concatenated. (N,) and (N, 1) both have one label per sample."""
    return (shape[1:] or (1,)) == (other_shape[1:] or (1,))
