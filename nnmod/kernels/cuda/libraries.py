"""Calling cuBLAS and cuDNN through ctypes.

CuPy has no cuDNN binding, and its cuBLAS binding raises during stream capture.
A Python int is passed as a C int; any other argument must be wrapped in its ctypes class.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import c_void_p
from typing import NamedTuple

from optim.runtime import Array
from optim.runtime.cuda.driver import device_scope, get_cupy, get_device_address

_INSTALL_COMMAND = (
    'pip install ".[cuda12]"  or  ".[cuda13]"  in nnmod\'s source directory, '
    "for the CUDA version that nvidia-smi shows"
)


class UnsupportedCaseError(RuntimeError):
    """The library has no kernel for these shapes or this layout. Nothing was launched."""


class InstallationError(RuntimeError):
    """The library cannot work with this driver, GPU or installation. Nothing was launched."""


class _Api(NamedTuple):
    """The function names, without the library's prefix, and the status codes of one library."""

    create_handle: str
    set_stream: str
    describe_status: str
    unsupported_statuses: range
    out_of_memory_statuses: tuple[int, ...]
    installation_faults: dict[int, str]  # the cause and the remedy, by status


_APIS = {
    "cublas": _Api("Create_v2", "SetStream_v2", "GetStatusString", range(15, 16), (3,), {}),
    "cudnn": _Api(
        "Create",
        "SetStream",
        "GetErrorString",
        range(3000, 4000),
        (4003, 4004),
        {
            3005: "the NVIDIA driver is too old for this cuDNN. Update the driver",
            3006: f"the CUDA runtime does not match this cuDNN. Run  {_INSTALL_COMMAND}",
            3007: "this cuDNN does not support the GPU's architecture. Install a cuDNN that does; "
            'GPUs older than Turing need the extra "cuda12"',
            3008: f"cuDNN cannot find libcuda or NVRTC. Run  {_INSTALL_COMMAND}",
            3009: "one of cuDNN's sublibraries is missing. Remove other cuDNN versions from the "
            f"library search path and run  {_INSTALL_COMMAND}",
        },
    ),
}


@functools.cache
def load(library_name: str) -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib(library_name).abs_path)
    except (ImportError, RuntimeError, ValueError) as error:
        raise ImportError(
            f"NVIDIA's library {library_name} could not be loaded ({error}). "
            f"Run  {_INSTALL_COMMAND}"
        ) from error


def call_function(library_name: str, function_name: str, *arguments: object) -> None:
    """Call `function_name`, which omits the library's prefix, and raise if it fails."""
    library = load(library_name)
    status = getattr(library, library_name + function_name)(*arguments)
    if not status:
        return
    api = _APIS[library_name]
    describe_status = getattr(library, library_name + api.describe_status)
    describe_status.restype = ctypes.c_char_p
    description = describe_status(status).decode()
    if status in api.installation_faults:
        raise InstallationError(f"{description}: {api.installation_faults[status]}")
    message = f"{library_name}{function_name} failed: {description}"
    if status in api.out_of_memory_statuses:
        raise MemoryError(message)
    if status in api.unsupported_statuses:
        raise UnsupportedCaseError(message)
    raise RuntimeError(message)


def create_object(library_name: str, function_name: str) -> c_void_p:
    """Call a function that returns a new handle or descriptor through its only argument."""
    pointer = c_void_p()
    call_function(library_name, function_name, ctypes.pointer(pointer))
    return pointer


type FunctionCall = tuple[str, Sequence[object]]  # a name, and the arguments after the handle


class Handle:
    """A library's handle for one device, which threads use one at a time."""

    def __init__(self, library_name: str, device: int) -> None:
        self._library_name = library_name
        self._device = device
        self._lock = threading.Lock()
        with device_scope(device):
            self._pointer = create_object(library_name, _APIS[library_name].create_handle)

    def call_functions(self, *calls: FunctionCall) -> None:
        """Bind the handle to the current stream, then make `calls` in order."""
        library_name = self._library_name
        with device_scope(self._device), self._lock:
            stream = c_void_p(get_cupy().cuda.get_current_stream().ptr)
            call_function(library_name, _APIS[library_name].set_stream, self._pointer, stream)
            for function_name, arguments in calls:
                call_function(library_name, function_name, self._pointer, *arguments)


get_handle = functools.cache(Handle)


def get_pointer(array: Array) -> c_void_p:
    return c_void_p(get_device_address(array))


def create_scalar_pointer(value: float, like: Array) -> object:
    """A host pointer to `value`, in the dtype of `like`."""
    return ctypes.pointer(ctypes.c_float(value) if like.itemsize == 4 else ctypes.c_double(value))
