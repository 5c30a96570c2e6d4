"""Validation of arguments, and prefixes that locate an error."""

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np


def prefix_error(error: BaseException, prefix: str) -> None:
    """Prepend `prefix` to the message, or add it as a note if the class formats its own."""
    if type(error).__str__ is BaseException.__str__ and len(error.args) <= 1:
        error.args = (f"{prefix}{error}",)
    else:
        error.add_note(f"in {prefix.rstrip(': ')}")


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Apply `prefix_error` to a TypeError or ValueError that the block raises."""
    try:
        yield
    except (TypeError, ValueError) as error:
        prefix_error(error, prefix)
        raise


def convert_real(value: object) -> float | None:
    """`value` as a float, or None if it is not a real number. A bool is not a number."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    return None


def require_integer(name: str, value: object, minimum: int | None = 1) -> int:
    """`value` as an int. As in Lua, an integral float such as `784 / 2` is accepted."""
    number = convert_real(value)
    if number is None or not number.is_integer() or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} must be an integer{bound}, got {value!r}")
    return int(value if isinstance(value, numbers.Integral) else number)


def require_float(
    name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """`value` as a float in the closed interval from `minimum` to `maximum`."""
    number = convert_real(value)
    if number is None or not minimum <= number <= maximum:
        raise ValueError(f"{name} must be a number from {minimum} to {maximum}, got {value!r}")
    return number


def require_count(name: str, value: object) -> int:
    """`value` as an int of at least 0."""
    return require_integer(name, value, 0)


def create_number_validator(
    description: str, predicate: Callable[[float], bool]
) -> Callable[[str, object], float]:
    """A function of (name, value) that returns `value` as a float if it satisfies `predicate`."""

    def require_number(name: str, value: object) -> float:
        number = convert_real(value)
        if number is None:
            kind = type(value).__name__
            raise TypeError(f"{name} must be {description}, got {kind} {value!r:.40}")
        if not predicate(number):
            raise ValueError(f"{name} must be {description}, got {value}")
        return number

    return require_number


require_finite = create_number_validator("a finite number", math.isfinite)
require_non_negative = create_number_validator(
    "a finite number, 0 or more", lambda number: 0 <= number < math.inf
)
require_positive = create_number_validator(
    "a finite number above 0", lambda number: 0 < number < math.inf
)
require_limit = create_number_validator("a number above 0", lambda number: number > 0)
require_fraction = create_number_validator("a number from 0 to 1", lambda number: 0 <= number <= 1)


def require_bool(name: str, value: object) -> bool:
    """`value` as a bool. The integers 0 and 1 are accepted."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r:.40}")
    return bool(value)


def require_callable(name: str, value: object) -> Callable[..., object]:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r:.40}")
    return value
