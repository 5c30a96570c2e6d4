"""A stand-in for CuPy, cuBLAS and cuDNN that computes on the CPU."""

import types

import numpy as np

from . import arrays, runtime

cupy = types.ModuleType("cupy")
vars(cupy).update(
    __getattr__=arrays.get_module_attribute,
    ndarray=arrays.ndarray,
    array=arrays.array,
    asarray=arrays.asarray,
    asnumpy=lambda x: x.get() if isinstance(x, arrays.ndarray) else np.asarray(x),
    RawKernel=runtime.RawKernel,
    is_available=lambda: True,
    lib=types.SimpleNamespace(stride_tricks=types.SimpleNamespace(as_strided=arrays.as_strided)),
    cuda=runtime.cuda,
)
