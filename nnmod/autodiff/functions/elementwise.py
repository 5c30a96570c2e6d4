"""NumPy's ufuncs, and other functions that work element by element."""

import math

import numpy as np
from numpy.typing import DTypeLike

from optim.runtime.trace import Traced

from ..formulas import OPERATORS
from ..symbol import IMPLEMENTATIONS, Implementation, Symbol, implements
from .arguments import find_graph


def _create_ufunc(operator: str) -> Implementation:
    return lambda *operands: find_graph(*operands).apply_elementwise(operator, *operands)


IMPLEMENTATIONS.update({operator: _create_ufunc(operator) for operator in OPERATORS})


@implements("where")
def select_elements(condition: Traced, x: Traced, y: Traced) -> Traced:
    return find_graph(condition, x, y).apply_elementwise("where", condition, x, y)


@implements("clip")
def clip_elements(
    a: Traced, a_min: Traced = None, a_max: Traced = None, *, min: Traced = None, max: Traced = None
) -> Traced:
    for bound in (a_min, min):
        a = a if bound is None else np.maximum(a, bound)
    for bound in (a_max, max):
        a = a if bound is None else np.minimum(a, bound)
    return a


@implements("logaddexp")
def add_exponentials(a: Traced, b: Traced) -> Traced:
    # Unlike maximum and abs, these selections have the right derivatives where a equals b.
    larger = np.where(a > b, a, b)
    smaller = np.where(a > b, b, a)
    return larger + np.log1p(np.exp(np.where(np.isinf(a) & (a == b), 0, smaller - larger)))


@implements("arcsinh")
def compute_arcsinh(x: Traced) -> Traced:
    sign = np.where(x < 0, -1.0, 1.0)
    magnitude = sign * x
    moderate = np.log1p(magnitude + x * x / (1 + np.sqrt(1 + x * x)))
    return sign * np.where(magnitude > 1e9, np.log(magnitude) + math.log(2), moderate)


@implements("arctan2")
def compute_arctan2(y: Traced, x: Traced) -> Traced:
    sign = np.copysign(1.0, y)
    is_steep = abs(y) > abs(x)
    ratio = np.where(is_steep, -x, y) / np.where(is_steep, y, np.where(x == 0, 1.0, x))
    return np.arctan(ratio) + sign * np.where(is_steep, np.pi / 2, np.where(x < 0, np.pi, 0.0))


@implements("round", "around")
def round_elements(a: Traced, decimals: int = 0) -> Traced:
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


@implements("nan_to_num")
def replace_nonfinite(
    x: Traced, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Traced:
    limit = float(np.finfo(x.graph.dtype).max)
    upper = limit if posinf is None else posinf
    lower = -limit if neginf is None else neginf
    return np.where(np.isnan(x), nan, np.where(np.isinf(x), np.where(x > 0, upper, lower), x))


@implements("astype")
def convert_dtype(x: Traced, dtype: DTypeLike, copy: bool = True) -> Traced:
    """The values become those of `dtype`, but stay floats of the model's precision."""
    kind = np.dtype(dtype).kind
    if kind not in "biuf":
        raise TypeError(f"astype supports real dtypes, got {np.dtype(dtype)}")
    if kind == "b":
        return x != 0
    if x.is_boolean:
        return x * 1.0
    return x if kind == "f" else np.trunc(x)


@implements("full_like")
def create_full_like(a: Symbol, fill_value: Traced, dtype: DTypeLike | None = None) -> Traced:
    # The unselected `a` supplies the shape and the axis roles.
    result = select_elements(1.0, fill_value, a)
    return convert_dtype(result, a.dtype if dtype is None else dtype)


def _create_logical_ufunc(name: str, function: np.ufunc) -> Implementation:
    def apply_to_booleans(*operands: Traced) -> Traced:
        symbols = [operand for operand in operands if isinstance(operand, Symbol)]
        if not all(symbol.is_boolean for symbol in symbols):
            raise TypeError(
                f"np.{name} (&, |, ^ or ~) supports only booleans, got {symbols}; "
                "compare first, as in mask != 0"
            )
        return function(*operands)

    return apply_to_booleans


_COMPOSITES: dict[str, Implementation] = {
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arccosh": lambda x: np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arcsin": lambda x: 2 * np.arctan(x / (1 + np.sqrt((1 - x) * (1 + x)))),
    "arctanh": lambda x: 0.5 * (np.log1p(x) - np.log1p(-x)),
    "bitwise_and": _create_logical_ufunc("bitwise_and", np.logical_and),
    "bitwise_or": _create_logical_ufunc("bitwise_or", np.logical_or),
    "bitwise_xor": _create_logical_ufunc("bitwise_xor", np.logical_xor),
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "copy": lambda a: a,
    "copysign": lambda x, y: np.where((y < 0) | (np.divide(1, y) < 0), -abs(x), abs(x)),
    "cosh": lambda x: 0.5 * (np.exp(x) + np.exp(-x)),
    "deg2rad": lambda x: x * (np.pi / 180),
    "degrees": lambda x: np.rad2deg(x),
    "exp2": lambda x: np.power(2.0, x),
    "expit": lambda x: 1 / (1 + np.exp(-x)),  # of scipy.special
    "fabs": lambda x: abs(x),
    "float_power": lambda x, y: np.power(x, y),
    "floor_divide": lambda x, y: np.floor(x / y),
    "fmax": lambda x, y: np.where(np.isnan(y) | (x >= y), x, y),
    "fmin": lambda x, y: np.where(np.isnan(y) | (x <= y), x, y),
    "fmod": lambda x, y: x - np.trunc(x / y) * y,
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, 0.5 + 0.5 * np.sign(x)),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "invert": _create_logical_ufunc("invert", np.logical_not),
    "isfinite": lambda x: abs(x) < np.inf,
    "isinf": lambda x: abs(x) == np.inf,
    "isnan": lambda x: x != x,
    "log10": lambda x: np.log(x) / math.log(10),
    "log2": lambda x: np.log(x) / math.log(2),
    "logical_xor": lambda x, y: np.logical_not(x) != np.logical_not(y),
    "ones_like": lambda a, dtype=None: create_full_like(a, 1.0, dtype),
    "positive": lambda x: x,
    "rad2deg": lambda x: x * (180 / np.pi),
    "radians": lambda x: np.deg2rad(x),
    "reciprocal": lambda x: 1 / x,
    "remainder": lambda x, y: x - np.floor(x / y) * y,
    "sinh": lambda x: 0.5 * (np.expm1(x) - np.expm1(-x)),
    "square": lambda x: x * x,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "zeros_like": lambda a, dtype=None: create_full_like(a, 0.0, dtype),
}
IMPLEMENTATIONS.update(_COMPOSITES)
