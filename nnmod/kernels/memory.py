"""Where an array lies, on either device."""

from typing import Any

import numpy as np

from optim.runtime.memory import get_address as get_host_address


def get_address(array: Any) -> int:
    return get_host_address(array) if isinstance(array, np.ndarray) else array.data.ptr


def get_allocation(array: Any) -> object:
    """The object that owns the memory of `array`. CuPy's strided views have no `base`."""
    if not isinstance(array, np.ndarray):
        return array.data.mem
    while (
        base := array.obj if type(array) is memoryview else getattr(array, "base", None)
    ) is not None:
        array = base
    return array


def get_allocation_id(array: Any) -> int:
    """The same number for all arrays in one block of memory."""
    return id(get_allocation(array))
