"""The number of threads that CPU kernels use."""

import functools
import operator
import os
from collections.abc import Callable

from . import fork_safety  # noqa: F401  (its hook must precede the first import of a backend)
from .cgroups import read_cpu_quota

MAX_THREADS = 256
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")
_LOCAL_RANK_COUNT_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")

_thread_count: int | None = None  # set by setNumThreads
change_callbacks: list[Callable[[], None]] = []


def _read_positive_integers(variables: tuple[str, ...]) -> list[int]:
    values = (os.environ.get(variable, "").partition(",")[0].strip() for variable in variables)
    return [int(value) for value in values if value.isdecimal() and int(value) > 0]


@functools.cache
def _count_machine_cores() -> int:
    """The cores of this machine, or the CPU quota of this container if that is smaller."""
    core_count = os.cpu_count() or 1
    return min(core_count, read_cpu_quota() or core_count)


def getNumThreads() -> int:
    """The number of threads that CPU kernels use.

    The default is the number of cores, or a container's CPU quota, divided among the MPI ranks on
    this machine. It is limited by the CPU affinity, OMP_NUM_THREADS and NUMBA_NUM_THREADS.
    """
    if _thread_count is not None:
        return _thread_count
    core_count = _count_machine_cores()
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else core_count
    rank_count = max(_read_positive_integers(_LOCAL_RANK_COUNT_VARIABLES), default=1)
    limits = _read_positive_integers(_THREAD_LIMIT_VARIABLES)
    return min(affinity, max(1, core_count // rank_count), MAX_THREADS, *limits)


def setNumThreads(count: int) -> None:
    """Use `count` threads in CPU kernels from now on. Results do not depend on it."""
    global _thread_count
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"setNumThreads takes 1 to {MAX_THREADS} threads, got {count}")
    _thread_count = int(count)
    for callback in change_callbacks:
        callback()
