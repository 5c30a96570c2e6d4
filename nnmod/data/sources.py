"""Conversion of pairs, paths and functions to datasets, and datasets that wrap another."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from optim.array_like import is_array_like
from optim.files import PathLike

from .datasets import (
    ArrayDataset,
    Batch,
    Dataset,
    FunctionDataset,
    TreeLike,
    format_dataset,
    read_batch,
    set_epoch,
    validate_indices,
)
from .hdf5 import HDF5Dataset, are_paths
from .samples import SampleDataset, SampleSequence, is_sample_sequence

type Source = Dataset | SampleSequence | Sequence[TreeLike | None] | PathLike | Sequence[PathLike]


def asDataset(source: Source | Callable[[np.ndarray], Batch], length: int | None = None) -> Dataset:
    """Convert `source` to a dataset.

    `source` is a dataset, an (inputs, targets) pair, the paths of HDF5 or list files, an object
    with `len()` whose items are (input, target), or a function from indices to (inputs, targets).
    Only a function takes `length`.
    """
    is_indexed_by_sample = is_sample_sequence(source) and not hasattr(source, "getBatch")
    if callable(source) and not (hasattr(source, "getBatch") or is_indexed_by_sample):
        if length is None:
            raise TypeError("a function needs its number of samples: asDataset(function, length)")
        return FunctionDataset(source, length)
    if length is not None:
        raise TypeError(
            f"length={length!r} applies to a function only, got {type(source).__name__}; "
            "use Subset to select samples of a dataset"
        )
    if are_paths(source):
        return HDF5Dataset(source)
    if isinstance(source, tuple | list) and len(source) == 2:
        return ArrayDataset(*source)
    if is_indexed_by_sample:
        return SampleDataset(cast(SampleSequence, source))
    if not (hasattr(source, "getBatch") and hasattr(source, "__len__")):
        hint = "For inputs without targets, write (inputs, None)"
        if isinstance(source, Iterable) and not is_array_like(source):
            hint += ". Only fit and predict take an iterable of batches"
        raise TypeError(
            "expected a dataset, which has len() and getBatch(indices), an (inputs, targets) pair, "
            f"or the path of an HDF5 or list file; got {type(source).__name__}. {hint}"
        )
    return cast(Dataset, source)


class DatasetWrapper:
    """The base of datasets that wrap another. It forwards `setEpoch` and `readAhead`."""

    def __init__(self, dataset: Source) -> None:
        self.dataset = asDataset(dataset)
        self.readAhead: int = getattr(self.dataset, "readAhead", 0)

    def __len__(self) -> int:
        return len(self.dataset)

    def __repr__(self) -> str:
        return format_dataset(self, f"from {self.dataset!r}")

    def setEpoch(self, epoch: int) -> None:
        set_epoch(self.dataset, epoch)


class Subset(DatasetWrapper):
    """Sample i is sample indices[i] of `dataset`."""

    def __init__(self, dataset: Source, indices: ArrayLike) -> None:
        super().__init__(dataset)
        self.indices = validate_indices(indices, len(self.dataset)).copy()

    def __len__(self) -> int:
        return len(self.indices)

    def getBatch(self, indices: ArrayLike) -> Batch:
        return read_batch(self.dataset, self.indices[validate_indices(indices, len(self))])
