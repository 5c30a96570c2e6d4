"""The symbolic arrays that `computeOutput` and `computeLoss` work on."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from optim.runtime import Array, Shape
from optim.runtime.trace import Traced

from ..core.axes import NO_ROLES, AxisRoles
from ..execution.traced_scalar import ScalarConsumer

if TYPE_CHECKING:
    from .graph import ExpressionGraph

type Implementation = Callable[..., Traced]

IMPLEMENTATIONS: dict[str, Implementation] = {}
"""By the name of a NumPy function or ufunc. The modules in `functions` fill it on import."""

_METHOD_NAMES = frozenset(
    {"all", "any", "argmax", "argmin", "astype", "clip", "copy", "cumsum", "diagonal", "dot"}
    | {"max", "mean", "min", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum"}
    | {"swapaxes", "take", "trace", "var"}
)
_UFUNC_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_NUMPY_MODULES = frozenset({"numpy", "numpy.linalg"})


def implements[Function: Implementation](*names: str) -> Callable[[Function], Function]:
    """Decorate the symbolic version of the NumPy functions `names`."""

    def register_function(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(names, function))
        return function

    return register_function


def _reject_function(name: str) -> NoReturn:
    raise TypeError(
        f"{name} is not supported in computeOutput or computeLoss; use the functions that "
        "docs/auto-modules.md lists, or call a child module that has its own updateGradInput"
    )


def call_function(name: str, /, *args: object, **kwargs: object) -> Traced:
    """Apply the NumPy function `name`. Raises TypeError for an unsupported function or argument."""
    if name not in IMPLEMENTATIONS:
        _reject_function(f"np.{name}")
    function = IMPLEMENTATIONS[name]
    if kwargs.pop("out", None) is not None:
        raise TypeError(f"np.{name} cannot write to an existing array; write `a = a + b`")
    try:
        return function(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"np.{name} is not supported with these arguments: {error}") from None
        raise


class Symbol(NDArrayOperatorsMixin, ScalarConsumer):
    """A node of an expression graph, with the interface of an immutable NumPy array.

    An elementwise result is deferred: it has an `operator` and `operands`, and gets its `array`
    and its `value_index` only when another kind of operation needs them.
    """

    def __init__(
        self,
        graph: ExpressionGraph,
        shape: Shape,
        roles: AxisRoles = NO_ROLES,
        is_boolean: bool = False,
    ) -> None:
        self.graph = graph
        self.shape = shape
        self.roles = roles
        self.is_boolean = is_boolean
        """Booleans are stored as the floats 0 and 1."""
        self.array: Array | None = None
        self.value_index = -1
        self.operator = ""
        self.operands: tuple[Symbol | float, ...] = ()

    def __repr__(self) -> str:
        return f"<symbolic {self.dtype} array of shape {self.shape}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool) if self.is_boolean else self.graph.dtype

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Traced:
        return call_function("swapaxes", self, -1, -2)

    def transpose(self, *axes: object) -> Traced:
        return call_function("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: object, **options: object) -> Traced:
        return call_function("reshape", self, shape[0] if len(shape) == 1 else shape, **options)

    def flatten(self) -> Traced:
        return call_function("ravel", self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return iter([self[index] for index in range(len(self))])

    def __getitem__(self, index: object) -> Traced:
        return call_function("getitem", self, index)

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError(
            f"item assignment to an array of shape {self.shape} is not supported; "
            "build the result with np.where, np.concatenate or np.stack"
        )

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> Traced:
        if method == "reduce" and ufunc.__name__ in _UFUNC_REDUCTIONS:
            name = _UFUNC_REDUCTIONS[ufunc.__name__]
            return call_function(name, *inputs, **{"axis": 0, **options})
        if method != "__call__":
            _reject_function(f"np.{ufunc.__name__}.{method}")
        return call_function(ufunc.__name__, *inputs, **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        array_types: Collection[type],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> Traced:
        if function.__module__ not in _NUMPY_MODULES:
            _reject_function(f"{function.__module__}.{function.__name__}")
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return call_function(name, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"cannot branch on the value of an array of shape {self.shape} (if, while, and, or, "
            "not, max or min), as only one branch would be compiled; use np.where or np.maximum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            f"cannot convert an array of shape {self.shape} to a Python number (float, int, item "
            "or the math module), as its value would be compiled in; use NumPy's functions"
        )

    __int__ = __index__ = item = tolist = __float__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"cannot convert a symbolic array of shape {self.shape} to a NumPy array (np.array or "
            "np.asarray). Join arrays with np.stack; a module that it is passed to, or an array "
            "that it indexes, must be an attribute of self"
        )

    def __getattr__(self, name: str) -> Implementation:
        if name in _METHOD_NAMES:
            return lambda *args, **kwargs: call_function(name, self, *args, **kwargs)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise AttributeError(f"ndarray.{name} is not supported in computeOutput or computeLoss")
        raise AttributeError(f"a symbolic array has no attribute {name!r}")

    def _defer_inplace(self, other: object) -> Traced:
        """Python then evaluates `a += b` as `a = a + b`."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _defer_inplace
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _defer_inplace
