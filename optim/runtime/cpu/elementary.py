"""Polynomial expansions of exp, log and related functions, because libm is not vectorized.

Each is accurate to a few ULP, and treats NaN and infinities as NumPy does.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..trace import Expansions, Traced

LN2_HIGH = 355 / 512  # has few significant bits, so its product with an exponent is exact
LN2_LOW = -2.1219444005469058277e-4  # ln 2 - LN2_HIGH


def _evaluate_polynomial(x: Traced, coefficients: Sequence[float]) -> Traced:
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _exp2_integer(n: Traced) -> Traced:
    return n.tracer.add_primitive("exp2_integer", n)


class Elementary:
    """The elementary functions in the precision of `dtype`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.float_info = np.finfo(dtype)
        self.exp_term_count = 7 if dtype == np.float32 else 13
        self.log_term_count = 5 if dtype == np.float32 else 11

    def get_expansions(self) -> Expansions:
        functions = self.exp, self.expm1, self.tanh, self.log, self.log1p, self.power
        return {function.__name__: function for function in functions}

    def _round_to_integer(self, x: Traced) -> Traced:
        shift = 1.5 * 2.0**self.float_info.nmant  # the sum has no bits left for a fraction
        return (x + shift) - shift

    def _reduce_range(self, x: Traced) -> tuple[Traced, Traced]:
        """Return an integer n and a small q such that exp(x) = 2^n (1 + q)."""
        n = self._round_to_integer(x * (1 / math.log(2)))
        remainder = x - n * LN2_HIGH - n * LN2_LOW
        coefficients = [1 / math.factorial(k + 1) for k in range(self.exp_term_count)]
        return n, remainder * _evaluate_polynomial(remainder, coefficients)

    def _clip_exponent(self, x: Traced) -> Traced:
        limit = 1.3 * math.log(self.float_info.max)
        return np.clip(x, -limit, limit)

    def exp(self, x: Traced) -> Traced:
        n, q = self._reduce_range(self._clip_exponent(x))
        # Scaling in two steps lets the result overflow to infinity or become subnormal.
        half = self._round_to_integer(n * 0.5)
        return (1 + q) * _exp2_integer(half) * _exp2_integer(n - half)

    def expm1(self, x: Traced) -> Traced:
        n, q = self._reduce_range(self._clip_exponent(x))
        return np.where(n == 0, q, self.exp(x) - 1)

    def tanh(self, x: Traced) -> Traced:
        n, q = self._reduce_range(2 * np.minimum(abs(x), 20))
        expm1_2x = _exp2_integer(n) * q + (_exp2_integer(n) - 1)
        return np.copysign(expm1_2x / (expm1_2x + 2), x)

    def log(self, x: Traced) -> Traced:
        is_subnormal = x < float(self.float_info.tiny)
        normal = np.where(is_subnormal, x * 2.0**60, x)
        exponent = x.tracer.add_primitive("exponent", normal) - np.where(is_subnormal, 60, 0)
        mantissa = x.tracer.add_primitive("mantissa", normal)
        exponent = np.where(mantissa > math.sqrt(2), exponent + 1, exponent)
        mantissa = np.where(mantissa > math.sqrt(2), mantissa * 0.5, mantissa)
        # log(mantissa) = 2 atanh(s)
        s = (mantissa - 1) / (mantissa + 1)
        coefficients = [2 / (2 * k + 1) for k in range(self.log_term_count)]
        series = s * _evaluate_polynomial(s * s, coefficients)
        special_value = np.where(x == 0, -np.inf, np.where(x < 0, np.nan, x))
        is_regular = (x > 0) & (x < np.inf)
        result = exponent * LN2_HIGH + (series + exponent * LN2_LOW)
        return np.where(is_regular, result, special_value)

    def log1p(self, x: Traced) -> Traced:
        u = 1 + x
        # The quotient compensates for the rounding error of `u`.
        return np.where((u == 1) | (u == np.inf), x, self.log(u) * (x / (u - 1)))

    def power(self, x: Traced, y: Traced) -> Traced:
        magnitude = np.where((y == 0) | (abs(x) == 1), 1, np.exp(y * np.log(abs(x))))
        is_integer = np.floor(y) == y
        is_odd = is_integer & (np.floor(y * 0.5) != y * 0.5)
        is_undefined = (x < 0) & (x > -np.inf) & ~is_integer
        signed = np.where(is_odd, np.copysign(magnitude, x), magnitude)
        return np.where(is_undefined, np.nan, signed)
