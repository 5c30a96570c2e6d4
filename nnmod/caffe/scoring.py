"""Measuring a net's outputs and loss on the batches of its data layers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from optim.runtime import Array, to_host

from ..core.session import InferenceSession, can_snapshot_cheaply
from ..trees import iter_leaves
from .blobs import collect_unique_blobs
from .graph import pack_blobs
from .net import Net


class Score(NamedTuple):
    """Means over batches. An output without axes is a float."""

    outputs: dict[str, np.ndarray | float]
    loss: float


def score_net(
    net: Net,
    batch_count: int,
    on_batch: Callable[[int, dict[str, np.ndarray]], None] | None = None,
    session: InferenceSession | None = None,
) -> Score:
    """Run the next `batch_count` batches. `on_batch` receives each one's index and outputs.

    `session`, from `create_session`, computes them in place of the net.
    """
    totals: dict[str, np.ndarray] = {}
    total_loss = 0.0
    with _preserve_statistics(net):
        for index in range(batch_count):
            tops, results = _run_net(net) if session is None else _run_session(net, session)
            outputs = dict(zip(net.outputs, map(to_host, results), strict=True))
            for name, value in outputs.items():
                totals[name] = totals.get(name, 0) + value.astype(np.float64)
            pairs = zip(tops, net.lossWeights, strict=True)
            total_loss += sum(weight * float(top.sum()) for top, weight in pairs if weight)
            if on_batch is not None:
                on_batch(index, outputs)
    means = {name: total / batch_count for name, total in totals.items()}
    return Score(
        {
            name: mean.astype(np.float32) if mean.ndim else float(mean)
            for name, mean in means.items()
        },
        total_loss / batch_count,
    )


def create_session(net: Net) -> InferenceSession | None:
    """A session of the graph of a net as it was loaded, or None if the net has to run itself."""
    is_suitable = can_snapshot_cheaply(net.graph) and net._get_plan(None) is None
    return InferenceSession(net.graph) if is_suitable else None


def get_output_weights(net: Net) -> dict[str, float]:
    """The loss weight of each output."""
    return dict(zip(net.outputs, net.lossWeights, strict=False))


def _run_net(net: Net) -> tuple[list[Array], list[Array]]:
    """The outputs of the net's graph, and those of the net, for the next batch."""
    outputs = list(iter_leaves(net.forward()))
    return list(iter_leaves(net.graph.output)), outputs


def _run_session(net: Net, session: InferenceSession) -> tuple[list[Array], list[Array]]:
    batch = net.next_batch()
    tops = list(iter_leaves(session.forward(pack_blobs(batch))))
    if any(top.size == 1 and math.isnan(top.item()) for top in tops):
        net.forward(batch)  # raises if the cause is an invalid label
    return tops, tops[: len(net.outputs)]


@contextmanager
def _preserve_statistics(net: Net) -> Iterator[None]:
    """Restore the blobs that a forward pass updates, which a test net shares with the train net.

    BatchNorm updates its statistics in any phase if it has `use_global_stats: false`.
    """
    statistics = [blob.data for blob in collect_unique_blobs(net).values() if not blob.is_learnable]
    backups = [array.copy() for array in statistics]
    try:
        yield
    finally:
        for array, backup in zip(statistics, backups, strict=True):
            array[...] = backup
