"""Lua's calling conventions, which ported scripts and modules rely on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_none_as_default(constructor: Callable[..., None]) -> Callable[..., None]:
    """As `nil` does in Lua, None stands for an argument's default."""

    @functools.cache  # inspecting a signature takes longer than most constructors
    def get_defaults() -> dict[int | str, object]:
        """By name and, for a positional parameter, also by index."""
        defaults: dict[int | str, object] = {}
        for index, parameter in enumerate(inspect.signature(constructor).parameters.values()):
            if parameter.default is not parameter.empty:
                defaults[parameter.name] = parameter.default
                if parameter.kind is not parameter.KEYWORD_ONLY:
                    defaults[index] = parameter.default
        return defaults

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        if any(value is None for value in (*args, *kwargs.values())):
            defaults = get_defaults()
            args = tuple(
                defaults.get(i) if value is None else value for i, value in enumerate(args)
            )
            kwargs = {k: defaults.get(k) if value is None else value for k, value in kwargs.items()}
        constructor(*args, **kwargs)

    return construct


def takes_scale(method: Any) -> bool:
    """Lua drops the arguments that a function does not name, so ported methods may lack it."""
    code = getattr(method, "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARARGS:
        return True
    return code.co_argcount - inspect.ismethod(method) > 2


def has_parameters(module: Any) -> bool:
    """A ported `parameters` may return None where it has none."""
    return bool((module.parameters() or [()])[0])
