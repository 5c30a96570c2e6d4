"""Conditions on the values of an array, which a GPU checks without synchronizing."""

from collections.abc import Callable, Hashable
from typing import NamedTuple


class Condition(NamedTuple):
    """A valid value lies from `minimum` to `maximum`, or equals `exception`.

    The error message is `format_error(invalid_value, *error_arguments)`. The validator keeps each
    distinct condition, so `format_error` should be a module-level function.
    """

    minimum: float
    maximum: float
    is_integral: bool
    exception: float | None
    format_error: Callable[..., str | None]
    error_arguments: tuple[Hashable, ...] = ()
