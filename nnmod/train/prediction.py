"""Running a model over a whole dataset."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from optim.array_like import is_array_like
from optim.runtime import to_host
from optim.validation import require_integer

from ..core.axes import run_batched
from ..core.inference import open_evaluator
from ..core.module import Module
from ..core.session import InferenceSession, can_snapshot_cheaply
from ..core.step import get_batch_size
from ..data import ArrayDataset, BatchStream, HDF5Dataset, asDataset, batches
from ..data.hdf5 import are_paths
from ..data.streams import is_batch_source
from ..trees import ArrayTree, get_shapes, is_table, iter_leaves, map_arrays

# A session saves up to a fifth of each batch's time, but takes a millisecond per layer to create.
MIN_SESSION_BATCH_COUNT = 100


def check_batch_output(inputs: ArrayTree, output: ArrayTree) -> None:
    """Raise unless every array of `output` has one row for each sample of `inputs`."""
    sample_count = len(next(iter_leaves(inputs)))
    if any(leaf.shape[:1] != (sample_count,) for leaf in iter_leaves(output)):
        raise ValueError(
            f"the model turns {sample_count} samples into {get_shapes(output)}; "
            "the first axis of its output must be the batch axis"
        )


def predict(model: Module, inputs: Any, batchSize: int = 256) -> Any:
    """The outputs, as NumPy arrays, for an array, a DataFrame, a table, a dataset or a file.

    An iterable of batches, other than a list, which is a table, keeps its own batch sizes.

    It runs in evaluation mode and changes nothing in the model, so several threads may call it.
    For 100 batches or more it may use an `InferenceSession`, which rounds differently.
    """
    if not is_table(inputs) and is_batch_source(inputs):
        stream = inputs if isinstance(inputs, BatchStream) else BatchStream(inputs)
        return _predict_stream(model, stream)
    if are_paths(inputs):
        inputs = HDF5Dataset(inputs, targets=None)
    is_in_memory = is_array_like(inputs) or is_table(inputs)
    dataset = ArrayDataset(inputs) if is_in_memory else asDataset(inputs)
    sample_count = len(dataset)
    results = None
    start = 0
    with _open_fastest_evaluator(model, sample_count, batchSize) as evaluate:
        for batch, _ in batches(dataset, batchSize):
            output = evaluate(batch)
            check_batch_output(batch, output)
            if batchSize >= sample_count:
                return map_arrays(to_host, output)
            if results is None:
                results = _allocate_rows(output, sample_count)
            _store_rows(results, output, start)
            start += batchSize
    return results


def _open_fastest_evaluator(
    model: Module, sample_count: int, batch_size: int
) -> AbstractContextManager[Callable[[ArrayTree], Any]]:
    """Like `open_evaluator`, but with a session if there are enough batches to repay it."""
    has_many_batches = sample_count >= MIN_SESSION_BATCH_COUNT * require_integer(
        "batchSize", batch_size
    )
    if has_many_batches and can_snapshot_cheaply(model):
        session = InferenceSession(model)
        return nullcontext(lambda batch: run_batched(session.forward, batch))
    return open_evaluator(model)


def _predict_stream(model: Module, stream: BatchStream) -> ArrayTree:
    outputs = []
    with open_evaluator(model) as evaluate:
        for batch, _ in stream.readEpoch():
            output = evaluate(batch)
            check_batch_output(batch, output)
            outputs.append(map_arrays(to_host, output))
    starts = np.cumsum([0, *map(get_batch_size, outputs)]).tolist()
    results = _allocate_rows(outputs[0], starts.pop())
    for output, start in zip(outputs, starts, strict=True):
        _store_rows(results, output, start)
    return results


def _allocate_rows(output: ArrayTree, row_count: int) -> ArrayTree:
    return map_arrays(lambda array: np.empty((row_count, *array.shape[1:]), array.dtype), output)


def _store_rows(results: ArrayTree, output: ArrayTree, start: int) -> None:
    for result, array in zip(iter_leaves(results), iter_leaves(output), strict=True):
        if array.shape[1:] != result.shape[1:]:
            raise ValueError(
                f"predict: the output for sample {start} has shape {array.shape[1:]}, but earlier "
                f"ones have {result.shape[1:]}; call predict for each size separately"
            )
        result[start : start + len(array)] = to_host(array)
