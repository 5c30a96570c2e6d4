"""Making `fork` safe while other threads import, compile or launch kernels.

A child process inherits every lock but only the forking thread, so a lock that another thread held
would never be released. The forking thread therefore holds all such locks itself during the fork.
"""

import importlib
import logging  # noqa: F401  (see the registration below)
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

# These packages import their backends at first use, in whichever thread needs them.
_LAZY_IMPORT_PREFIXES = ("optim.", "nnmod.")

_guards: list[Callable[[], AbstractContextManager[object]]] = []
_thread_state = threading.local()


def hold_during_fork(guard: Callable[[], AbstractContextManager[object]]) -> None:
    """Enter the context `guard()` around every fork. Later guards are entered first."""
    _guards.append(guard)


def _find_running_imports() -> set[str]:
    return {
        name
        for name, module in sys.modules.copy().items()
        if name.startswith(_LAZY_IMPORT_PREFIXES)
        and getattr(getattr(module, "__spec__", None), "_initializing", False)
    }


def _enter_guards() -> None:
    awaited_imports: set[str] = set()
    while True:
        _thread_state.stack = stack = ExitStack()
        guards = list(_guards)
        for guard in reversed(guards):
            stack.enter_context(guard())
        running_imports = _find_running_imports() - awaited_imports
        if not running_imports and guards == _guards:
            return
        # An import may need one of the guarded locks, and may register another guard.
        stack.close()
        for name in running_imports:
            importlib.import_module(name)  # blocks until the other thread has finished it
        awaited_imports |= running_imports


def _exit_guards() -> None:
    _thread_state.stack.close()


# Hooks run in reverse order of registration. This one must run before `logging` takes its lock,
# because the imports and compilations that it waits for need that lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_enter_guards, after_in_parent=_exit_guards, after_in_child=_exit_guards
    )
