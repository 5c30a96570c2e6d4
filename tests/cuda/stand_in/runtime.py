"""The stand-in's `cupy.cuda`: two devices whose memory is NumPy's, with streams and kernels.

Work runs when it is enqueued, or when the graph that captured it is launched. New memory is filled
with NaN, and guard bytes around it reveal writes out of bounds.
"""

import ctypes
import functools
import itertools
import types
import weakref
from typing import ClassVar

import numpy as np

from . import emulator

GUARD_BYTES = 512  # before and after each allocation


class State:
    device = 0
    stream = None
    captured_work = None  # a list during capture
    overrun_count = 0  # of freed allocations whose guard bytes were overwritten
    sources: ClassVar = {}  # of the kernels that were launched


def assert_not_capturing():
    assert State.captured_work is None, "not allowed during capture"


def enqueue_work(work, stream_pointer):
    if State.captured_work is None:
        work()
    else:
        assert stream_pointer == State.stream.ptr, "launched on a stream that is not captured"
        State.captured_work.append(work)


class Memory:
    def __init__(self, size):
        assert_not_capturing()
        self.size = -(-size // 512) * 512
        self.device_id = State.device
        block = np.full(self.size + 3 * GUARD_BYTES, 255, np.uint8)
        start = GUARD_BYTES + -block.ctypes.data % 512
        self.ptr = block.ctypes.data + start
        weakref.finalize(self, _free_block, block, start, size).atexit = False


def _free_block(block, start, size):
    State.overrun_count += min(block[:start].min(), block[start + size :].min()) != 255
    block.fill(255)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr = ptr
        self.size = size
        self.device_id = device_id
        self._owner = owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.ptr + offset
        self.device_id = mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_device_async(self, source, size):
        self.copy_from_host_async(source.ptr, size)

    def copy_from_host_async(self, address, size, stream=None):
        assert_not_capturing()
        ctypes.memmove(self.ptr, address, size)


def alloc(size):
    return MemoryPointer(Memory(size), 0)


class PinnedMemory(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


class Device:
    synchronize = staticmethod(assert_not_capturing)

    def __init__(self, id=None):
        self.id = State.device if id is None else id

    def __enter__(self):
        self._previous = State.device
        State.device = self.id

    def __exit__(self, *error):
        State.device = self._previous


class Event:
    synchronize = staticmethod(assert_not_capturing)

    def __init__(self, disable_timing=False):
        self._device = State.device

    def record(self, stream=None):
        assert State.device == self._device


class Stream:
    synchronize = staticmethod(assert_not_capturing)
    _pointers = itertools.count(1)

    def __init__(self, non_blocking=False):
        self.ptr = next(self._pointers)

    def __enter__(self):
        self._previous = State.stream
        State.stream = self
        return self

    def __exit__(self, *error):
        State.stream = self._previous

    def wait_event(self, event):
        assert_not_capturing()

    def is_capturing(self):
        return State.captured_work is not None

    def begin_capture(self):
        assert_not_capturing()
        State.captured_work = []

    def end_capture(self):
        nodes = State.captured_work
        device = State.device
        State.captured_work = None

        def launch_graph():
            assert State.device == device
            for work in nodes:
                work()

        return types.SimpleNamespace(launch=launch_graph)


_kernels = []  # a function's pointer is its index


class RawKernel:
    def __init__(self, code, name):
        assert_not_capturing()
        self.kernel = types.SimpleNamespace(ptr=len(_kernels))
        _kernels.append((code, name, State.device))


def launch_kernel(function, *arguments):
    *grid, block_size, block_height, block_depth, shared_bytes, stream, parameters, extra = (
        arguments
    )
    assert (grid[2], block_height, block_depth, shared_bytes, extra) == (1, 1, 1, 0, 0)
    source, name, device = _kernels[function]
    assert device == State.device, "the kernel belongs to another device"
    State.sources[source] = None
    kernel = emulator.compile_kernel(source, name, block_size)
    record_address = ctypes.c_void_p.from_address(parameters).value
    record = ctypes.string_at(record_address, kernel.argument_size)
    enqueue_work(functools.partial(kernel.run_grid, *grid[:2], record), stream)


_DEFAULT_STREAM = Stream()

cuda = types.SimpleNamespace(
    alloc=alloc,
    alloc_pinned_memory=PinnedMemory,
    get_current_stream=lambda: State.stream or _DEFAULT_STREAM,
    Device=Device,
    Event=Event,
    MemoryPointer=MemoryPointer,
    PinnedMemory=PinnedMemory,
    PinnedMemoryPointer=lambda memory, offset: memory,
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    driver=types.SimpleNamespace(launchKernel=launch_kernel),
    runtime=types.SimpleNamespace(
        deviceSynchronize=assert_not_capturing,
        getDevice=lambda: State.device,
        getDeviceCount=lambda: 2,
        setDevice=functools.partial(setattr, State, "device"),
    ),
)
