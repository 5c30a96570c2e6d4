"""The thread pool that runs launches. See scheduler.py for their format.

Numba's own threading layers cost several microseconds per launch, contend with BLAS, or are not
fork-safe.
"""

import atexit
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numba import types

from .. import cores
from ..fork_safety import hold_during_fork
from ..memory import aligned_bytes, get_address
from . import scheduler
from .atomics import WORDS
from .compiler import (
    compile_function,
    create_handle,
    get_function_address,
    pending_jobs,
    wait_for_compilation,
)
from .scheduler import BUSY, HEADER, SHUTDOWN, SKIP

__all__ = ["HEADER", "SKIP", "pool"]

WORD_BYTES = 8


@functools.cache
def _get_yield_handle() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return create_handle(ctypes.c_size_t.from_address(ctypes.addressof(function)).value)


def _wrap_function(handle: int) -> Callable[..., None]:
    """A function that releases the GIL. Declaring argument types would double the cost of a call.

    So it takes an `int` as a C int, `bytes` as a pointer, and the results of `_as_pointer`.
    """
    return ctypes.CFUNCTYPE(None)(get_function_address(handle))


_as_pointer = ctypes.c_void_p.from_param


@functools.cache
def _compile_poll_for_tasks() -> Callable[[object, int], None]:
    return _wrap_function(compile_function(scheduler.poll_for_tasks, types.void(WORDS, types.intc)))


class WorkerGroup:
    """`thread_count - 1` worker threads, and the state that they share with the calling thread."""

    def __init__(self, thread_count: int) -> None:
        word_count = scheduler.WORK_QUEUES + scheduler.FIELD_SPACING * thread_count
        self.shared_state = aligned_bytes(WORD_BYTES * word_count).view(np.int64)
        self.shared_state[:] = 0
        self.shared_state[scheduler.THREAD_COUNT] = thread_count
        self.shared_state[scheduler.YIELD_FUNCTION] = _get_yield_handle()
        self.pointer = _as_pointer(get_address(self.shared_state))
        self.wakeup_locks: list[threading.Lock] = []  # one for each sleeping worker
        self.threads = [
            threading.Thread(
                target=self._run_worker,
                name=f"nnmod-{index}",
                args=(_compile_poll_for_tasks(), index),
                daemon=True,
            )
            for index in range(1, thread_count)
        ]
        for thread in self.threads:
            thread.start()

    def _run_worker(self, poll_for_tasks: Callable[[object, int], None], index: int) -> None:
        wakeup_lock = threading.Lock()
        wakeup_lock.acquire()
        while not self.shared_state[SHUTDOWN]:
            poll_for_tasks(self.pointer, index)
            self.wakeup_locks.append(wakeup_lock)
            # A wake-up that came before the lock was listed would otherwise be lost.
            if self.shared_state[SHUTDOWN] or self.shared_state[BUSY]:
                self.wake_workers()
            wakeup_lock.acquire()

    def wake_workers(self) -> None:
        try:
            while True:
                self.wakeup_locks.pop().release()
        except IndexError:
            return

    def join_workers(self) -> None:
        self.shared_state[SHUTDOWN] = 1
        self.wake_workers()
        for thread in self.threads:
            thread.join()


class ThreadPool:
    """Runs tables of launches, and starts worker threads when they are first needed."""

    def __init__(self) -> None:
        signature = types.void(WORDS, WORDS, types.intc)
        self._scheduler_handle = compile_function(scheduler.run_launches, signature)
        self._serial_group = WorkerGroup(1)
        self._parallel_group: WorkerGroup | None = None
        self._lock = threading.RLock()  # guards changes of `_parallel_group`

    @functools.cached_property
    def _run_launches(self) -> Callable[..., None]:
        return _wrap_function(self._scheduler_handle)

    def run(self, launches: bytes | ctypes.Array[ctypes.c_char], parallel: bool) -> None:
        group = (self._parallel_group or self._start_workers()) if parallel else self._serial_group
        if pending_jobs:
            wait_for_compilation()
        if group.wakeup_locks:
            group.wake_workers()
        self._run_launches(group.pointer, launches, len(launches) // WORD_BYTES)

    def bind(self, launches: ctypes.Array[ctypes.c_char], parallel: bool) -> Callable[[], None]:
        """Return a function that calls `run` with minimal Python overhead."""
        if parallel:
            return functools.partial(self.run, launches, True)
        wait_for_compilation()
        arguments = self._serial_group.pointer, ctypes.byref(launches), len(launches) // WORD_BYTES
        return functools.partial(self._run_launches, *arguments)

    def _start_workers(self) -> WorkerGroup:
        with self._lock:
            if self._parallel_group is None:
                self._parallel_group = WorkerGroup(cores.getNumThreads())
            return self._parallel_group

    def stop_workers(self) -> None:
        """Join the workers. A launch that is running is finished by its calling thread."""
        with self._lock:
            group = self._parallel_group
            self._parallel_group = None
            if group is not None:
                group.join_workers()

    @contextmanager
    def suspend_workers(self) -> Iterator[None]:
        """Stop the workers, and keep other threads from restarting them."""
        with self._lock:
            self.stop_workers()
            yield


pool = ThreadPool()
cores.change_callbacks.append(pool.stop_workers)
atexit.register(pool.stop_workers)  # workers must leave compiled code before it is unloaded
hold_during_fork(pool.suspend_workers)
