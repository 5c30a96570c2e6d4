"""Repeating a sequence of launches for each tile of some arrays.

A thread takes one tile through the whole sequence, so intermediate results stay in its cache and
no thread waits between launches. The launches are recorded once, for the first tile. Before each
tile runs, the addresses in a copy of them are moved to that tile and to the thread's own scratch.
"""

import math
import os
from collections.abc import Callable

import numpy as np

from ..arrays import Array, Shape
from ..context import LAUNCH_RECORDER, run_with
from ..cores import getNumThreads
from ..memory import CACHE_LINE, aligned_bytes, empty, get_address
from .atomics import (
    Pointer,
    address_of,
    atomic_store,
    compare_exchange,
    invoke,
    load_word,
    offset,
    spin_loop_hint,
)
from .compose import LaunchCollector
from .launch import TILE_THREAD_COUNT, kernel, submit_launch
from .scheduler import (
    FIELD_SPACING,
    FLAG_ADDRESS,
    HEADER,
    KERNEL,
    SKIP,
    SKIPPED_WORDS,
    TASK_COUNT,
    WORD_COUNT,
)

SYNCHRONIZATION_COST = 8000  # of one parallel launch, in instructions


@kernel
def _run_tiles(
    start: int,
    stop: int,
    locks: Pointer,
    tables: Pointer,
    slot_count: int,
    tile_steps: Pointer,
    slot_steps: Pointer,
    length: int,
    template: Pointer,
) -> None:
    """A slot is the memory of one thread: its scratch, and its copy of the launches in `tables`."""
    slot = 0
    while not compare_exchange(locks, slot * FIELD_SPACING, 0, 1):
        spin_loop_hint()
        slot = (slot + 1) % slot_count
    table = offset(tables, slot * length)
    for tile in range(start, stop):
        for index in range(length):
            table[index] = template[index] + tile * tile_steps[index] + slot * slot_steps[index]
        position = 0
        while position < length:
            launch = offset(table, position)
            position += launch[WORD_COUNT]
            if launch[KERNEL] == SKIP:
                position += launch[SKIPPED_WORDS] * load_word(launch[FLAG_ADDRESS])
            else:
                arguments = address_of(offset(launch, HEADER))
                invoke(launch[KERNEL], (arguments, np.int64(0), launch[TASK_COUNT]))
    atomic_store(locks, slot * FIELD_SPACING, 0)


def _round_to_lines(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE


class TileLoop(LaunchCollector):
    """Records the launches of the first of `tile_count` tiles, and submits those of all."""

    def __init__(self, tile_count: int) -> None:
        super().__init__()
        self.tile_count = tile_count
        threads = getNumThreads()
        is_balanced = tile_count % threads == 0 or tile_count >= 4 * threads
        self._thread_count = 1 if is_balanced else threads
        self._tiled_arrays: list[tuple[np.ndarray, int]] = []  # with the bytes from tile to tile
        # Each stands for a thread's scratch until its size is known. Only addresses in it are used.
        self._placeholders = [aligned_bytes(0)]
        self._scratch_position = 0
        self._scratch_nbytes = 0

    def add_tiled_array(self, memory: np.ndarray, step: int) -> None:
        """Declare that addresses in the contiguous `memory` advance by `step` bytes per tile."""
        self._tiled_arrays.append((memory, step))

    def allocate(self, shape: Shape, dtype: np.dtype, strides: Shape | None, nbytes: int) -> Array:
        """Scratch memory, of which each thread has its own copy."""
        start = self._scratch_position
        self._scratch_position += _round_to_lines(nbytes)
        self._scratch_nbytes = max(self._scratch_nbytes, self._scratch_position)
        if self._scratch_nbytes > (capacity := self._placeholders[-1].nbytes):
            self._placeholders.append(aligned_bytes(max(self._scratch_nbytes, 2 * capacity)))
        return np.ndarray(shape, dtype, self._placeholders[-1], start, strides)

    def record(self, function: Callable[[], object]) -> None:
        """Record the launches of `function`. Later calls reuse the scratch that it allocates."""
        position = self._scratch_position
        run_with(TILE_THREAD_COUNT, self._thread_count, super().record, function)
        self._scratch_position = position

    def run_before_loop[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` such that its launches precede those of all tiles."""
        return run_with(TILE_THREAD_COUNT, None, run_with, LAUNCH_RECORDER, self.parent, function)

    def is_invariant(self, array: np.ndarray) -> bool:
        """Whether all tiles see the same `array`."""
        memories = *(memory for memory, _ in self._tiled_arrays), *self._placeholders
        address = get_address(array)
        return not any(0 <= address - get_address(memory) < memory.nbytes for memory in memories)

    def submit_launches(self) -> None:
        words = np.frombuffer(self.get_words(), np.int64).copy()
        slot_count = min(self.tile_count, max(getNumThreads(), os.cpu_count() or 1))
        scratch = empty((slot_count * self._scratch_nbytes // 8,), words, dtype=np.float64)
        tile_steps = _look_up_addresses(words, self._tiled_arrays)
        scratch_start = get_address(scratch)
        moves = _look_up_addresses(
            words, [(memory, scratch_start - get_address(memory)) for memory in self._placeholders]
        )
        words += moves
        placeholder_ids = {id(placeholder.base) for placeholder in self._placeholders}
        self.arrays = [scratch, *(a for a in self.arrays if id(a.base) not in placeholder_ids)]
        self.retain_arrays()
        if self._prefers_parallel_launches():
            for tile in range(self.tile_count):
                submit_launch((words + tile * tile_steps).tobytes(), self.get_work(), ())
            return
        _run_tiles(
            self.tile_count,
            self.tile_count * self.get_work(),
            np.zeros(slot_count * FIELD_SPACING, np.int64),
            empty((slot_count, len(words)), words),
            slot_count,
            tile_steps,
            self._scratch_nbytes * (moves != 0),
            len(words),
            words.tobytes(),
        )

    def _prefers_parallel_launches(self) -> bool:
        """Whether there are too few tiles for the threads, which should then share each launch."""
        threads = self._thread_count
        round_count = math.ceil(self.tile_count / threads)
        shared_cost = sum(
            min(launch.work, launch.work / threads + SYNCHRONIZATION_COST)
            for launch in self.launches
        )
        return threads > 1 and self.tile_count * shared_cost < round_count * self.get_work()


def _look_up_addresses(words: np.ndarray, entries: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """For each word, the value of the entry whose memory it points into, or 0."""
    rows = sorted((get_address(memory), memory.nbytes, value) for memory, value in entries)
    starts, sizes, values = np.array([(0, 0, 0), *rows], np.int64).T
    indices = np.maximum(np.searchsorted(starts, words, "right") - 1, 0)
    return np.where((words >= 0) & (words - starts[indices] < sizes[indices]), values[indices], 0)
