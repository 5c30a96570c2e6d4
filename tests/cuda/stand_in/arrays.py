"""The stand-in's arrays and array functions, which NumPy computes.

They reject what CuPy rejects: host arrays as operands, implicit conversion, computation on a device
that is not current, and any call during stream capture.
"""

import ctypes
import functools
import operator
import types

import numpy as np

from .runtime import Device, MemoryPointer, State, alloc, assert_not_capturing

# The public NumPy functions and array methods that CuPy 14.3 lacks.
_MISSING_NAMES = """
block bmat busday_count einsum_path errstate frompyfunc geomspace geterr histogram_bin_edges
insert matrix matvec nanpercentile nanquantile ndenumerate nditer seterr spacing unstack vecdot
vecmat ma emath True_ False_ random lib ctypes getfield resize setfield setflags to_device
"""
MISSING_NAMES = set(_MISSING_NAMES.split())
HOST_FUNCTIONS = {"ndindex", "broadcast_shapes", "result_type", "can_cast", "issubdtype"}
_BINARY_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"


def view_memory(pointer, shape, dtype, strides=None):
    """A NumPy view of the memory at `pointer`."""
    dtype = np.dtype(dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(pointer), dtype)
    if strides is None:
        strides = [dtype.itemsize * int(np.prod(shape[i + 1 :])) for i in range(len(shape))]
    return np.lib.stride_tricks.as_strided(first, shape, strides)


def _upload_array(values):
    values = np.array(values, order="K")
    if values.dtype.kind not in "fiubc":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    result = ndarray(values.shape, values.dtype, alloc(values.nbytes), values.strides)
    result._values[...] = values
    return result


def _unwrap_arrays(value, operands):
    if isinstance(value, ndarray):
        operands.append(value)
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (list, tuple):
        return type(value)(_unwrap_arrays(item, operands) for item in value)
    return value


def _wrap_arrays(value, operands):
    if isinstance(value, list | tuple):
        items = [_wrap_arrays(item, operands) for item in value]
        return items if type(value) is list else tuple(items)
    if isinstance(value, np.ndarray):
        for array in operands:
            if value is array._values:
                return array
            start = value.ctypes.data
            memory = array.data.mem
            if memory.ptr <= start <= memory.ptr + memory.size and value.base is not None:
                pointer = MemoryPointer(memory, start - memory.ptr)
                view = ndarray(value.shape, value.dtype, pointer, value.strides)
                view.base = array if array.base is None else array.base
                return view
    elif not isinstance(value, np.generic):
        return value
    _check_current_device(operands)
    return _upload_array(value)


def _check_current_device(arrays):
    assert_not_capturing()
    if any(array.device.id != State.device for array in arrays):
        raise ValueError("The device where the array resides is different from the current device")


def _wrap_function(function, writes=False):
    def call_on_device(*arguments, **options):
        operands = []
        arguments = _unwrap_arrays(arguments, operands)
        options = {name: _unwrap_arrays(value, operands) for name, value in options.items()}
        if writes or "out" in options:
            _check_current_device(operands)
        with np.errstate(all="ignore"):
            return _wrap_arrays(function(*arguments, **options), operands)

    return call_on_device


def _unwrap_index(key):
    """CuPy takes host arrays as indices."""
    if type(key) is tuple:
        return tuple(map(_unwrap_index, key))
    if isinstance(key, ndarray):
        return key._values
    return key


class ndarray:
    __hash__ = None
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.data = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self._values = view_memory(self.data.ptr, tuple(shape), dtype, strides)
        self.base = None
        for name in ("shape", "strides", "dtype", "size", "ndim", "itemsize", "nbytes"):
            setattr(self, name, getattr(self._values, name))
        flags = self._values.flags
        self.flags = types.SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
        )
        self.device = Device(self.data.mem.device_id)

    def __getattr__(self, name):
        if name[0] == "_" or name in MISSING_NAMES or not callable(getattr(np.ndarray, name)):
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        return functools.partial(_wrap_function(getattr(np.ndarray, name), name == "fill"), self)

    T = property(lambda self: self.transpose())

    def get(self):
        assert_not_capturing()
        return self._values.copy()

    def set(self, values):
        assert type(values) is np.ndarray
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        self._values[...] = values

    def copy(self, order="C"):
        with self.device:
            return _upload_array(self._values.copy(order))

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __getitem__(self, key):
        parts = _unwrap_index(key if type(key) is tuple else (key,))
        # With an ellipsis the result is a view, even if it is 0-d.
        index = parts if any(part is ... for part in parts) else (*parts, ...)
        return _wrap_arrays(self._values[index], [self])

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple):
            raise TypeError(f"Unsupported type {type(value)}")
        _wrap_function(lambda array, new: array.__setitem__(_unwrap_index(key), new), True)(
            self, value
        )

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _wrap_function(getattr(ufunc, method), method == "at")(*inputs, **options)

    def __array_function__(self, function, kinds, arguments, options):
        if function.__name__ in MISSING_NAMES:
            return NotImplemented
        return _wrap_function(function)(*arguments, **options)

    def __format__(self, format_spec):
        return format(self.get(), format_spec)

    def __reduce__(self):
        return array, (self.get(),)

    def __deepcopy__(self, memo):
        return self.copy()


for _type in (float, int, bool, repr, str):
    setattr(ndarray, f"__{_type.__name__}__", lambda self, kind=_type: kind(self.get()))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(ndarray, f"__{_name}__", _wrap_function(getattr(operator, _name)))
for _name in _BINARY_OPERATORS.split():
    for _prefix in ("", "r", "i"):
        _method_name = f"__{_prefix}{_name}__"
        setattr(
            ndarray, _method_name, _wrap_function(getattr(np.ndarray, _method_name), _prefix == "i")
        )


def array(values, dtype=None, order="K"):
    # CuPy stacks a list of its arrays only if none is an instance of a subclass.
    if type(values) is list and values and all(type(item) is ndarray for item in values):
        values = [item._values for item in values]
    elif isinstance(values, ndarray):
        values = values._values
    return _upload_array(np.array(values, dtype, order=order))


def asarray(values, dtype=None, order="K", *, blocking=False):
    if isinstance(values, ndarray) and values.device.id == State.device:
        return _wrap_function(np.asarray)(values, dtype, order)
    return array(values, dtype, order)


def as_strided(x, shape=None, strides=None):
    return ndarray(shape or x.shape, x.dtype, x.data, strides or x.strides)


def get_module_attribute(name):
    if name in MISSING_NAMES or name[0] == "_":
        raise AttributeError(f"module 'cupy' has no attribute {name!r}")
    value = getattr(np, name)
    if isinstance(value, type) or not callable(value) or name in HOST_FUNCTIONS:
        return value
    wrapper = _wrap_function(value, name in ("copyto", "put_along_axis", "put", "fill_diagonal"))
    if isinstance(value, np.ufunc):
        wrapper.at = _wrap_function(value.at, True)
    return wrapper
