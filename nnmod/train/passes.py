"""Reading one pass over a dataset or a stream of batches, as this rank's micro-batches."""

import itertools
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ..core.step import get_batch_size
from ..data import BatchStream, Dataset, asDataset, epochOrder, readBatches
from ..data.datasets import Batch, select_rows
from ..data.sources import Source
from ..data.streams import BatchSource, is_batch_source
from .options import Options
from .replicas import MicroBatch, ReplicaSet

type PhaseData = Dataset | BatchStream

_PROBE_SAMPLE_COUNT = 8


class DataPass(NamedTuple):
    """Each step's micro-batches and batch size. The `sample_count` of a stream is unknown."""

    steps: Generator[tuple[list[MicroBatch], int]]
    sample_count: int | None


def open_source(source: Source | BatchSource) -> PhaseData:
    if isinstance(source, BatchStream):
        return source
    return BatchStream(source) if is_batch_source(source) else asDataset(source)  # type: ignore[arg-type]


def get_length(data: PhaseData) -> int | None:
    return None if isinstance(data, BatchStream) else len(data)


def check_stream_options(datasets: Mapping[str, PhaseData], keywords: Mapping[str, object]) -> None:
    """Warn about the options that have no effect on iterables of batches."""
    streams = {phase for phase, data in datasets.items() if isinstance(data, BatchStream)}
    unused_names = ["batchSize"] * (streams == datasets.keys()) + ["shuffle"] * ("train" in streams)
    for name in filter(keywords.get, unused_names):
        warnings.warn(
            f"fit: {name}={keywords[name]} has no effect, as an iterable supplies the batches",
            stacklevel=3,
        )


def check_repeatable(datasets: Mapping[str, PhaseData], options: Options, epoch_count: int) -> None:
    """Raise if an iterator would be exhausted after the first of `epoch_count` epochs."""
    for phase, data in datasets.items():
        is_continued = phase == "train" and options.epochSize is not None
        is_one_pass = isinstance(data, BatchStream) and not data.isRepeatable
        if is_one_pass and not is_continued and epoch_count > 1:
            raise ValueError(
                f"fit: the {phase} set is an iterator, which one epoch exhausts, but "
                f"{epoch_count} epochs remain; pass a function that returns a new iterator"
                + (", or epochSize for an endless one" if phase == "train" else "")
            )


def read_probe_batches(data: PhaseData, batch_size: int) -> list[Batch] | Generator[Batch]:
    """A few samples, to check the model and the criterion on."""
    if isinstance(data, BatchStream):
        return [select_rows(data.peekBatch(), slice(_PROBE_SAMPLE_COUNT))]
    # Evenly spaced, because a dataset that is sorted by class has its highest label last.
    sample_count = min(len(data), _PROBE_SAMPLE_COUNT)
    rows = np.linspace(0, len(data) - 1, sample_count, dtype=int)
    # Batches of one size, because a recurrent layer may carry its state to the next.
    size = min(sample_count, batch_size)
    return readBatches(data, _split_indices(rows[sample_count % size :], size), epoch=0)


def open_pass(
    data: PhaseData, replica_set: ReplicaSet, options: Options, epoch: int, seed: int | None = None
) -> DataPass:
    """A training pass if there is a `seed`, and otherwise all samples in order."""
    epoch_index = max(epoch - 1, 0)
    sample_limit = None if seed is None else options.epochSize
    if isinstance(data, BatchStream):
        batches = data.readEpoch(epoch_index, sample_limit, options.prefetch)
        return DataPass(_split_stream(batches, replica_set), None)
    is_shuffled = seed is not None and options.shuffle
    order = epochOrder(len(data), seed or 0, epoch_index) if is_shuffled else np.arange(len(data))
    order = order[:sample_limit]
    return DataPass(_read_dataset(data, order, replica_set, options, epoch_index), len(order))


def _read_dataset(
    dataset: Dataset, order: np.ndarray, replica_set: ReplicaSet, options: Options, epoch_index: int
) -> Generator[tuple[list[MicroBatch], int]]:
    batches = _split_indices(order, options.batchSize)
    splits = [replica_set.split_batch(batch) for batch in batches]
    groups = itertools.chain.from_iterable(splits)
    reader = readBatches(dataset, groups, epoch=epoch_index, prefetch=options.prefetch)
    with closing(reader):
        for batch, split in zip(batches, splits, strict=True):
            yield list(itertools.islice(reader, len(split))), len(batch)


def _split_stream(
    batches: Generator[Batch], replica_set: ReplicaSet
) -> Generator[tuple[list[MicroBatch], int]]:
    with closing(batches):
        for batch in batches:
            batch_size = get_batch_size(batch[0])
            split = replica_set.split_batch(np.arange(batch_size))
            is_unsplit = replica_set.micro_batch_count == 1
            yield [batch] if is_unsplit else [select_rows(batch, r) for r in split], batch_size


def _split_indices(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
