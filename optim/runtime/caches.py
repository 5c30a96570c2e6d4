"""Caches of launch plans. All are cleared when their tables exceed a common memory limit."""

import functools
from collections.abc import Callable, Hashable

MAX_CACHED_BYTES = 32 << 20
PLAN_OVERHEAD_BYTES = 2000  # the Python objects of one plan

clear_callbacks: dict[int, Callable[[], None]] = {}  # by the id of the cache
_cached_bytes = 0


def record_plan_size(table_bytes: int) -> None:
    """Account for a new plan whose tables take `table_bytes` bytes."""
    global _cached_bytes
    _cached_bytes += table_bytes + PLAN_OVERHEAD_BYTES
    if _cached_bytes > MAX_CACHED_BYTES:
        _cached_bytes = 0
        for clear in list(clear_callbacks.values()):
            clear()


def cache_plans[Plan](function: Callable[..., Plan]) -> Callable[[*tuple[Hashable, ...]], Plan]:
    """Memoize `function`, which must call `record_plan_size` for each plan that it creates."""
    cached = functools.cache(function)
    clear_callbacks[id(cached)] = cached.cache_clear
    return cached
