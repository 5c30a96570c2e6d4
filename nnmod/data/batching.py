"""Iteration over a dataset in batches."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import numpy as np
from numpy.typing import ArrayLike

from optim.validation import require_integer

from ..trees import iter_leaves, map_arrays
from .datasets import (
    Batch,
    Dataset,
    read_batch,
    require_samples,
    select_rows,
    set_epoch,
    validate_indices,
)
from .sources import Source, asDataset

PREFETCH_DEPTH = 2
_SCAN_ELEMENT_COUNT = 1 << 20


def epochOrder(count: int, seed: int = 0, epoch: int = 0) -> np.ndarray:
    """A permutation of range(count) that depends only on the three arguments."""
    entropy = [require_integer("seed", seed, minimum=0), require_integer("epoch", epoch, minimum=0)]
    # Unlike Generator, RandomState gives the same permutation in every NumPy version.
    return np.random.RandomState(np.random.MT19937(entropy)).permutation(count)


def batches(
    dataset: Source,
    batchSize: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int | None = None,
    prefetch: bool = False,
) -> Generator[Batch]:
    """One epoch of (inputs, targets), with every sample once; the last batch may be smaller.

    With `shuffle` the order is `epochOrder(len(dataset), seed, epoch)`, so `epoch` is required.
    """
    dataset = asDataset(dataset)
    batch_size = require_integer("batchSize", batchSize)
    sample_count = require_samples(dataset)
    if not shuffle:
        order = np.arange(sample_count)
    elif epoch is None:
        raise ValueError("shuffle=True needs epoch=0, 1, 2, ..., which selects the order; got None")
    else:
        order = epochOrder(sample_count, seed, epoch)
    groups = (order[start : start + batch_size] for start in range(0, sample_count, batch_size))
    return readBatches(dataset, groups, epoch=epoch, prefetch=prefetch)


def readBatches(
    dataset: Source,
    groups: Iterable[ArrayLike],
    *,
    epoch: int | None = None,
    prefetch: bool = False,
) -> Generator[Batch]:
    """(inputs, targets) for each group of indices, after `dataset.setEpoch(epoch)` if defined.

    With `prefetch` a thread reads ahead. Its errors are raised by this generator, and it stops when
    the generator is exhausted, closed or garbage-collected.
    """
    dataset = asDataset(dataset)
    if epoch is not None:
        set_epoch(dataset, epoch)
    requests = _coalesce_groups(dataset, groups)
    results = (_read_request(dataset, request, copy=prefetch) for request in requests)
    with closing(prefetch_results(results) if prefetch else results) as batch_lists:
        for batch_list in batch_lists:
            yield from batch_list


def scan_dataset(dataset: Source) -> Iterator[Batch]:
    """All samples in order, in batches of a few megabytes."""
    dataset = asDataset(dataset)
    return batches(dataset, max(1, _SCAN_ELEMENT_COUNT // count_sample_elements(dataset)))


def count_sample_elements(dataset: Dataset) -> int:
    """The number of elements in the inputs and targets of the first sample, at least 1."""
    sample = next(batches(dataset, 1))
    return max(1, sum(array.size for array in iter_leaves(sample)))


def _coalesce_groups(dataset: Dataset, groups: Iterable[ArrayLike]) -> Iterator[list[np.ndarray]]:
    """Collect consecutive groups into requests of at least `dataset.readAhead` samples."""
    length = len(dataset)
    min_sample_count = getattr(dataset, "readAhead", 0)
    request = []
    sample_count = 0
    for group in groups:
        request.append(validate_indices(group, length))
        sample_count += len(request[-1])
        if sample_count >= min_sample_count:
            yield request
            request = []
            sample_count = 0
    if request:
        yield request


def _read_request(dataset: Dataset, request: list[np.ndarray], copy: bool) -> list[Batch]:
    """Read all groups of `request` in one call, and split the result into a batch per group."""
    combined = read_batch(dataset, np.concatenate(request))
    if copy:  # a user-defined getBatch may overwrite its buffer while this batch is in use
        combined = map_arrays(lambda array: array.copy(), combined)
    stops = np.cumsum([len(group) for group in request]).tolist()
    return [select_rows(combined, rows) for rows in map(slice, [0, *stops], stops)]


def prefetch_results(results: Iterator[list[Batch]]) -> Generator[list[Batch]]:
    """Advance `results` in a worker thread, up to PREFETCH_DEPTH items ahead of the consumer."""
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(1, thread_name_prefix="nnmod-prefetch")

    def read_next() -> list[Batch] | None:
        return next(results, None)

    try:
        futures = deque(executor.submit(read_next) for _ in range(PREFETCH_DEPTH))
        while (result := futures.popleft().result()) is not None:
            futures.append(executor.submit(read_next))
            yield result
    finally:
        executor.shutdown(cancel_futures=True)
