"""A compiled version of the reference generator, with identical results."""

import numpy as np

from optim.runtime.cpu.atomics import Pointer
from optim.runtime.cpu.compiler import inline
from optim.runtime.cpu.launch import kernel
from optim.runtime.cpu.target import VECTOR_BYTES
from optim.runtime.cpu.vectors import load, store, to_float

from ..reference.random import COUNTER, UNIT_SCALE, hash32
from .layout import ceil_divide

ELEMENTS_PER_TASK = 4096
LANES = VECTOR_BYTES  # four registers of 32-bit integers
_LANE_INDICES = np.arange(LANES, dtype=np.uint32)
_compiled_hash32 = inline(hash32)


@kernel
def _fill_uniform(
    start: int, stop: int, out: Pointer, size: int, state: Pointer, lane_indices: Pointer
) -> None:
    first_key = _compiled_hash32(state[0] + state[COUNTER])
    second_key = _compiled_hash32(state[1] + first_key + (state[COUNTER] >> 32))
    offsets = load(lane_indices, 0, LANES, LANES)
    for index in range(start * ELEMENTS_PER_TASK, min(stop * ELEMENTS_PER_TASK, size), LANES):
        bits = _compiled_hash32(_compiled_hash32(offsets + (index + first_key)) ^ second_key)
        store(out, index, to_float(bits >> 8, out) * UNIT_SCALE, min(size - index, LANES))


@kernel
def _increment_counter(start: int, stop: int, state: Pointer) -> None:
    state[COUNTER] += 1


def uniform(out: np.ndarray, state: np.ndarray) -> None:
    task_count = ceil_divide(out.size, ELEMENTS_PER_TASK)
    _fill_uniform(task_count, out.size, out, out.size, state, _LANE_INDICES)
    _increment_counter(1, 0, state)
