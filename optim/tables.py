"""Reading a method's `config` and `state` tables.

A method declares its options as a dataclass. Each field is `Annotated` with its validator.
"""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import Annotated, Any, get_type_hints

from .plotting import escape_control_characters
from .validation import (
    create_number_validator,
    require_bool,
    require_count,
    require_fraction,
    require_integer,
    require_limit,
    require_non_negative,
    require_positive,
)

type Table = dict[str, Any]
type Validator = Callable[[str, object], object]  # (name, value) -> the converted value

_require_below_one = create_number_validator("a number from 0 to below 1", lambda n: 0 <= n < 1)
_require_above_one = create_number_validator("a finite number above 1", lambda n: 1 < n < math.inf)
_require_tolerance = create_number_validator("a number", lambda n: not math.isnan(n))

type NonNegative = Annotated[float, require_non_negative]
type Positive = Annotated[float, require_positive]
type Limit = Annotated[float, require_limit]  # infinity disables it
type Tolerance = Annotated[float, _require_tolerance]  # a negative value disables it
type Fraction = Annotated[float, require_fraction]
type BelowOne = Annotated[float, _require_below_one]
type AboveOne = Annotated[float, _require_above_one]
type NonNegativeInt = Annotated[int, require_count]
type PositiveInt = Annotated[int, require_integer]
type Flag = Annotated[bool, require_bool]


def skip_validation[Value](name: str, value: Value) -> Value:
    """The validator of an option that is checked where it is used."""
    return value


def get_validators(options_class: type) -> dict[str, Validator]:
    """The validator in each field's annotation, which may be an alias such as `PositiveInt`."""
    hints = get_type_hints(options_class, include_extras=True).items()
    return {name: getattr(hint, "__value__", hint).__metadata__[0] for name, hint in hints}


def format_suggestion(name: object, choices: Iterable[str]) -> str:
    """The end of an error message about a misspelt `name`: the closest choice, then all."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    normalized = str(name).lower().replace("_", "")
    if normalized == "lr":
        normalized = "learningrate"
    matches = difflib.get_close_matches(normalized, by_lowercase)
    hint = f"Did you mean {by_lowercase[matches[0]]!r}? " if matches else ""
    return (
        f"{hint}The choices are {', '.join(map(escape_control_characters, by_lowercase.values()))}"
    )


def create_choice_validator(*choices: str) -> Validator:
    """The validator of an option that is one of the strings `choices`."""

    def require_choice(name: str, value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} cannot be {value!r:.40}. {format_suggestion(value, choices)}")
        return value

    return require_choice


class MethodSchema[OptionsT]:
    """The keys that one method accepts: scalar options, per-element vectors and its state."""

    def __init__(
        self,
        method: str,
        options_class: type[OptionsT],
        state_keys: Collection[str] = (),
        vector_keys: Collection[str] = (),
    ) -> None:
        self.method = f"optim.{method}"
        self._options_class = options_class
        self._validators = get_validators(options_class)
        # A trailing underscore avoids a keyword: the field lambda_ has the key "lambda".
        self._option_keys = tuple(field.rstrip("_") for field in self._validators)
        self._config_keys = (*self._option_keys, *vector_keys)
        self._state_keys = frozenset(state_keys)
        self._all_keys = self._state_keys.union(self._config_keys)
        # A training loop passes the same values at every step, so they are validated only once.
        self._parse_cached = lru_cache(maxsize=8)(self._parse_options)

    def read_tables(
        self, config: Table | None, state: Table | None
    ) -> tuple[OptionsT, Table, Table]:
        """Return the validated options, the config, and the table that holds the state."""
        if config is None:
            config = {}
        if type(config) is not dict or not self._all_keys.issuperset(config):
            self._check_config(config)
        if state is None:
            state = config
        elif state is not config and (
            type(state) is not dict or not self._state_keys.issuperset(state)
        ):
            self._check_state(state)
        values = tuple(map(config.get, self._option_keys))
        try:
            return self._parse_cached(values), config, state
        except TypeError:  # an unhashable value, such as a nested table
            pass
        return self._parse_options(values), config, state

    def _parse_options(self, values: tuple[object, ...]) -> OptionsT:
        entries = zip(self._validators.items(), self._option_keys, values, strict=True)
        arguments = {
            field: validate(f"{self.method}: {key}", value)
            for (field, validate), key, value in entries
            if value is not None
        }
        return self._options_class(**arguments)

    def _check_config(self, config: object) -> None:
        if not isinstance(config, Mapping):
            raise TypeError(f"{self.method}: config must be a dict, got {type(config).__name__}")
        for key in config:
            if key not in self._all_keys:
                hint = format_suggestion(key, self._config_keys)
                raise ValueError(f"{self.method}: unknown option {key!r}. {hint}")

    def _check_state(self, state: object) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"{self.method}: state must be a dict, got {type(state).__name__}")
        for key in state:
            if key not in self._state_keys:
                raise ValueError(
                    f"{self.method}: unknown state key {key!r}. "
                    "Options belong in config, and each method needs its own state table"
                )
