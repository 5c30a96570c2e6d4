"""Observing the calls in a model without modifying its modules. They then run eagerly."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from optim.runtime import Array
from optim.runtime.context import run_with

from ..trees import ArrayTree

if TYPE_CHECKING:
    from .call import Call

type ForwardHook = Callable[[Call, Callable[[], None]], None]
"""Receives each `Call` and a function that runs its forward pass, which it must call."""

type BackwardHook = Callable[[Call, ArrayTree], None]
"""Receives each `Call` and its gradOutput, before the call's backward pass."""


class RowGradient(NamedTuple):
    """The gradient `scale * rows` of the rows `indices` of a table, except for `skipped_row`."""

    indices: Array
    rows: Array
    scale: float
    skipped_row: int


class Hooks(NamedTuple):
    forward: ForwardHook | None = None
    backward: BackwardHook | None = None
    row_gradients: dict[int, list[RowGradient]] | None = None
    """Collects what layers would add to the gradient arrays whose ids are its keys."""


ACTIVE_HOOKS = ContextVar[Hooks | None]("hooks", default=None)


def run_with_hook[Result](
    hook: BackwardHook, function: Callable[..., Result], *args: object
) -> Result:
    """Call `function(*args)` with a backward hook."""
    return run_with(ACTIVE_HOOKS, Hooks(backward=hook), function, *args)


def run_with_forward_hook[Result](
    hook: ForwardHook, function: Callable[..., Result], *args: object
) -> Result:
    return run_with(ACTIVE_HOOKS, Hooks(forward=hook), function, *args)
