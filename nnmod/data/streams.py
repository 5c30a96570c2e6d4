"""Iterables of ready batches, such as generators and PyTorch's data loaders."""

import inspect
import itertools
from annotationlib import Format
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from optim.array_like import is_array_like
from optim.validation import prefix_errors

from ..trees import is_table, iter_leaves, map_arrays
from .batching import prefetch_results
from .datasets import Batch, contains_arrays, convert_batch
from .hdf5 import are_paths
from .samples import is_sample_sequence

type BatchSource = Iterable[Any] | Callable[[], Iterable[Any]]


def is_batch_source(source: Any) -> bool:
    """Whether `source` gives batches only in its own order. A list of two is (inputs, targets)."""
    if isinstance(source, BatchStream):
        return True
    if hasattr(source, "getBatch") or is_array_like(source) or is_sample_sequence(source):
        return False
    if is_table(source):
        return len(source) != 2 and all(is_table(x) and contains_arrays(x) for x in source)
    if isinstance(source, Iterable):
        return not (isinstance(source, bytes | Mapping) or are_paths(source))
    return callable(source) and _takes_no_arguments(source)


def _takes_no_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function, annotation_format=Format.STRING).bind()
    except TypeError, ValueError:
        return False
    return True


class BatchStream:
    """Batches from an iterable, or from a function that returns a new iterable for each epoch.

    A batch is (inputs, targets), or inputs alone. An iterator, such as a generator, cannot start
    again, so each epoch continues where the previous one stopped.
    """

    def __init__(self, source: BatchSource) -> None:
        if not (isinstance(source, Iterable) or callable(source)):
            raise TypeError(
                f"BatchStream: expected an iterable or a function, got {type(source).__name__}"
            )
        self.source = source
        self.isRepeatable = not isinstance(source, Iterator)

    def __repr__(self) -> str:
        return f"<BatchStream from {type(self.source).__name__}>"

    def peekBatch(self) -> Batch:
        """The first batch of the next epoch, which is not consumed."""
        batch = next(self.readEpoch(0))
        if isinstance(self.source, Iterator):
            self.source = itertools.chain([batch], self.source)
        return batch

    def readEpoch(
        self, epoch: int | None = None, sampleCount: int | None = None, prefetch: bool = False
    ) -> Generator[Batch]:
        """All batches, or as many as it takes to reach `sampleCount` samples."""
        if epoch is not None and hasattr(self.source, "setEpoch"):
            self.source.setEpoch(epoch)
        results = self._read_batches(sampleCount, copy=prefetch)
        with closing(prefetch_results(results) if prefetch else results) as batch_lists:
            for batch_list in batch_lists:
                yield from batch_list

    def _read_batches(self, sample_limit: int | None, copy: bool) -> Generator[list[Batch]]:
        source = self.source
        sample_count = 0
        for index, item in enumerate(source if isinstance(source, Iterable) else source()):
            with prefix_errors(f"batch {index} of the iterable: "):
                batch = _convert_item(item)
            sample_count += len(next(iter_leaves(batch)))
            # The iterable may overwrite its buffer while a prefetched batch is in use.
            yield [map_arrays(lambda array: array.copy(), batch) if copy else batch]
            if sample_limit is not None and sample_count >= sample_limit:
                return
        if not sample_count:
            raise ValueError(
                "the iterable has no batches, or no more; a generator is exhausted after one pass, "
                "so pass the function that creates it"
            )


def _convert_item(item: object) -> Batch:
    parts = list(item) if is_table(item) else [item]
    if len(parts) not in (1, 2) or isinstance(item, Mapping):
        raise TypeError(f"expected (inputs, targets), got {item!r:.60}")
    try:
        batch = convert_batch(*[*parts, None][:2])
    except ValueError as error:
        raise ValueError(f"{error}. Wrap a list of single samples in SampleDataset") from None
    if not len(next(iter_leaves(batch))):
        raise ValueError("expected at least 1 sample, got 0")
    return batch
