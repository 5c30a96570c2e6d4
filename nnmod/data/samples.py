"""Datasets that are indexed one sample at a time, as PyTorch's are."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from optim.array_like import is_array_like
from optim.runtime import is_array, namespace
from optim.validation import prefix_errors

from ..trees import ArrayTree, get_shapes, is_table, map_arrays
from .datasets import Batch, contains_arrays, format_dataset, validate_indices


class SampleSequence(Protocol):
    """`len()` samples, of which `samples[index]` is `(input, target)`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def is_sample_sequence(value: object) -> bool:
    """Whether `value` is indexed by sample. Arrays and built-in collections mean other things."""
    if is_array_like(value) or isinstance(value, list | tuple | str | bytes | range | Mapping):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


class SampleDataset:
    """Sample i is `samples[i]`: the tuple (input, target), or an input alone.

    Each of the two is a number, anything that `np.asarray` converts, or a list of arrays.
    """

    def __init__(self, samples: SampleSequence) -> None:
        if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
            raise TypeError(
                f"SampleDataset: samples needs len() and indexing, got {type(samples).__name__}"
            )
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return format_dataset(self, f"from {type(self.samples).__name__}")

    def setEpoch(self, epoch: int) -> None:
        if hasattr(self.samples, "setEpoch"):
            self.samples.setEpoch(epoch)

    def getBatch(self, indices: ArrayLike) -> Batch:
        rows = validate_indices(indices, len(self)).tolist()
        samples = [self._read_sample(row) for row in rows or [0]]  # no rows still have a shape
        shapes = get_shapes(samples[0])
        for row, sample in zip(rows, samples, strict=False):
            if get_shapes(sample) != shapes:
                raise ValueError(
                    f"{type(self.samples).__name__}: sample {row} has the shapes "
                    f"{get_shapes(sample)}, but sample {rows[0]} has {shapes}; resize or pad the "
                    "samples, or pass an iterable of batches"
                )
        inputs, targets = map_arrays(
            lambda *arrays: namespace(arrays[0]).stack(arrays)[: len(rows)], *samples
        )
        return inputs, targets

    def _read_sample(self, index: int) -> list[ArrayTree | None]:
        sample = self.samples[index]
        is_pair = isinstance(sample, tuple) or (is_table(sample) and contains_arrays(sample))
        parts = list(sample) if is_pair else [sample]
        with prefix_errors(f"{type(self.samples).__name__}[{index}]: "):
            if len(parts) not in (1, 2):
                raise TypeError(
                    f"expected (input, target), got {len(parts)} values; for several inputs, "
                    "return ([first, second], target)"
                )
            return [_convert_part(part) for part in [*parts, None][:2]]


def _convert_part(value: object) -> ArrayTree | None:
    """A copy, since a dataset may reuse its buffer for the next sample."""
    if value is None:
        return None
    if is_table(value) and contains_arrays(value):
        return [_convert_part(item) for item in value]
    array = value if is_array(value) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected (input, target) of real numbers, got {type(value).__name__}")
    return array.copy()
