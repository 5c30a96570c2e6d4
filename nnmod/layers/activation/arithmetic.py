"""Elementary functions of each element. Where one takes `inplace`, that is only a hint."""

import numpy as np

from optim.runtime import Array, formula, is_array

from ... import kernels
from ...core.arrays import copy_as_floats
from ...core.checks import expect_shape, validate_float
from ...core.module import Module
from .pointwise import Pointwise

__all__ = ["Abs", "AddConstant", "Exp", "Log", "MulConstant", "Power", "Sqrt", "Square"]


_SPECIALIZED_EXPONENTS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0)


def specialize_exponent(p: float) -> float | str:
    """`p` for `raise_to_power`. A common exponent becomes a string, a compile-time constant."""
    return next((repr(common) for common in _SPECIALIZED_EXPONENTS if p == common), p)


def raise_to_power(x: Array, p: float | str) -> Array | float:
    """x ** p within a formula, where `p` comes from `specialize_exponent`."""
    if isinstance(p, str):
        return x ** float(p) if float(p) else 1.0
    return x**p


class Abs(Pointwise):
    """The absolute value of each element: y = |x|. As in Torch7, the derivative at 0 is 1."""

    function = formula(lambda x: abs(x))
    gradient = formula(lambda x, g: np.where(x < 0, -g, g))


class Exp(Pointwise):
    """The exponential of each element: y = exp(x)."""

    function = formula(lambda x: np.exp(x))
    gradient = formula(lambda x, g: g * np.exp(x))


class Log(Pointwise):
    """The natural logarithm of each element: y = log(x)."""

    function = formula(lambda x: np.log(x))
    gradient = formula(lambda x, g: g / x)


class Square(Pointwise):
    """The square of each element: y = x²."""

    function = formula(lambda x: x * x)
    gradient = formula(lambda x, g: 2 * g * x)


class Sqrt(Pointwise):
    """The square root of each element: y = √x.

    As in Torch7, the derivative at 0 is 0, and `b` is stored as `eps` but has no effect.
    """

    function = formula(lambda x: np.sqrt(x))
    gradient = formula(lambda x, g: np.where(x == 0, 0, 0.5 * g / np.sqrt(x)))

    def __init__(self, b: float = 0.0) -> None:
        self.eps = validate_float(self, "b", b)


class Power(Pointwise):
    """Raises each element to a fixed power: y = x ** p.

    The exponent is stored as `pow`.
    """

    function = formula(lambda x, p, power, derivative_power: raise_to_power(x, power))
    gradient = formula(
        lambda x, g, p, power, derivative_power: g * p * raise_to_power(x, derivative_power)
    )

    def __init__(self, p: float) -> None:
        self.pow = validate_float(self, "p", p)

    def _get_option_values(self) -> list[object]:
        # The derivative of x ** 0 is 0 even at 0, where 0 * x ** -1 is NaN.
        derivative_power = self.pow - 1 if self.pow != 0 else 0.0
        return [self.pow, specialize_exponent(self.pow), specialize_exponent(derivative_power)]


class MulConstant(Pointwise):
    """Multiplies each element by a constant: y = constant_scalar * x."""

    options = ("constant_scalar",)
    function = kernels.multiply
    gradient = formula(lambda x, g, factor: g * factor)

    def __init__(self, constant_scalar: float, inplace: bool = False) -> None:
        self.constant_scalar = validate_float(self, "constant_scalar", constant_scalar)
        self.inplace = inplace


class AddConstant(Module):
    """Adds a constant: y = x + constant_scalar.

    The constant is a number, or a vector with the size of the last axis of x.
    """

    takes = "array"
    replayable = True
    constant_scalar: Array | float

    def __init__(self, constant_scalar: float | Array, inplace: bool = False) -> None:
        if np.ndim(constant_scalar) == 1:
            self.constant_scalar = copy_as_floats(constant_scalar)
        else:
            self.constant_scalar = validate_float(self, "constant_scalar", constant_scalar)
        self.inplace = inplace

    def updateOutput(self, input: Array) -> Array:
        if is_array(self.constant_scalar):
            expect_shape(input, (..., *self.constant_scalar.shape))
        self.output = kernels.add(input, self.constant_scalar)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = gradOutput
        return self.gradInput
