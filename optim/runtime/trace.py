"""Tracing an elementwise NumPy function into an expression, by calling it on symbols."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# Placeholders for the operands whose values are known only at run time.
ARRAY = object()
NUMBER = object()

# A Symbol or a constant. NumPy's type stubs cannot express that its functions return Symbols.
type Traced = Any
type Expansions = Mapping[str, Callable[..., Traced]]  # by the name of a NumPy function

COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
LOGIC = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "invert"})
ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "negative"})
FUNCTIONS = frozenset(
    {"absolute", "sqrt", "floor", "ceil", "rint", "copysign", "sin", "cos"}
    | {"exp", "expm1", "log", "log1p", "tanh", "power"}
)


class Node(NamedTuple):
    """One operation on the nodes at the indices `inputs`.

    For "array" and "number", `value` is the index among operands of that kind. For "constant",
    it is the constant.
    """

    op: str
    inputs: tuple[int, ...] = ()
    value: Any = None
    uniform: bool = False  # equal for all elements, so computed once, in float64
    boolean: bool = False


class Expression(NamedTuple):
    """The nodes of a function in topological order, and the node index of each result."""

    nodes: tuple[Node, ...]
    results: tuple[int | None, ...]
    returns_tuple: bool


def _simplify_power(base: Traced, exponent: Traced) -> Traced:
    if not isinstance(exponent, Symbol):
        if exponent == 0.5:
            return np.sqrt(base)
        if exponent in (-0.5, -1, -2):
            return 1 / base**-exponent
        if exponent in (1, 2, 3, 4):
            return base if exponent == 1 else base * base ** (exponent - 1)
    return NotImplemented


# Operations defined in terms of simpler ones. As in NumPy, maximum and minimum propagate NaN.
_DERIVED: Expansions = {
    "maximum": lambda a, b: np.where((a < b) | np.isnan(b), b, a),
    "minimum": lambda a, b: np.where((a > b) | np.isnan(b), b, a),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "positive": lambda x: x,
    "power": _simplify_power,
    "logical_and": np.bitwise_and,
    "logical_or": np.bitwise_or,
    "logical_not": np.invert,
}


class Symbol(NDArrayOperatorsMixin):
    """A symbolic value. NumPy operations on it add nodes to `tracer`."""

    def __init__(self, tracer: Tracer, index: int) -> None:
        self.tracer = tracer
        self.index = index

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Traced, **options: object
    ) -> Symbol:
        # `a += b` arrives with `out`. On real arrays it would modify the caller's operand.
        if method != "__call__" or options:
            raise TypeError(
                f"a formula may not work in place or reduce, got np.{ufunc.__name__}.{method} "
                f"with the options {list(options)}; write `a = a + b`"
            )
        return self.tracer.apply_operation(ufunc.__name__, *inputs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Traced],
        options: object,
    ) -> Symbol:
        return self.tracer.apply_operation(function.__name__, *args)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an array or a number; use np.where")


class Tracer:
    """Collects nodes, and eliminates common subexpressions."""

    def __init__(self, expansions: Expansions) -> None:
        self.expansions = expansions
        self.nodes: list[Node] = []
        self._indices: dict[str, int] = {}

    def add_node(self, node: Node) -> Symbol:
        index = self._indices.setdefault(repr(node), len(self.nodes))  # -0.0 differs from 0.0
        if index == len(self.nodes):
            self.nodes.append(node)
        return Symbol(self, index)

    def to_symbol(self, value: Traced) -> Symbol:
        if isinstance(value, Symbol):
            return value
        boolean = np.asarray(value).dtype == bool
        return self.add_node(Node("constant", value=float(value), uniform=True, boolean=boolean))

    def apply_operation(self, op: str, *inputs: Traced) -> Symbol:
        if op in _DERIVED and (derived := _DERIVED[op](*inputs)) is not NotImplemented:
            return derived
        if op not in COMPARISONS | LOGIC | ARITHMETIC | FUNCTIONS | {"where"}:
            raise TypeError(f"a formula cannot use np.{op}")
        symbols = [self.to_symbol(value) for value in inputs]
        if op in self.expansions and not all(self.nodes[s.index].uniform for s in symbols):
            return self.expansions[op](*symbols)
        return self.add_primitive(op, *symbols)

    def add_primitive(self, op: str, *inputs: Symbol) -> Symbol:
        indices = tuple(symbol.index for symbol in inputs)
        uniform = all(self.nodes[index].uniform for index in indices)
        return self.add_node(Node(op, indices, None, uniform, op in COMPARISONS | LOGIC))


def trace(
    function: Callable[..., Traced],
    operands: Sequence[object],
    expansions: Expansions,
) -> Expression:
    """Trace `function`. Each of `operands` is ARRAY, NUMBER or a compile-time constant.

    `expansions` define the functions that the device has no instruction for.
    """
    tracer = Tracer(expansions)
    arguments = []
    for position, operand in enumerate(operands):
        if operand is ARRAY or operand is NUMBER:
            ordinal = sum(earlier is operand for earlier in operands[:position])
            op = "array" if operand is ARRAY else "number"
            operand = tracer.add_node(Node(op, value=ordinal, uniform=operand is NUMBER))
        arguments.append(operand)
    returned = function(*arguments)
    values = returned if isinstance(returned, tuple) else (returned,)
    results = tuple(None if value is None else tracer.to_symbol(value).index for value in values)
    return Expression(tuple(tracer.nodes), results, isinstance(returned, tuple))
