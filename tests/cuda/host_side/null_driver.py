"""A CUDA runtime and driver for the real CuPy, whose kernels do nothing.

Device memory is host memory, and copies are real. The device is infinitely slow: an event completes
only when the host waits for it. Every call is logged. `install` must precede the import of CuPy.
"""

import ctypes
import itertools
import mmap
import os
import threading
import types
from typing import NamedTuple

OUT_OF_MEMORY = 2
NOT_READY = 600
NOT_ALLOWED_DURING_CAPTURE = 900
INVALID_CONTEXT = 201
PINNED, DEVICE = 1, 2  # cudaMemoryType
# By cudaDeviceAttr: threads and shared memory per block, warp size, multiprocessors, capability.
DEVICE_ATTRIBUTES = {1: 1024, 8: 49152, 10: 32, 16: 132, 75: 9, 76: 0}

_C_TYPES = {"i": ctypes.c_int, "w": ctypes.c_size_t}  # w: a pointer, a handle or a size


class Call(NamedTuple):
    name: str
    arguments: tuple


class Allocation(NamedTuple):
    memory: mmap.mmap
    size: int
    kind: int
    device: int


class _ThreadState(threading.local):
    device = 0
    has_context = False


state = types.SimpleNamespace(
    calls=[],  # outside captures; a launch has its kernel's name
    captured_calls=None,  # a list during capture
    graphs={},  # the calls of each graph
    allocations={},
    kernel_names={},
    pending_events=[],
    memory_limit=float("inf"),
    statuses={},  # by function name, the error to return after the function has run
)
_thread = _ThreadState()
_handles = itertools.count(16)
_functions = {}


def count_bytes(kind):
    return sum(block.size for block in state.allocations.values() if block.kind == kind)


def _write_value(address, value, c_type=ctypes.c_size_t):
    c_type.from_address(address).value = value


def _export(signature, names, is_logged=False, is_capturable=True):
    """Register a C function under `names`. `signature` has a key of _C_TYPES per argument."""

    def register_function(function):
        for name in names.split():

            def call_function(*arguments, name=name):
                if not is_capturable and state.captured_calls is not None:
                    return NOT_ALLOWED_DURING_CAPTURE
                if is_logged:
                    log_call(name, arguments)
                return function(*arguments) or state.statuses.get(name, 0)

            prototype = ctypes.CFUNCTYPE(ctypes.c_int, *map(_C_TYPES.get, signature))
            _functions[name] = prototype(call_function)

    return register_function


def log_call(name, arguments=()):
    calls = state.calls if state.captured_calls is None else state.captured_calls
    calls.append(Call(name, arguments))


# Devices


def _export_constant(names, value):
    _export("w", names)(lambda out: _write_value(out, value, ctypes.c_int))


_export_constant("cudaGetDeviceCount", 2)
_export_constant("cudaDriverGetVersion cudaRuntimeGetVersion", 13000)
_export("", "default")(lambda: 0)


@_export("w", "cudaGetDevice")
def _get_device(out):
    _write_value(out, _thread.device, ctypes.c_int)


@_export("i", "cudaSetDevice")
def _set_device(device):
    _thread.device = device
    _thread.has_context = True


@_export("wi", "cudaDeviceGetAttribute")
def _get_attribute(out, attribute):
    _write_value(out, DEVICE_ATTRIBUTES.get(attribute, 1), ctypes.c_int)


@_export("w", "cudaStreamCreateWithFlags cudaStreamCreateWithPriority cudaEventCreateWithFlags")
def _create_handle(out):
    _write_value(out, next(_handles))


_export("w", "cuModuleLoadData cuCtxGetCurrent")(lambda out: _write_value(out, 1))

# Memory


def _allocate_block(out, size, kind):
    if kind == DEVICE and count_bytes(DEVICE) + size > state.memory_limit:
        return OUT_OF_MEMORY
    memory = mmap.mmap(-1, size + 1)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    state.allocations[address] = Allocation(memory, size, kind, _thread.device)
    return _write_value(out, address)


_export("ww", "cudaMalloc", True, False)(lambda out, size: _allocate_block(out, size, DEVICE))
_export("ww", "cudaHostAlloc", True, False)(lambda out, size: _allocate_block(out, size, PINNED))


