"""Uploading batches through a ring of pinned buffers, so that a copy overlaps earlier kernels."""

import functools
import itertools
import threading
from typing import Any

import numpy as np

from optim.runtime.cuda.driver import device_scope, get_cupy

SLOT_COUNT = 3  # the host runs ahead of the GPU by at most this many uploads
MAX_UPLOAD_BYTES = 256 << 20  # bounds the memory of a slot
MAX_DIRECT_READ_BYTES = 64 << 10  # a kernel reads this much from pinned memory without a copy
GROWTH_FACTOR = 1.25


class UploadSlot:
    """The pinned buffer of one upload, its copy on the device, and the events that guard them."""

    def __init__(self) -> None:
        cuda = get_cupy().cuda
        self.host_bytes: np.ndarray = np.empty(0, np.uint8)
        self.host_address = 0
        self.device_memory: Any = None
        self.copied_event = cuda.Event(disable_timing=True)
        self.consumed_event = cuda.Event(disable_timing=True)

    def reserve_bytes(self, nbytes: int) -> None:
        """Replace both buffers, which no pending work may use."""
        cuda = get_cupy().cuda
        nbytes = max(nbytes, int(GROWTH_FACTOR * self.host_bytes.size), MAX_DIRECT_READ_BYTES)
        self.host_bytes = np.empty(0, np.uint8)  # stays consistent if an allocation fails
        self.device_memory = cuda.alloc(nbytes) if nbytes > MAX_DIRECT_READ_BYTES else None
        # Not from CuPy's pool, which rounds up to a power of two and keeps the old buffers.
        pinned = cuda.PinnedMemoryPointer(cuda.PinnedMemory(nbytes), 0)
        self.host_address = pinned.ptr
        self.host_bytes = np.frombuffer(pinned, np.uint8, nbytes)


class UploadRing:
    """The slots and the copy stream of one GPU, which must be the current device.

    With `lock` held, a caller acquires a slot, fills its `host_bytes`, calls `start_transfer`,
    launches the kernel that reads the data, and records the slot's `consumed_event`.
    """

    def __init__(self, device: int) -> None:
        self.lock = threading.Lock()
        with device_scope(device):
            self._copy_stream = get_cupy().cuda.Stream(non_blocking=True)
            self._slots = itertools.cycle([UploadSlot() for _ in range(SLOT_COUNT)])

    def acquire_slot(self, nbytes: int) -> UploadSlot:
        """The oldest slot, once the GPU has read its previous data."""
        slot = next(self._slots)
        slot.consumed_event.synchronize()
        if nbytes > slot.host_bytes.size:
            # CuPy's pool may return memory that pending kernels on the current stream still use.
            get_cupy().cuda.get_current_stream().synchronize()
            self._copy_stream.synchronize()
            slot.reserve_bytes(nbytes)
        return slot

    def start_transfer(self, slot: UploadSlot, nbytes: int) -> int:
        """The address at which later work on the current stream finds the slot's first `nbytes`."""
        if nbytes <= MAX_DIRECT_READ_BYTES:
            return slot.host_address  # valid on the device too, with unified addressing
        slot.device_memory.copy_from_host_async(slot.host_address, nbytes, self._copy_stream)
        slot.copied_event.record(self._copy_stream)
        get_cupy().cuda.get_current_stream().wait_event(slot.copied_event)
        return slot.device_memory.ptr


get_upload_ring = functools.cache(UploadRing)
