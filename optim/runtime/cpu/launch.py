"""Kernels: Numba functions that the thread pool runs over a range of tasks."""

import functools
import struct
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from ..context import LAUNCH_RECORDER, TRACER
from ..cores import getNumThreads
from ..memory import get_address
from .entry_point import compile_kernel
from .threads import HEADER, pool

# Work is counted in vector instructions, about 8000 to a microsecond. Once a step has woken the
# other cores, their caches hold part of its data, so they take part in smaller launches too.
WAKE_THRESHOLD = 20_000
PARALLEL_THRESHOLD = 3000

TILE_THREAD_COUNT: ContextVar[int | None] = ContextVar("tile_thread_count", default=None)
"""Set while the launches of a tile are recorded. See tiles.py."""


class CpuLaunch(NamedTuple):
    """One or more entries of a launch table."""

    words: bytes
    work: float


def get_thread_count() -> int:
    """The number of threads that will share the tasks of a launch that is made now."""
    return TILE_THREAD_COUNT.get() or getNumThreads()


def is_tile() -> bool:
    """Whether the launch is one of many tiles, which provide parallelism without partial sums."""
    return TILE_THREAD_COUNT.get() is not None


def create_header(
    entry: int, task_count: int, work: float, argument_count: int
) -> tuple[int, int, bool, int]:
    return entry, task_count, task_count > 1 and work >= PARALLEL_THRESHOLD, HEADER + argument_count


def submit_launch(words: bytes, work: float, arrays: Iterable[np.ndarray]) -> None:
    """Run or record one launch, which points into `arrays`."""
    if (recorder := LAUNCH_RECORDER.get()) is None:
        pool.run(words, work >= WAKE_THRESHOLD)
    else:
        recorder.add_launch(CpuLaunch(words, work), arrays)


class Kernel:
    """A function `(start, stop, *arguments)` that does the tasks from start to stop.

    Arrays arrive as bare pointers, so the caller must have validated every shape. Keyword
    arguments of a launch become global constants, and each combination is compiled separately.
    A last argument of type `bytes` is stored in the launch itself, and arrives as its address.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._variants: dict[tuple[object, ...], tuple[int, struct.Struct]] = {}

    def __call__(self, tasks: int, work: float, *arguments: Any, **constants: object) -> None:
        if (tracer := TRACER.get()) is not None:
            launch = functools.partial(self, tasks, work, **constants)
            tracer.record_kernel(self.function.__name__, launch, arguments)
            return
        kinds: list[Any] = []
        payload = b""
        words = []
        arrays = []
        for argument in arguments:
            if type(argument) is np.ndarray:
                kinds.append(argument.dtype)
                words.append(get_address(argument))
                arrays.append(argument)
            elif type(argument) is bytes:
                kinds.append(bytes)
                payload = argument
            else:
                kinds.append(type(argument))
                words.append(argument)
        key = (*kinds, *constants.values())
        if key not in self._variants:
            codes = "".join("d" if kind is float else "q" for kind in kinds[: len(words)])
            entry = compile_kernel(self.function, kinds, constants)
            self._variants[key] = entry, struct.Struct(f"{HEADER}q{codes}")
        entry, packing = self._variants[key]
        header = create_header(entry, tasks, work, len(words) + len(payload) // 8)
        submit_launch(packing.pack(*header, *words) + payload, work, arrays)


kernel = Kernel
