"""The imported CuPy module, its current device, and the attributes that only its arrays have."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any


def get_cupy() -> ModuleType:
    """The CuPy module, which is already imported wherever a GPU array exists."""
    return sys.modules["cupy"]


def get_current_device() -> int:
    return sys.modules["cupy"].cuda.runtime.getDevice()


def get_device_address(array: Any) -> int:
    """The address of the first element of a CuPy array."""
    return array.data.ptr


def get_device_id(array: Any) -> int:
    """The index of the GPU that holds a CuPy array."""
    return array.data.device_id


def get_common_device(arrays: Iterable[object]) -> int:
    """The index of the GPU that holds all `arrays`. Raises TypeError if they are on several."""
    devices = set(map(get_device_id, arrays))
    if len(devices) > 1:
        raise TypeError(f"got arrays on the GPUs {sorted(devices)}; move them to one")
    return devices.pop()


def copy_dense_array(array: Any) -> Any:
    """`array.copy()` for an array in C order, in a fifth of the host's time."""
    cupy = sys.modules["cupy"]
    if array.data.device_id != cupy.cuda.runtime.getDevice():
        with device_scope(array.data.device_id):
            return copy_dense_array(array)
    result = cupy.ndarray(array.shape, array.dtype)
    result.data.copy_from_device_async(array.data, result.nbytes)
    return result


class device_scope:
    """A context in which `device` is CuPy's current device. None keeps the current one."""

    __slots__ = ("_device", "_previous_device")

    def __init__(self, device: int | None) -> None:
        self._device = device
        self._previous_device = device

    def __enter__(self) -> None:
        if self._device is not None:
            runtime = get_cupy().cuda.runtime
            self._previous_device = runtime.getDevice()
            if self._previous_device != self._device:
                runtime.setDevice(self._device)

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if self._previous_device != self._device:
            get_cupy().cuda.runtime.setDevice(self._previous_device)
