"""Replaying a formula call on the CPU."""

from collections.abc import Callable, Iterable

import numpy as np

from ..formula import Operands
from ..replay import FormulaReplay
from .launch import WAKE_THRESHOLD, CpuLaunch
from .threads import pool


class CpuFormulaReplay(FormulaReplay):
    def __init__(self, call: Callable[[], object], values: Operands) -> None:
        self._prefixes: list[bytes] = []
        self._tables: list[np.ndarray] = []
        self._wakes_workers = False
        super().__init__(call, values)
        self._prefixes.append(b"")  # so that `join` appends the numbers to the last launch too

    def add_launch(self, launch: CpuLaunch, arrays: Iterable[np.ndarray]) -> None:
        """The numbers are the last words of a formula's launch; see `Loops`."""
        self._prefixes.append(launch.words[: -self._number_format.size])
        self._tables += (array for array in arrays if array.dtype.kind != "f")
        self._wakes_workers |= launch.work >= WAKE_THRESHOLD

    def run_launches(self, numbers: bytes) -> None:
        pool.run(numbers.join(self._prefixes), self._wakes_workers)