@_export("w", "cudaFree cudaFreeHost")
def _free_block(address):
    _thread.has_context = True  # CuPy frees a null pointer for this effect
    state.allocations.pop(address, None)


@_export("ww", "cudaPointerGetAttributes")
def _get_pointer_attributes(out, address):
    blocks = [b for start, b in state.allocations.items() if start <= address < start + b.size]
    (ctypes.c_int * 2).from_address(out)[:] = (
        (blocks[0].kind, blocks[0].device) if blocks else (0, 0)
    )
    (ctypes.c_size_t * 2).from_address(out + 8)[:] = address, address


def _copy_bytes(destination, source, size, kind=0, stream=0):
    ctypes.memmove(destination, source, size)


_export("wwwi", "cudaMemcpy", True, False)(_copy_bytes)
_export("wwwiw", "cudaMemcpyAsync", True)(_copy_bytes)


@_export("wiw", "cudaMemset cudaMemsetAsync", True)
def _set_bytes(address, value, size):
    ctypes.memset(address, value, size)


# Events and streams


@_export("ww", "cudaEventRecord", True)
def _record_event(event, stream):
    state.pending_events = [*(other for other in state.pending_events if other != event), event]


@_export("w", "cudaEventSynchronize", True, False)
def _wait_for_event(event):
    if event in state.pending_events:
        del state.pending_events[: state.pending_events.index(event) + 1]


_export("w", "cudaEventQuery")(lambda event: NOT_READY * (event in state.pending_events))
_export("ww", "cudaStreamWaitEvent", True)(lambda stream, event: 0)
_export("", "cudaStreamSynchronize cudaDeviceSynchronize", True, False)(
    lambda: state.pending_events.clear()
)

# Kernels and graphs


@_export("www", "cuModuleGetFunction")
def _get_function(out, module, name):
    _write_value(out, handle := next(_handles))
    state.kernel_names[handle] = ctypes.string_at(name).decode()


@_export("wiiiiiiiww", "cuLaunchKernel")
def _launch_kernel(function, *arguments):
    *dimensions, _, stream, parameters = arguments
    if not _thread.has_context:
        return INVALID_CONTEXT
    record = ctypes.c_size_t.from_address(parameters).value
    first_field = ctypes.c_size_t.from_address(record).value
    return log_call(state.kernel_names[function], (stream, first_field, dimensions))


@_export("", "cudaStreamBeginCapture", is_capturable=False)
def _begin_capture():
    state.captured_calls = []


@_export("ww", "cudaStreamIsCapturing")
def _get_capture_status(stream, out):
    _write_value(out, state.captured_calls is not None, ctypes.c_int)


@_export("ww", "cudaStreamEndCapture")
def _end_capture(stream, out):
    _write_value(out, handle := next(_handles))
    state.graphs[handle] = state.captured_calls
    state.captured_calls = None


_export("ww", "cudaGraphInstantiate")(_write_value)
_export("ww", "cudaGraphLaunch", True)(lambda graph, stream: 0)


class NullLibrary:
    """A cuBLAS or cuDNN whose functions succeed. Products and convolutions are logged."""

    def __getattr__(self, name):
        is_logged = name.startswith(("cublasGemm", "cudnnConvolution"))
        return lambda *arguments: log_call(name, arguments) if is_logged else 0


def install():
    """Replace the C functions that CuPy imports from cuda-bindings, and skip compilation."""
    from cuda.bindings import cydriver, cyruntime

    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    set_pointer = prototype(("PyCapsule_SetPointer", ctypes.pythonapi))
    for name, capsule in (cydriver.__pyx_capi__ | cyruntime.__pyx_capi__).items():
        if name.startswith("cu") and "GetError" not in name:
            function = _functions.get(name, _functions["default"])
            set_pointer(capsule, ctypes.cast(function, ctypes.c_void_p))
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB has its own copy of the runtime

    import cupy

    def load_empty_module(*arguments, **options):
        module = cupy.cuda.Module()
        module.load(b"\0")
        return module

    cupy.cuda.compiler._compile_module_with_cache = load_empty_module
