"""The memory that the graphs of one traced function share."""

from typing import Any

import numpy as np

from optim.runtime import Array, Shape
from optim.runtime.cuda.driver import device_scope, get_cupy
from optim.runtime.memory import aligned_bytes

GROWTH_FACTOR = 1.25  # bounds how often ever larger shapes invalidate the other graphs


class Block:
    """Uninitialized memory on the CPU (`device` is None) or on a GPU."""

    def __init__(self, nbytes: int, device: int | None) -> None:
        self.nbytes = nbytes
        self.device = device
        with device_scope(device):
            self.memory: Any = (
                aligned_bytes(nbytes) if device is None else get_cupy().cuda.alloc(nbytes)
            )

    def get_array(self, offset: int, shape: Shape, strides: Shape | None, dtype: np.dtype) -> Array:
        if self.device is None:
            return np.ndarray(shape, dtype, self.memory, offset, strides)
        return get_cupy().ndarray(shape, dtype, self.memory + offset, strides)


class ScratchPool:
    """Temporary memory that a backend allocates within one operation. The next reuses it."""

    def __init__(self, device: int | None) -> None:
        self._device = device
        self._blocks: list[Block] = []
        self._free_blocks: list[Block] = []

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def release_all(self) -> None:
        self._free_blocks = list(self._blocks)

    def allocate(self, nbytes: int) -> Block:
        """The smallest free block of at least `nbytes`. Launches hold addresses, so none moves."""
        fitting = [block for block in self._free_blocks if block.nbytes >= nbytes]
        if fitting:
            block = min(fitting, key=lambda block: block.nbytes)
            self._free_blocks.remove(block)
            return block
        largest = max((block.nbytes for block in self._free_blocks), default=0)
        block = Block(max(nbytes, min(2 * largest, int(GROWTH_FACTOR * nbytes))), self._device)
        self._blocks.append(block)
        return block


class Arena:
    """Two blocks: one for the results of a graph, and one for its inputs and intermediates.

    Only one graph runs at a time, so every shape uses the same memory. Results lie apart, so that
    loading an input can never overwrite the previous call's result, which may be the source.
    """

    def __init__(self, device: int | None, scratch: ScratchPool | None = None) -> None:
        self.device = device
        self.scratch = scratch or ScratchPool(device)
        self.owner: object = None
        """For a caller that reuses results across calls: whose results the arena now holds."""
        self.work_block = Block(0, device)
        self.result_block = Block(0, device)

    @property
    def nbytes(self) -> int:
        return self.work_block.nbytes + self.result_block.nbytes

    def can_hold(self, work_nbytes: int, result_nbytes: int) -> bool:
        return work_nbytes <= self.work_block.nbytes and result_nbytes <= self.result_block.nbytes

    def reserve(self, work_nbytes: int, result_nbytes: int) -> None:
        """Replace the blocks that are too small. Graphs that use the old ones keep them alive."""
        for name, nbytes in (("work_block", work_nbytes), ("result_block", result_nbytes)):
            if nbytes > (old_nbytes := getattr(self, name).nbytes):
                setattr(self, name, Block(0, self.device))  # frees the old block first
                setattr(
                    self, name, Block(max(nbytes, int(GROWTH_FACTOR * old_nbytes)), self.device)
                )
