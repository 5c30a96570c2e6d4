"""Constructing a layer without allocating or initializing its parameters, for file readers."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

_TARGET = contextvars.ContextVar[object]("placeholder_target", default=None)


def construct_with_placeholders[Instance](cls: type[Instance], /, **arguments: object) -> Instance:
    """`cls(**arguments)`, with read-only zeros that take no memory as its own parameters.

    The random generator does not advance. The caller assigns every parameter and its gradient.
    """
    instance = cls.__new__(cls)
    context = contextvars.copy_context()
    context.run(_TARGET.set, instance)
    context.run(cls.__init__, instance, **arguments)
    return instance


def uses_placeholders(module: object) -> bool:
    """Whether `construct_with_placeholders` is running the constructor of `module`."""
    return _TARGET.get() is module


def skip_for_placeholders(reset: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `reset` method, so that it does nothing while its module `uses_placeholders`."""

    @functools.wraps(reset)
    def reset_parameters(self: object, *args: object, **kwargs: object) -> object:
        return self if uses_placeholders(self) else reset(self, *args, **kwargs)

    return reset_parameters
