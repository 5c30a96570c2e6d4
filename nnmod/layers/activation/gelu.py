"""The Gaussian error linear unit (Hendrycks and Gimpel, 2016)."""

import functools
import math

import numpy as np

from optim.runtime import Array, formula

from ...core.module import Module
from .functions import sigmoid

__all__ = ["GELU"]

_MAX_MAGNITUDE = 40.0  # beyond it, the normal distribution's tail underflows in float64

# With u = (a - k) / (a + k), the function (a + k) exp(a² / 2) erfc(a / √2) / 2 is smooth in u.
# These are k and its Chebyshev approximation in rising powers of u, made with mpmath.chebyfit:
# for float32 on 0 <= a <= 15 (error 1.1e-8), and for float64 on 0 <= a <= 40 (error 1.8e-17).
# fmt: off
_TAIL_POLYNOMIALS = {
    "float32": (4, (
        0.755285138596193, -0.6078965941450818, 0.38713668307040544, -0.18652330675776782,
        0.06040618551429179, -0.007525402418208545, -0.003520972823986374, 0.0015668816877809047,
        0.00018899651942026397, -0.0001255583856022561,
    )),
    "float64": (5, (
        0.769193049750063, -0.6653825028900567, 0.49530561596997386, -0.31353315667129955,
        0.16502036617051113, -0.06911863870640436, 0.020795066797416595, -0.0029933767701593532,
        -0.0007978693739469138, 0.0005448990707733159, -5.937586780212169e-05,
        -4.976288868029808e-05, 1.6681694446690882e-05, 3.981274923141603e-06,
        -2.770264894685992e-06, -3.376318795644607e-07, 4.343124300104718e-07,
        4.385236079192329e-08, -6.65400740125251e-08, -1.0623937439932971e-08,
        7.573702456952603e-09, 2.2061860857956886e-09,
    )),
}
# fmt: on


def compute_normal_tail(a: Array, precision: str) -> tuple[Array, Array]:
    """P(X > a) = erfc(a / √2) / 2 for a standard normal X and 0 <= a <= 40, and the density."""
    k, coefficients = _TAIL_POLYNOMIALS[precision]
    inverse = 1 / (a + k)
    gaussian = np.exp(-0.5 * a * a)
    u = (a - k) * inverse
    polynomial = functools.reduce(lambda total, term: total * u + term, reversed(coefficients))
    return gaussian * (polynomial * inverse), gaussian * (1 / math.sqrt(2 * math.pi))


def _compute_tanh_tail(a: Array) -> tuple[Array, Array]:
    """The tail and the density of the approximation, using (1 - tanh(z)) / 2 = sigmoid(-2 z)."""
    rate = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715
    tail = sigmoid(-rate * a * (1 + cubic * a * a))
    return tail, tail * (1 - tail) * rate * (1 + 3 * cubic * a * a)


def _compute_tail_terms(x: Array, variant: str) -> tuple[Array, Array, Array]:
    """|x|, and the tail and the density there. Using the tail avoids cancellation."""
    magnitude = np.minimum(abs(x), _MAX_MAGNITUDE)
    if variant == "tanh":
        return magnitude, *_compute_tanh_tail(magnitude)
    return magnitude, *compute_normal_tail(magnitude, variant)


@formula
def _compute_gelu(x: Array, variant: str) -> Array:
    magnitude, tail, _ = _compute_tail_terms(x, variant)
    return np.maximum(x, 0) - magnitude * tail


@formula
def _compute_gelu_gradient(x: Array, grad: Array, variant: str) -> Array:
    magnitude, tail, density = _compute_tail_terms(x, variant)
    slope = tail - magnitude * density
    return grad * np.where(x < 0, slope, 1 - slope)


class GELU(Module):
    """The Gaussian error linear unit: y = x (1 + erf(x / √2)) / 2, for any shape.

    With `approximate` True or "tanh", y = x (1 + tanh(√(2 / π) (x + 0.044715 x³))) / 2.
    """

    takes = "array"
    replayable = True

    def __init__(self, approximate: bool | str = False) -> None:
        if approximate not in (False, True, "none", "tanh"):
            raise ValueError(
                f"GELU: approximate must be False, True, 'none' or 'tanh', got {approximate!r}"
            )
        self.approximate = approximate in (True, "tanh")

    def _get_variant(self, input: Array) -> str:
        if self.approximate:
            return "tanh"
        return "float32" if input.dtype == np.float32 else "float64"

    def updateOutput(self, input: Array) -> Array:
        self.output = _compute_gelu(input, self._get_variant(input))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = _compute_gelu_gradient(input, gradOutput, self._get_variant(input))
        return self.gradInput

    def _format_details(self) -> str:
        return "(tanh)" if self.approximate else ""
