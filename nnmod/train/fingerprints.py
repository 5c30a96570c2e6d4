"""Recognizing the dataset of an earlier run.

A fingerprint holds one Fourier coefficient of each input and target array. Unlike a hash, it
tolerates rounding, such as that of preprocessing on another machine or of a cast to float32.
"""

import functools
import math
from typing import TypedDict

import numpy as np

from optim.runtime import to_host

from ..data import ArrayDataset, Dataset, readBatches
from ..trees import iter_leaves
from .seeding import preserve_generators, seed_generators

_MAX_SAMPLED_ROWS = 128  # of a dataset that is not in memory
_BLOCK_ELEMENTS = 1 << 18
_RELATIVE_TOLERANCE = 1e-5  # times the array's Euclidean norm
# In radians. Irrational multiples of pi give every element a different phase.
_ROW_FREQUENCY = math.sqrt(2)
_COLUMN_FREQUENCY = math.sqrt(3)


class Fingerprint(TypedDict):
    """Checkpoints store these keys."""

    length: int
    # For each array: the real part, the imaginary part and the squared norm. None if unrepeatable.
    checksums: np.ndarray | None


def compute_fingerprint(dataset: Dataset) -> Fingerprint:
    """The fingerprint of all of an `ArrayDataset`, or of evenly spaced samples of another."""
    length = len(dataset)
    checksums: np.ndarray | None
    if type(dataset) is ArrayDataset:
        arrays = list(iter_leaves([dataset.inputs, dataset.targets]))
        block_rows = max(1, _BLOCK_ELEMENTS * length // max(1, *(array.size for array in arrays)))
        checksums = np.zeros((len(arrays), 3))
        for start in range(0, length, block_rows):
            checksums += _compute_checksums([a[start : start + block_rows] for a in arrays], start)
    else:
        checksums = _sample_checksums(dataset)
        # A dataset with a generator of its own returns other values each time.
        if not _are_checksums_close(checksums, _sample_checksums(dataset)):
            checksums = None
    return {"length": length, "checksums": checksums}


def describe_difference(saved: Fingerprint, current: Fingerprint) -> str | None:
    """How the current dataset differs from the saved one, or None if they match."""
    if saved["length"] != current["length"]:
        return f"has {current['length']} samples instead of {saved['length']}"
    if saved["checksums"] is None or current["checksums"] is None:
        return None
    matches = _are_checksums_close(saved["checksums"], current["checksums"])
    return None if matches else "has other values, or another order"


def _sample_checksums(dataset: Dataset) -> np.ndarray:
    rows = np.linspace(0, len(dataset) - 1, min(len(dataset), _MAX_SAMPLED_ROWS), dtype=int)
    with preserve_generators():
        seed_generators(0)
        samples = readBatches(dataset, rows[:, None], epoch=0)
        checksums = [
            _compute_checksums(list(iter_leaves(sample)), row)
            for row, sample in zip(rows, samples, strict=True)
        ]
    return np.sum(checksums, axis=0)


def _compute_checksums(arrays: list[np.ndarray], first_row: int) -> np.ndarray:
    """The contribution of consecutive rows of each array."""
    checksums = np.zeros((len(arrays), 3))
    for index, array in enumerate(arrays):
        values = to_host(array).astype(np.float64).reshape(len(array), -1)
        values[~(abs(values) < 1e150)] = 0.5  # NaN, infinity, and what cannot be squared
        real, imaginary = _get_column_phases(values.shape[1]) @ values.T
        row_phases = np.exp(1j * _ROW_FREQUENCY * (first_row + np.arange(len(values))))
        coefficient = row_phases @ (real + 1j * imaginary)
        checksums[index] = coefficient.real, coefficient.imag, np.vdot(values, values)
    return checksums


@functools.lru_cache(maxsize=2)
def _get_column_phases(column_count: int) -> np.ndarray:
    angles = _COLUMN_FREQUENCY * np.arange(column_count)
    return np.stack([np.cos(angles), np.sin(angles)])


def _are_checksums_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    norms = np.sqrt([first[:, 2], second[:, 2]])
    # The coefficient of a constant is near 0, so only the norm detects an added offset.
    differences = np.column_stack([first[:, :2] - second[:, :2], norms[0] - norms[1]])
    return bool((abs(differences) <= _RELATIVE_TOLERANCE * norms[0][:, None]).all())
