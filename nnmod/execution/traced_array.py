"""The symbolic arrays that layers receive during tracing."""

import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from optim.runtime import Shape, UntraceableError
from optim.runtime.arrays import SymbolicArray
from optim.runtime.memory import get_address

from .graph import Buffer, View

_VIEW_FUNCTIONS = frozenset(
    {
        np.broadcast_to,
        np.expand_dims,
        np.flip,
        np.moveaxis,
        np.squeeze,
        np.swapaxes,
        np.transpose,
        np.lib.stride_tricks.sliding_window_view,
    }
)
_SHAPE_FUNCTIONS = frozenset({np.ndim, np.shape, np.size})
_BASIC_INDEX_TYPES = int, np.integer, slice, types.NoneType, types.EllipsisType


class TracedArray(SymbolicArray, NDArrayOperatorsMixin):
    """An array that has a shape, a dtype and strides, but no values.

    It supports the operations that return a view. Any other raises `UntraceableError`, so a layer
    cannot compute something that its graph would omit. NumPy derives each view's layout from
    `shadow`, an array of the same layout whose values are never read.
    """

    def __init__(self, buffer: Buffer, shadow: np.ndarray, origin: int, device: int | None) -> None:
        self.device_index = device
        self.shape: Shape = shadow.shape
        self.strides: Shape = shadow.strides
        self.dtype = shadow.dtype
        self.ndim = shadow.ndim
        self.size = shadow.size
        self.itemsize = shadow.itemsize
        self.nbytes = shadow.nbytes
        self.flags = shadow.flags
        self._buffer = buffer
        self._shadow = shadow
        self._origin = origin  # the address that `shadow` would have at offset 0

    def to_view(self) -> View:
        offset = get_address(self._shadow) - self._origin if self.size else 0
        return View(self._buffer, offset, self.shape, self.strides, self.dtype)

    def _wrap_shadow(self, shadow: object) -> TracedArray:
        if type(shadow) is not np.ndarray:
            self._reject_operation("reading an element")
        return TracedArray(self._buffer, shadow, self._origin, self.device_index)

    def _reject_operation(self, description: str) -> NoReturn:
        raise UntraceableError(f"{description} needs the values of a traced array of {self.shape}")

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    @property
    def device(self) -> object:
        return "cpu" if self.device_index is None else types.SimpleNamespace(id=self.device_index)

    @property
    def T(self) -> TracedArray:
        return self._wrap_shadow(self._shadow.T)

    @property
    def mT(self) -> TracedArray:
        return self._wrap_shadow(self._shadow.mT)

    def transpose(self, *axes: Any) -> TracedArray:
        return self._wrap_shadow(self._shadow.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> TracedArray:
        return self._wrap_shadow(self._shadow.swapaxes(first, second))

    def squeeze(self, axis: int | Shape | None = None) -> TracedArray:
        return self._wrap_shadow(self._shadow.squeeze(axis))

    def reshape(self, *shape: Any) -> TracedArray:
        np.broadcast_to(0, self.shape).reshape(*shape)  # raises ValueError if the sizes differ
        try:
            return self._wrap_shadow(self._shadow.reshape(*shape, copy=False))
        except ValueError:
            self._reject_operation("a reshape that copies")

    def as_strided(self, shape: Shape, strides: Shape) -> TracedArray:
        return self._wrap_shadow(np.lib.stride_tricks.as_strided(self._shadow, shape, strides))

    def __len__(self) -> int:
        return len(self._shadow)

    def __iter__(self) -> Iterator[TracedArray]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> TracedArray:
        for entry in index if type(index) is tuple else (index,):
            if not isinstance(entry, _BASIC_INDEX_TYPES) or isinstance(entry, bool):
                self._reject_operation("advanced indexing")
        return self._wrap_shadow(self._shadow[index])

    def __array_function__(
        self,
        function: Callable[..., object],
        array_types: Collection[type],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if args and args[0] is self:
            if function in _SHAPE_FUNCTIONS:
                return function(self._shadow, *args[1:], **kwargs)
            if function in _VIEW_FUNCTIONS:
                return self._wrap_shadow(function(self._shadow, *args[1:], **kwargs))
        self._reject_operation(f"np.{function.__name__}")

    def __array_ufunc__(self, ufunc: np.ufunc, *args: object, **kwargs: object) -> NoReturn:
        self._reject_operation(f"np.{ufunc.__name__}")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        self._reject_operation("conversion")

    __bool__ = __float__ = __int__ = __array__

    def __setitem__(self, index: object, value: object) -> NoReturn:
        self._reject_operation("assignment")

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and (name == "get" or hasattr(np.ndarray, name)):
            self._reject_operation(f"the attribute {name!r}")
        raise AttributeError(f"a traced array has no attribute {name!r}")
