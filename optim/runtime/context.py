"""What happens to a formula or a kernel launch: normally it runs, but a caller may record it.

`run_with` sets a variable in a copy of the context, so no exception, KeyboardInterrupt included,
can leave it set, and other threads never see it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

TRACER: ContextVar[Any] = ContextVar("tracer", default=None)
"""Receives whole operations on symbolic arrays. See `nnmod.execution.tracer`."""

LAUNCH_RECORDER: ContextVar[Any] = ContextVar("launch_recorder", default=None)
"""Receives a backend's launches and supplies scratch memory. See `nnmod.execution.executors`."""

USE_REFERENCE: ContextVar[bool] = ContextVar("use_reference", default=False)
"""Whether to compute with plain NumPy or CuPy instead of compiled kernels."""

HAS_MODE: ContextVar[bool] = ContextVar("has_mode", default=False)
"""False unless `run_with` or `portable` has set a variable. A hot path then reads no other."""


class UntraceableError(Exception):
    """The code being recorded needs array values, so it has to run in Python at every call."""

    owner_id: int | None = None
    """The id of the innermost object that the tracer may replace by a callback."""


def run_with[Value, Result](
    variable: ContextVar[Value], value: Value, function: Callable[..., Result], *args: object
) -> Result:
    """Call `function(*args)` with `variable` set to `value`."""
    context = copy_context()
    context.run(HAS_MODE.set, True)
    context.run(variable.set, value)
    return context.run(function, *args)


def invalidate_trace() -> None:
    """Call this before work that a graph cannot represent, such as reading an array's values."""
    tracer = TRACER.get()
    if LAUNCH_RECORDER.get() is not None or not (tracer is None or tracer.is_specialized):
        raise UntraceableError("this computation cannot be recorded")


@contextmanager
def portable() -> Iterator[None]:
    """Within this block, use the reference backend that the compiled kernels are tested against."""
    had_mode, used_reference = HAS_MODE.get(), USE_REFERENCE.get()
    try:
        HAS_MODE.set(True)
        USE_REFERENCE.set(True)
        yield
    finally:
        USE_REFERENCE.set(used_reference)
        HAS_MODE.set(had_mode)
