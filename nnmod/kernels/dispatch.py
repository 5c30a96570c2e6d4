"""Choosing the backend of a primitive, and converting its operands."""

import functools
import importlib
from typing import Any

import numpy as np

from optim.runtime import Array, invalidate_trace, is_array, on_gpu
from optim.runtime.arrays import FLOATS
from optim.runtime.context import TRACER, USE_REFERENCE

from .backend import Backend


@functools.cache
def load_backend(name: str) -> Any:
    """The package "reference", "cpu" or "cuda". Importing one is slow, so it is deferred."""
    return importlib.import_module(f"{__package__}.{name}")


def get_backend(*arguments: object) -> Backend:
    """The backend for the arrays among `arguments`. The first argument decides the device."""
    if USE_REFERENCE.get() or not all(map(has_kernels_for, filter(is_array, arguments))):
        if TRACER.get() is None:
            invalidate_trace()
        return load_backend("reference")
    return load_backend("cuda" if on_gpu(arguments[0]) else "cpu")


def has_kernels_for(array: Array) -> bool:
    """Whether compiled kernels can address the array."""
    dtype = array.dtype
    is_supported = dtype in FLOATS or (dtype.kind in "iu" and dtype.isnative)
    return (
        is_supported and array.size > 0 and (type(array) is not np.ndarray or array.flags.aligned)
    )


def convert_operands(first: Array, *others: Array | None) -> list[Any]:
    """The arrays in the float dtype of `first`, which must be on the same kind of device."""
    dtype = first.dtype if first.dtype in FLOATS else FLOATS[0]
    results = []
    for array in (first, *others):
        if array is not None:
            if type(array) is not type(first) and on_gpu(array) != on_gpu(first):
                raise TypeError("got arrays on both the CPU and the GPU; move them to one device")
            if array.dtype != dtype or not (on_gpu(array) or array.flags.aligned):
                invalidate_trace()
                array = array.astype(dtype)
        results.append(array)
    return results


def validate_destination(out: Array, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ValueError(f"cannot write a result of shape {shape} into an array of {out.shape}")
    if out.dtype not in FLOATS or not (on_gpu(out) or (out.flags.writeable and out.flags.aligned)):
        raise ValueError(
            f"the array to be updated must be a writable float32 or float64 one, got {out.dtype}"
        )
