"""Saving and restoring every random number generator that a module or a criterion may draw from."""

import functools
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ..kernels.random import getRNGState, setRNGState
from .component import Component, is_user_defined


@contextmanager
def snapshot_random_state(component: Component) -> Iterator[Callable[[], None]]:
    """Yield a function that restores the current random state; it is also called on exit.

    The state covers nnmod's generators, the global ones of `np.random` and `random`, and those that
    are attributes within `component` or that its user-defined methods refer to by name.
    """
    restorers: list[Callable[[], None]] = [
        functools.partial(setRNGState, getRNGState()),
        functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
        functools.partial(random.setstate, random.getstate()),
    ]
    for value in {id(value): value for value in _iter_referenced_values(component)}.values():
        if isinstance(value, np.random.Generator):
            bit_generator = value.bit_generator
            restorers.append(
                functools.partial(setattr, bit_generator, "state", bit_generator.state)
            )
        elif isinstance(value, np.random.RandomState):
            restorers.append(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            restorers.append(functools.partial(value.setstate, value.getstate()))

    def restore_state() -> None:
        for restore in restorers:
            restore()

    try:
        yield restore_state
    finally:
        restore_state()


def _iter_referenced_values(component: Component) -> Iterator[object]:
    """Instance and class attributes, and the global and closure variables of user methods."""
    members = component._collect_descendants()
    for member in members:
        yield from member._iter_attribute_values()
    classes = {base for member in members for base in type(member).__mro__}
    for user_class in filter(is_user_defined, classes):
        for value in vars(user_class).values():
            yield value
            if inspect.isfunction(value):
                with suppress(ValueError):  # a closure variable is not assigned yet
                    variables = inspect.getclosurevars(value)
                    yield from (*variables.globals.values(), *variables.nonlocals.values())
