"""Floats that are run-time inputs of a graph, so that changing one needs no new trace."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from optim.runtime.arrays import SymbolicScalar

type Scalars = tuple[float, ...]
type Guard = Callable[[Scalars], bool]


class ScalarConsumer:
    """The base of values whose reflected operators take a traced scalar without reading it."""


def _define_arithmetic(
    function: Callable[[float, float], float], reflected: bool = False
) -> Callable[[TracedScalar, object], TracedScalar]:
    def apply_operator(self: TracedScalar, other: object) -> TracedScalar:
        if isinstance(other, ScalarConsumer):
            return NotImplemented
        if not isinstance(other, TracedScalar | int | float | np.integer | np.floating):
            operands: Any = (other, float(self)) if reflected else (float(self), other)
            return function(*operands)  # type: ignore[return-value]
        left, right = self.evaluate, _get_evaluator(other)
        if reflected:
            left, right = right, left
        return self.derive(lambda scalars: function(left(scalars), right(scalars)))

    return apply_operator


def _define_comparison(
    function: Callable[[float, float], bool],
) -> Callable[[TracedScalar, object], bool]:
    def compare_values(self: TracedScalar, other: object) -> bool:
        if isinstance(other, ScalarConsumer):
            return NotImplemented
        left, right = self.evaluate, _get_evaluator(other)
        return self.specialize(lambda scalars: function(left(scalars), right(scalars)))

    return compare_values


def _get_evaluator(value: Any) -> Callable[[Scalars], float]:
    return value.evaluate if isinstance(value, TracedScalar) else lambda scalars: value


class TracedScalar(SymbolicScalar):
    """An expression of a graph's scalar inputs.

    Arithmetic extends the expression. A comparison or conversion gives the result for the current
    inputs and adds a guard: the graph is valid only for inputs that give the same result.
    """

    def __init__(
        self, evaluate: Callable[[Scalars], float], scalars: Scalars, guards: list[Guard]
    ) -> None:
        self.evaluate = evaluate
        self._scalars = scalars
        self._guards = guards

    def derive(self, evaluate: Callable[[Scalars], float]) -> TracedScalar:
        return TracedScalar(evaluate, self._scalars, self._guards)

    def specialize[Result](self, evaluate: Callable[[Scalars], Result]) -> Result:
        result = evaluate(self._scalars)
        self._guards.append(lambda scalars: evaluate(scalars) == result)
        return result

    def __float__(self) -> float:
        return float(self.specialize(self.evaluate))

    def __int__(self) -> int:
        return int(float(self))

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(float(self))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(float(self), dtype)

    def __format__(self, format_spec: str) -> str:
        return format(self.evaluate(self._scalars), format_spec)

    def __repr__(self) -> str:
        return repr(self.evaluate(self._scalars))

    def __neg__(self) -> TracedScalar:
        return self.derive(lambda scalars: -self.evaluate(scalars))

    def __abs__(self) -> TracedScalar:
        return self.derive(lambda scalars: abs(self.evaluate(scalars)))

    __add__ = __radd__ = _define_arithmetic(operator.add)
    __mul__ = __rmul__ = _define_arithmetic(operator.mul)
    __sub__ = _define_arithmetic(operator.sub)
    __rsub__ = _define_arithmetic(operator.sub, reflected=True)
    __truediv__ = _define_arithmetic(operator.truediv)
    __rtruediv__ = _define_arithmetic(operator.truediv, reflected=True)
    __pow__ = _define_arithmetic(operator.pow)
    __rpow__ = _define_arithmetic(operator.pow, reflected=True)
    __mod__ = _define_arithmetic(operator.mod)
    __floordiv__ = _define_arithmetic(operator.floordiv)
    __eq__ = _define_comparison(operator.eq)
    __ne__ = _define_comparison(operator.ne)
    __lt__ = _define_comparison(operator.lt)
    __le__ = _define_comparison(operator.le)
    __gt__ = _define_comparison(operator.gt)
    __ge__ = _define_comparison(operator.ge)
