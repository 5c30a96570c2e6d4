"""The CPU's executor: a table of launches that the thread pool runs without Python."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optim.runtime import Array
from optim.runtime.cpu.launch import WAKE_THRESHOLD, CpuLaunch
from optim.runtime.cpu.threads import HEADER, SKIP, pool
from optim.runtime.memory import get_address

from ..arena import ScratchPool
from .base import Executor

_SKIP_ALL = 1 << 40  # more words than any table has


class _ErrorCheck(NamedTuple):
    failed: np.ndarray
    format_message: Callable[[], str | None]
    label: str


class CpuExecutor(Executor[CpuLaunch]):
    def __init__(self, scratch: ScratchPool) -> None:
        super().__init__(scratch)
        self._checks: list[_ErrorCheck] = []
        self._tables: list[np.ndarray] = []

    def stop_if(self, failed: np.ndarray, format_message: Callable[[], str | None]) -> None:
        """If the word `failed` is 1 here, skip all later launches and raise ValueError."""
        words = struct.pack(f"{HEADER}q", SKIP, get_address(failed), _SKIP_ALL, HEADER)
        self.add_launch(CpuLaunch(words, 0), [failed])
        self._checks.append(_ErrorCheck(failed, format_message, self.label))

    def finish_segment(self) -> Callable[[], None]:
        words = b"".join(launch.words for launch in self.launches)
        table = ctypes.create_string_buffer(words, len(words))
        run_table = pool.bind(table, any(launch.work >= WAKE_THRESHOLD for launch in self.launches))
        self._tables.append(np.frombuffer(table, np.int64))
        checks, self._checks = self._checks, []
        self.launches = []
        return functools.partial(_run_checked, run_table, checks) if checks else run_table

    def create_redirection(self, buffer: Array) -> Callable[[Array], None] | None:
        start = get_address(buffer)
        pointers = [
            (table, index, int(table[index]) - start)
            for table in self._tables
            for index in np.flatnonzero((table >= start) & (table < start + buffer.nbytes)).tolist()
        ]

        def redirect_pointers(array: Array) -> None:
            address = get_address(array)
            for table, index, offset in pointers:
                table[index] = address + offset

        return redirect_pointers


def _run_checked(run_table: Callable[[], None], checks: list[_ErrorCheck]) -> None:
    run_table()
    for check in checks:
        if check.failed[0]:
            raise ValueError(f"{check.label}{check.format_message()}")
