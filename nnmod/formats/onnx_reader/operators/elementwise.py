"""Operators that apply one formula to inputs that broadcast."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from optim.runtime import Array, Formula, is_array

from .... import kernels
from ....autodiff.formulas import compute_arctan
from ....layers.activation.functions import sigmoid
from ....layers.activation.gelu import compute_normal_tail
from .base import OPERATORS, Gradients, Operator, validate_size

type Function = Callable[..., Array]

_ERF_SERIES_THRESHOLD = 0.01  # below it, 1 - erfc cancels


class Elementwise(Operator):
    """`function(*inputs, *attributes)`, and `derivatives[i](gradient, *inputs, *attributes)`."""

    accepts_numbers = True
    function: ClassVar[Formula]
    derivatives: ClassVar[tuple[Formula | None, ...]]
    is_predicate: ClassVar[bool] = False

    def compute(self, *inputs: Array) -> Array:
        validate_size(np.broadcast_shapes(*map(np.shape, inputs)))
        return self.function(*inputs, *map(float, vars(self).values()))

    def evaluate(self, *inputs: Array) -> Array:
        validate_size(np.broadcast_shapes(*map(np.shape, inputs)))
        return self.function.function(*inputs, *vars(self).values())

    def backpropagate(self, gradient: Array, output: Array, *inputs: Array) -> Gradients:
        operands = gradient, *inputs, *map(float, vars(self).values())
        gradients: list[Array | None] = []
        for derivative, x in zip(self.derivatives, inputs, strict=False):
            if derivative is None or not is_array(x):
                gradients.append(None)
            elif derivative is _PASS_GRADIENT:
                gradients.append(sum_broadcast_axes(gradient, x.shape))
            else:
                gradients.append(sum_broadcast_axes(derivative(*operands), x.shape))
        return gradients

    def infer_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        if self.is_predicate:
            return np.dtype(bool)
        return next((dtype for dtype in dtypes if dtype.kind != "b"), dtypes[0])


def sum_broadcast_axes(gradient: Array, shape: Sequence[int]) -> Array:
    """The gradient of an array of `shape` that was broadcast to the shape of `gradient`."""
    padded_shape = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded_shape) if size != gradient.shape[axis])
    return kernels.reshape(kernels.reduce_sum(gradient, axes) if axes else gradient, shape)


_PASS_GRADIENT = Formula(lambda g, *inputs: g)


def _define_operator(
    name: str,
    function: Function,
    *derivatives: Function | None,
    attributes: dict[str, float] | None = None,
    **flags: bool,
) -> None:
    formulas = tuple(
        derivative
        if derivative is None or isinstance(derivative, Formula)
        else Formula(derivative, f"{name.lower()}_gradient")
        for derivative in derivatives
    )
    namespace = {"function": Formula(function, name.lower()), "derivatives": formulas, **flags}
    fields = [(attribute, float, default) for attribute, default in (attributes or {}).items()]
    OPERATORS[name] = dataclasses.make_dataclass(
        name, fields, bases=(Elementwise,), namespace=namespace
    )


def _define_predicate(name: str, condition: Function, **attributes: float) -> None:
    def compute_indicator(*operands: Array) -> Array:
        return np.where(condition(*operands), 1.0, 0.0)

    _define_operator(name, compute_indicator, attributes=attributes, is_predicate=True)


def truncate_fraction(x: Array) -> Array:
    return np.where(x < 0, np.ceil(x), np.floor(x))


def _compute_erf(x: Array) -> Array:
    tail = compute_normal_tail(np.minimum(abs(x) * math.sqrt(2), 40.0), "float64")[0]
    square = x * x
    series = 2 / math.sqrt(math.pi) * x * (1 - square * (1 / 3 - square * (0.1 - square / 42)))
    return np.where(abs(x) < _ERF_SERIES_THRESHOLD, series, np.copysign(1 - 2 * tail, x))


def _compute_softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _compute_quotient(a: Array, b: Array, fmod: Array) -> Array:
    return np.where(fmod != 0, truncate_fraction(a / b), np.floor(a / b))


def _compute_remainder(a: Array, b: Array, fmod: Array) -> Array:
    limit = np.where((fmod == 0) & (a * b < 0), b, a)  # for an infinite divisor
    return np.where(np.isinf(b) & np.isfinite(a), limit, a - _compute_quotient(a, b, fmod) * b)


def _select_in_range(g: Array, x: Array, low: float, high: float) -> Array:
    return np.where((x > low) & (x < high), g, 0)


# Two or three inputs

_define_operator("Add", lambda a, b: a + b, _PASS_GRADIENT, _PASS_GRADIENT)
_define_operator("Sub", lambda a, b: a - b, _PASS_GRADIENT, lambda g, a, b: -g)
_define_operator("Mul", lambda a, b: a * b, lambda g, a, b: g * b, lambda g, a, b: g * a)
_define_operator(
    "Div",
    lambda a, b: a / b,
    lambda g, a, b: g / b,
    lambda g, a, b: -g * (a / b) / b,
    needs_truncation=True,
)
_define_operator(
    "Pow",
    lambda a, b: (a * 1.0) ** b,
    lambda g, a, b: np.where(b == 0, 0, g * b * a ** (b - 1)),
    lambda g, a, b: np.where(a == 0, 0, g * a**b * np.log(a)),
    needs_truncation=True,
)
_define_operator(
    "Mod",
    _compute_remainder,
    _PASS_GRADIENT,
    lambda g, a, b, fmod: -g * _compute_quotient(a, b, fmod),
    attributes={"fmod": 0},
)
_define_operator(
    "Max",
    lambda a, b: np.maximum(a, b),
    lambda g, a, b: np.where(a >= b, g, 0),
    lambda g, a, b: np.where(a >= b, 0, g),
)
_define_operator(
    "Min",
    lambda a, b: np.minimum(a, b),
    lambda g, a, b: np.where(a <= b, g, 0),
    lambda g, a, b: np.where(a <= b, 0, g),
)
_define_operator(
    "PRelu",
    lambda x, slope: np.where(x < 0, x * slope, x),
    lambda g, x, slope: np.where(x > 0, g, g * slope),
    lambda g, x, slope: np.where(x > 0, 0, g * x),
)
_define_operator(
    "Where",
    lambda condition, a, b: np.where(condition != 0, a, b),
    None,
    lambda g, condition, a, b: np.where(condition != 0, g, 0),
    lambda g, condition, a, b: np.where(condition != 0, 0, g),
)

# One input

_define_operator("Abs", lambda x: abs(x), lambda g, x: g * np.sign(x))
_define_operator("Neg", lambda x: -x, lambda g, x: -g)
_define_operator("Reciprocal", lambda x: 1 / x, lambda g, x: -g / (x * x))
_define_operator("Sqrt", lambda x: np.sqrt(x), lambda g, x: 0.5 * g / np.sqrt(x))
_define_operator("Exp", lambda x: np.exp(x), lambda g, x: g * np.exp(x))
_define_operator("Log", lambda x: np.log(x), lambda g, x: g / x)
_define_operator("Sin", lambda x: np.sin(x), lambda g, x: g * np.cos(x))
_define_operator("Cos", lambda x: np.cos(x), lambda g, x: -g * np.sin(x))
_define_operator("Atan", compute_arctan, lambda g, x: g / (1 + x * x))
_define_operator("Erf", _compute_erf, lambda g, x: g * (2 / math.sqrt(math.pi)) * np.exp(-x * x))
_define_operator("Floor", lambda x: np.floor(x))
_define_operator("Ceil", lambda x: np.ceil(x))
_define_operator("Round", lambda x: np.rint(x))
_define_operator("Sign", lambda x: np.sign(x))
_define_operator("Softplus", _compute_softplus, lambda g, x: g * sigmoid(x))
_define_operator(
    "HardSigmoid",
    lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    lambda g, x, alpha, beta: _select_in_range(g * alpha, alpha * x + beta, 0, 1),
    attributes={"alpha": 0.2, "beta": 0.5},
)
_define_operator(
    "HardSwish",
    lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
    lambda g, x: np.where(x >= 3, g, _select_in_range(g * (x * (1 / 3) + 0.5), x, -3, 3)),
)
_define_operator(
    "Shrink",
    lambda x, lambd, bias: np.where(x < -lambd, x + bias, np.where(x <= lambd, 0, x - bias)),
    lambda g, x, lambd, bias: np.where(abs(x) > lambd, g, 0),
    attributes={"lambd": 0.5, "bias": 0.0},
    needs_truncation=True,
)

# Predicates

_define_predicate("Equal", lambda a, b: a == b)
_define_predicate("Less", lambda a, b: a < b)
_define_predicate("LessOrEqual", lambda a, b: a <= b)
_define_predicate("Greater", lambda a, b: a > b)
_define_predicate("GreaterOrEqual", lambda a, b: a >= b)
_define_predicate("And", lambda a, b: (a != 0) & (b != 0))
_define_predicate("Or", lambda a, b: (a != 0) | (b != 0))
_define_predicate("Xor", lambda a, b: a != b)
_define_predicate("Not", lambda x: x == 0)
_define_predicate("IsNaN", lambda x: np.isnan(x))
_define_predicate(
    "IsInf",
    lambda x, negative, positive: np.isinf(x) & (np.where(x < 0, negative, positive) != 0),
    detect_negative=1,
    detect_positive=1,
)
