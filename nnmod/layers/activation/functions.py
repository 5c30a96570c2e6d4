"""Activation functions. Where one takes `inplace`, that is only a hint: no input is changed."""

import math

import numpy as np

from optim.runtime import Array, formula

from ...core.checks import validate_float
from ...kernels import ClampFormula, MonotonicFormula
from .pointwise import Pointwise

__all__ = [
    "ELU",
    "Clamp",
    "HardShrink",
    "HardTanh",
    "LeakyReLU",
    "LogSigmoid",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "SoftPlus",
    "SoftShrink",
    "SoftSign",
    "Tanh",
    "TanhShrink",
    "Threshold",
]


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def clip_infinities(x: Array) -> Array:
    """x clipped to large finite values, so that its product with 0 is not NaN."""
    return np.clip(x, -1e30, 1e30)


def scale_negative(x: Array, value: Array, slope: Array) -> Array:
    """`value` where x is positive, and otherwise `slope * value`."""
    return np.where(x > 0, value, slope * value)


def softplus(x: Array) -> Array:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


class InplaceActivation(Pointwise):
    """The base of activations whose only argument is `inplace`."""

    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class Tanh(InplaceActivation):
    """The hyperbolic tangent of each element: y = tanh(x)."""

    gradient = formula(lambda x, g: g * (1 - np.tanh(x) ** 2))
    function = MonotonicFormula(lambda x: np.tanh(x), gradient)


class Sigmoid(InplaceActivation):
    """The logistic function of each element: y = 1 / (1 + exp(-x))."""

    function = formula(sigmoid)
    gradient = formula(lambda x, g: g * sigmoid(x) * (1 - sigmoid(x)))


class LogSigmoid(Pointwise):
    """The logarithm of the sigmoid: y = -log(1 + exp(-x)), computed without overflow."""

    function = formula(lambda x: -softplus(-x))
    gradient = formula(lambda x, g: g * sigmoid(-x))


class SiLU(Pointwise):
    """The sigmoid linear unit, also called swish: y = x / (1 + exp(-x))."""

    function = formula(lambda x: np.where(x < 0, clip_infinities(x), x) * sigmoid(x))
    gradient = formula(lambda x, g: g * sigmoid(x) * (1 + clip_infinities(x) * (1 - sigmoid(x))))


class SoftSign(Pointwise):
    """A smooth approximation of the sign: y = x / (1 + |x|)."""

    function = formula(lambda x: clip_infinities(x) / (1 + abs(clip_infinities(x))))
    gradient = formula(lambda x, g: g / (1 + abs(x)) ** 2)


class SoftPlus(Pointwise):
    """A smooth rectifier: y = log(1 + exp(beta x)) / beta.

    Where beta x exceeds the attribute `threshold`, which is 20, y = x.
    """

    options = ("beta", "threshold")
    function = formula(
        lambda x, beta, limit: np.where(beta * x > limit, x, softplus(beta * x) / beta)
    )
    gradient = formula(
        lambda x, g, beta, limit: np.where(beta * x > limit, g, g * sigmoid(beta * x))
    )

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = validate_float(self, "beta", beta)
        self.threshold = 20.0
        if self.beta == 0 or math.isinf(self.beta):
            raise ValueError(f"SoftPlus: beta must be finite and not 0, got {beta}")


class ReLU(InplaceActivation):
    """The rectified linear unit: y = max(x, 0)."""

    gradient = formula(lambda x, g: np.where(x <= 0, 0, g))
    function = ClampFormula(lambda x: np.maximum(x, 0), gradient, lambda: (0.0, math.inf))


class Threshold(Pointwise):
    """Replaces the elements that do not exceed a threshold: y = x where x > th, and otherwise v.

    The arguments are stored as `threshold` and `val`.
    """

    options = ("threshold", "val")
    function = formula(lambda x, threshold, val: np.where(x <= threshold, val, x))
    gradient = formula(lambda x, g, threshold, val: np.where(x <= threshold, 0, g))

    def __init__(self, th: float = 1e-6, v: float = 0.0, inplace: bool = False) -> None:
        self.threshold = validate_float(self, "th", th)
        self.val = validate_float(self, "v", v)
        self.inplace = inplace


class LeakyReLU(Pointwise):
    """A rectifier with a fixed slope below 0: y = x where x > 0, and otherwise negval * x."""

    options = ("negval",)
    function = formula(lambda x, slope: scale_negative(x, x, slope))
    gradient = formula(scale_negative)

    def __init__(self, negval: float = 0.01, inplace: bool = False) -> None:
        if isinstance(negval, bool):  # Torch7 reads LeakyReLU(true) as `inplace`
            inplace = negval
            negval = 0.01
        self.negval = validate_float(self, "negval", negval)
        self.inplace = bool(inplace)

    def _format_details(self) -> str:
        return f"({self.negval:g})"


class ELU(Pointwise):
    """The exponential linear unit: y = x where x > 0, and otherwise alpha (exp(x) - 1)."""

    options = ("alpha",)
    function = formula(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)))
    gradient = formula(lambda x, g, alpha: scale_negative(x, g, alpha * np.exp(x)))

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = validate_float(self, "alpha", alpha)
        self.inplace = inplace

    def _format_details(self) -> str:
        return f" (alpha:{self.alpha:f})"


class HardTanh(Pointwise):
    """Clips each element to an interval, by default [-1, 1].

    y = min(max(x, min_value), max_value). The bounds are stored as `min_val` and `max_val`. The
    gradient is 0 at the bounds and beyond.
    """

    options = ("min_val", "max_val")
    gradient = formula(lambda x, g, low, high: np.where((x <= low) | (x >= high), 0, g))
    function = ClampFormula(
        lambda x, low, high: np.clip(x, low, high), gradient, lambda low, high: (low, high)
    )

    def __init__(
        self, min_value: float = -1.0, max_value: float = 1.0, inplace: bool = False
    ) -> None:
        self.min_val = validate_float(self, "min_value", min_value)
        self.max_val = validate_float(self, "max_value", max_value, self.min_val)
        self.inplace = inplace


class Clamp(HardTanh):
    """Clips each element to an interval: y = min(max(x, min_value), max_value)."""

    def __init__(self, min_value: float, max_value: float) -> None:
        super().__init__(min_value, max_value)


class ReLU6(HardTanh):
    """A rectifier that saturates at 6: y = min(max(x, 0), 6)."""

    min_val = 0.0
    max_val = 6.0

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ShrinkageBase(Pointwise):
    """The base of layers that output 0 for |x| <= lam. Torch7 calls the attribute `lambda`."""

    options = ("lambda",)
    gradient = formula(lambda x, g, lam: np.where(abs(x) <= lam, 0, g))

    def __init__(self, lam: float = 0.5) -> None:
        setattr(self, "lambda", validate_float(self, "lam", lam, 0))


class HardShrink(ShrinkageBase):
    """Hard thresholding: y = x where |x| > lam, and otherwise 0."""

    function = formula(lambda x, lam: np.where(abs(x) <= lam, 0, x))


class SoftShrink(ShrinkageBase):
    """Soft thresholding: y = x - lam where x > lam, x + lam where x < -lam, and otherwise 0."""

    function = formula(lambda x, lam: x - np.clip(x, -lam, lam))


class TanhShrink(Pointwise):
    """Subtracts the hyperbolic tangent from each element: y = x - tanh(x)."""

    function = formula(lambda x: x - np.tanh(x))
    gradient = formula(lambda x, g: g * np.tanh(x) ** 2)
