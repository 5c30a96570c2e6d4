"""Writing samples to HDF5 files that Caffe and MATLAB can also read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from optim.files import PathLike, atomic_write
from optim.runtime import Shape, to_host
from optim.validation import require_integer

from ..trees import ShapeTree, iter_leaves, map_arrays
from .batching import scan_dataset
from .datasets import ArrayDataset, Batch, Dataset, TreeLike
from .editing import can_append_in_place, edit_file, edit_hdf5
from .hdf5_files import (
    Names,
    find_external_link,
    flatten_names,
    get_sample_datasets,
    have_same_sample_shape,
    translate_hdf5_errors,
)

if TYPE_CHECKING:
    import h5py

type NamePair = tuple[Names, Names | None]

_MAX_CHUNK_SAMPLES = 1000
_MAX_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class StorageLayout:
    """The `names`, `chunksz` and `dtype` arguments of `store2hdf5`."""

    names: NamePair
    chunk_size: int | None
    dtype: DTypeLike | None


def store2hdf5(
    filename: PathLike,
    data: TreeLike,
    labels: TreeLike | None,
    create: bool = True,
    startloc: int | None = None,
    chunksz: int | None = None,
    *,
    names: NamePair = ("data", "label"),
    dtype: DTypeLike | None = None,
) -> tuple[ShapeTree, ShapeTree]:
    """Write data (N, ...) and labels (N, ...) or None; return the resulting shapes in the file.

    With `create`, a new file replaces any existing one. It is float32 unless `dtype` sets another
    type for the data, with chunks of `chunksz` samples (by default 1000, or fewer to stay within
    4 MB). Without `create`, the samples are written from index `startloc`, by default at the end.
    A failure leaves the file unchanged. Lists of arrays need lists of `names`.
    """
    samples = ArrayDataset(data, labels)
    layout = StorageLayout(names, chunksz, dtype)
    start = None if startloc is None else require_integer("startloc", startloc, minimum=0)
    if create not in (True, False):
        raise TypeError(f"create must be True or False, got {create!r}")
    if not create:
        shapes = _update_file(filename, (samples.inputs, samples.targets), start, layout)
    elif start:
        raise ValueError(f"startloc {start} would leave a gap in a new file")
    else:
        shapes = create_file(filename, samples, layout)
    return map_arrays(shapes.get, names[0]), map_arrays(shapes.get, names[1])


def create_file(
    path: PathLike,
    dataset: Dataset,
    layout: StorageLayout,
    max_chunk_samples: int = _MAX_CHUNK_SAMPLES,
) -> dict[str, Shape]:
    """Stream `dataset` into a new file that replaces `path`. Returns the shapes by name."""
    shapes: dict[str, Shape] = {}
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        for batch in scan_dataset(dataset) if len(dataset) else [dataset.getBatch(np.arange(0))]:
            arrays = _assign_names(layout.names, batch)
            with edit_hdf5(temporary_path, "r+" if shapes else "w", sync=False) as file:
                if not shapes:
                    _create_datasets(file, arrays, layout, max_chunk_samples)
                shapes = _write_samples(file, arrays, None, path)
    return shapes


def _update_file(
    path: PathLike, batch: Batch, start: int | None, layout: StorageLayout
) -> dict[str, Shape]:
    """Write `batch` into an existing file, from sample `start` or at the end."""
    import h5py

    arrays = _assign_names(layout.names, batch)
    if not Path(path).is_file():
        raise FileNotFoundError(f"cannot append to {path}: no such file; pass create=True")
    with translate_hdf5_errors(path):
        if not h5py.is_hdf5(path):
            raise ValueError(f"cannot append to {path}: it is not an HDF5 file")
    with edit_file(path) as overlay, overlay.open_hdf5("r+") as file:
        if batch[1] is None and any(name in file for name in iter_leaves(layout.names[1])):
            raise ValueError(f"{path} contains labels, but labels is None")
        datasets = _get_writable_datasets(file, list(arrays), path)
        _check_layout(datasets[0], layout, path)
        is_append = start in (None, len(datasets[0]))
        overlay.in_place = is_append and all(map(can_append_in_place, datasets))
        return _write_samples(file, arrays, start, path)


def _assign_names(names: NamePair, batch: Batch) -> dict[str, np.ndarray]:
    """The arrays of `batch` in host memory, by dataset name."""
    input_names, target_names = names
    flat_names = flatten_names(input_names, None if batch[1] is None else target_names)
    inputs, targets = (list(iter_leaves(tree)) for tree in batch)
    if (
        len(list(iter_leaves(input_names))) != len(inputs)
        or len(flat_names) != len(inputs) + len(targets)
        or len(set(flat_names)) != len(flat_names)
    ):
        raise ValueError(
            f"{len(inputs)} data and {len(targets)} label arrays each need a distinct name, as in "
            f"names=(['left', 'right'], 'label'), got {names}; join single samples with np.stack"
        )
    return dict(zip(flat_names, map(to_host, inputs + targets), strict=True))


def _create_datasets(
    file: h5py.File, arrays: dict[str, np.ndarray], layout: StorageLayout, max_chunk_samples: int
) -> None:
    """Create an empty, extensible dataset for each array."""
    input_names = list(iter_leaves(layout.names[0]))
    input_dtype = np.float32 if layout.dtype is None else layout.dtype
    for name, array in arrays.items():
        dtype = np.dtype(input_dtype if name in input_names else np.float32)
        sample_shape = array.shape[1:]
        if 0 in sample_shape:
            raise ValueError(f"the samples of {name!r} are empty: its shape is {array.shape}")
        if layout.chunk_size is None:
            capacity = _MAX_CHUNK_BYTES // (dtype.itemsize * math.prod(sample_shape))
            chunk_size = max(1, min(_MAX_CHUNK_SAMPLES, max_chunk_samples, capacity))
        else:
            chunk_size = require_integer("chunksz", layout.chunk_size)
        file.create_dataset(
            name,
            (0, *sample_shape),
            dtype,
            maxshape=(None, *sample_shape),
            chunks=(chunk_size, *sample_shape),
        )


def _get_writable_datasets(file: h5py.File, names: list[str], path: PathLike) -> list[h5py.Dataset]:
    """The datasets `names`. Writes to other files would bypass the transaction, so they raise."""
    external_names = [name for name in names if find_external_link(file, name) is not None]
    if not external_names:
        datasets = get_sample_datasets(file, names, path)
        external_names = [item.name for item in datasets if item.is_virtual or item.external]
    if external_names:
        raise ValueError(f"cannot write {external_names[0]!r} in {path}: another file stores it")
    return datasets


def _check_layout(dataset: h5py.Dataset, layout: StorageLayout, path: PathLike) -> None:
    chunk_size = dataset.chunks[0] if dataset.chunks else None
    changes_dtype = layout.dtype is not None and np.dtype(layout.dtype) != dataset.dtype
    if changes_dtype or layout.chunk_size not in (None, chunk_size):
        raise ValueError(
            f"{path} was created with dtype={dataset.dtype} and chunksz={chunk_size}, which "
            f"appending cannot change; got dtype={layout.dtype} and chunksz={layout.chunk_size}"
        )


def _write_samples(
    file: h5py.File, arrays: dict[str, np.ndarray], start: int | None, path: PathLike
) -> dict[str, Shape]:
    datasets = get_sample_datasets(file, list(arrays), path)
    stored_count = len(datasets[0])
    start = stored_count if start is None else start
    if start > stored_count:
        raise ValueError(
            f"startloc {start} would leave a gap after the {stored_count} samples of {path}"
        )
    stop = start + len(next(iter(arrays.values())))
    if stop > stored_count:
        _check_all_extended(file, datasets, path)
    for dataset, (name, array) in zip(datasets, arrays.items(), strict=True):
        label = f"{name!r} in {path}"
        if not have_same_sample_shape(array.shape, dataset.shape):
            raise ValueError(
                f"{label} has samples of shape {dataset.shape[1:]}, got {array.shape[1:]}"
            )
        if stop > stored_count:
            if dataset.maxshape[0] is not None and stop > dataset.maxshape[0]:
                raise ValueError(
                    f"{label} has a fixed size of {dataset.maxshape[0]} samples and cannot grow to "
                    f"{stop}; write the new samples to another file, and read both as one dataset"
                )
            dataset.resize(stop, axis=0)
        values = _convert_exactly(array, dataset.dtype, label)
        dataset[start:stop] = values.reshape(len(array), *dataset.shape[1:])
    return {name: dataset.shape for name, dataset in zip(arrays, datasets, strict=True)}


def _check_all_extended(file: h5py.File, extended: list[h5py.Dataset], path: PathLike) -> None:
    """Raise if the file has an extensible dataset with a row per sample that is not `extended`."""

    def check_item(name: str, item: h5py.HLObject) -> None:
        is_extensible = (getattr(item, "maxshape", None) or ())[:1] == (None,)
        if is_extensible and len(item) == len(extended[0]) and item not in extended:
            raise ValueError(
                f"{path} has a row of {name!r} for each sample, so the new samples need one too; "
                "pass the names that the file was created with"
            )

    file.visititems(check_item)


def _convert_exactly(array: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    """`array` as `dtype`. Floats may be rounded; any other change of a value raises."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype, copy=False)
    if np.can_cast(array.dtype, dtype):
        return converted
    if array.dtype.kind == dtype.kind == "f":
        changed = np.isinf(converted) & np.isfinite(array)
    else:
        changed = converted != array
    if changed.any():
        raise ValueError(
            f"{label} is {dtype}, which cannot represent the value {array[changed][0]}; "
            "`dtype` sets the type of the data in a new file, and labels are always float32"
        )
    return converted
