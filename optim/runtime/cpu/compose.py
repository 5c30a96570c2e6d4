"""Launches that are made of other launches.

The inner launches are stored within the outer one, so every address in a graph is in its table.
"""

import struct
from collections.abc import Callable, Iterable

import numpy as np

from ..arrays import Array, Shape
from ..context import LAUNCH_RECORDER, run_with
from ..memory import empty, get_address
from .atomics import Pointer, address_of, invoke, offset
from .launch import CpuLaunch, kernel
from .scheduler import HEADER, KERNEL, SKIP, TASK_COUNT, WORD_COUNT


class LaunchCollector:
    """A recorder for launches, which do not run until they are part of another launch."""

    def __init__(self) -> None:
        self.launches: list[CpuLaunch] = []
        self.arrays: list[Array] = []
        self.parent = LAUNCH_RECORDER.get()

    def record(self, function: Callable[[], object]) -> None:
        run_with(LAUNCH_RECORDER, self, function)

    def allocate(self, shape: Shape, dtype: np.dtype, strides: Shape | None, nbytes: int) -> Array:
        if self.parent is None:
            return np.ndarray(shape, dtype, None, 0, strides)
        return self.parent.allocate(shape, dtype, strides, nbytes)

    def add_launch(self, launch: CpuLaunch, arrays: Iterable[Array]) -> None:
        self.launches.append(launch)
        self.arrays += arrays

    def get_words(self) -> bytes:
        return b"".join(launch.words for launch in self.launches)

    def get_work(self) -> float:
        return sum(launch.work for launch in self.launches)

    def retain_arrays(self) -> None:
        """Make the enclosing recorder keep the arrays that the launches point into."""
        if self.parent is not None:
            self.parent.add_launch(CpuLaunch(b"", 0), self.arrays)


@kernel
def _run_interleaved(start: int, stop: int, edges: Pointer, length: int, table: Pointer) -> None:
    for task in range(edges[start], edges[stop]):
        position = 0
        while position < length:
            launch = offset(table, position)
            invoke(launch[KERNEL], (address_of(offset(launch, HEADER)), task, task + 1))
            position += launch[WORD_COUNT]


def interleave(function: Callable[[], object], edges: np.ndarray) -> None:
    """Run task 0 of each launch that `function` makes, then task 1 of each, and so on.

    One launch's results are then still in the cache for the next. The tasks from `edges[i]` to
    `edges[i + 1]` run in order on one thread, and so may reuse the same scratch memory.
    """
    collector = LaunchCollector()
    collector.record(function)
    collector.retain_arrays()
    words = collector.get_words()
    fraction = float((edges[-1] - edges[0]) / np.frombuffer(words, np.int64)[TASK_COUNT])
    _run_interleaved(len(edges) - 1, fraction * collector.get_work(), edges, len(words) // 8, words)


@kernel
def _test_finite(start: int, stop: int, value: Pointer, result: Pointer) -> None:
    result[0] = abs(value[0]) < np.inf


def unless_finite(value: np.ndarray, function: Callable[[], object]) -> None:
    """Run the launches of `function` if the one element of `value` is NaN or infinite."""
    if (recorder := LAUNCH_RECORDER.get()) is None:
        if not np.isfinite(value.item()):
            function()
        return
    is_finite = empty((1,), value, dtype=np.int64)
    _test_finite(1, 0, value, is_finite)
    collector = LaunchCollector()
    collector.record(function)
    words = collector.get_words()
    skip = struct.pack(f"{HEADER}q", SKIP, get_address(is_finite), len(words) // 8, HEADER)
    recorder.add_launch(CpuLaunch(skip + words, 0), collector.arrays)
