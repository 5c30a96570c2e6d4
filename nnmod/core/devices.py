"""Moving arrays between the host and a GPU."""

from types import ModuleType

from optim.runtime import Array, to_host
from optim.runtime.arrays import get_device as get_device
from optim.runtime.cuda.driver import device_scope


def cupy_for(device: int) -> ModuleType:
    """CuPy, once it is known that the device exists."""
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"the GPU needs CuPy, which could not be imported ({error}). In nnmod's directory run  "
            'pip install ".[cuda12]"  or  ".[cuda13]", for the CUDA version that nvidia-smi shows'
        ) from error
    cause = ""
    try:
        device_count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        device_count = 0
        cause = f" ({error})"
    if not device_count:
        raise RuntimeError(
            f"CuPy finds no GPU{cause}. Install NVIDIA's driver, and the extra cuda12 or cuda13 "
            "for the CUDA version that nvidia-smi shows"
        )
    if device not in range(device_count):
        raise ValueError(
            f"there is no GPU {device!r}: CuPy finds {device_count}, which count from 0"
        )
    return cupy


def use_device(device: int) -> None:
    """Make `device` this thread's current one, where CuPy puts the caller's own arrays."""
    cupy_for(device).cuda.runtime.setDevice(device)


def to_device(array: Array, device: int | None) -> Array:
    if device is None:
        return to_host(array)
    if get_device(array) == device:
        return array
    cupy = cupy_for(device)
    with device_scope(device):
        return cupy.asarray(array)


def copy_into(destination: Array, values: Array) -> None:
    """destination[...] = values, on whichever devices the two are."""
    with device_scope(device := get_device(destination)):
        destination[...] = to_device(values, device)
