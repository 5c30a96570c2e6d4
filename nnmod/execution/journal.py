"""What lets one call run its graph more than once without repeating a side effect.

A callback's output shapes are unknown until it has run. So the tracer runs the operations before
it, then the callback, and continues; afterwards the finished graph runs from its beginning. The
same happens if a callback returns new shapes during a replay. The journal rolls back the state
that operations updated, such as running statistics, and supplies each callback's first result.
"""

from collections.abc import Iterable
from typing import NamedTuple

from optim.runtime import Array
from optim.runtime.memory import copy_array

from ..trees import ArrayTree

type Snapshot = list[tuple[Array, Array]]  # pairs of a live array and a copy of its values


class CallbackResult(NamedTuple):
    outputs: ArrayTree
    state: object
    snapshot: Snapshot
    """The updated arrays as they were after the callback, which may have changed them too."""


def take_snapshot(arrays: Iterable[Array]) -> Snapshot:
    return [(array, copy_array(array)) for array in arrays]


def restore_snapshot(snapshot: Snapshot) -> None:
    for array, values in reversed(snapshot):
        array[...] = values


class Journal:
    """The side effects of one call so far."""

    def __init__(self) -> None:
        self.results: dict[object, CallbackResult] = {}
        self._initial_state: Snapshot = []
        self._tracked_views: set[object] = set()

    def track_array(self, view: object, array: Array) -> None:
        """Remember the values of `array` before an operation first writes to it."""
        if view not in self._tracked_views:
            self._tracked_views.add(view)
            self._initial_state += take_snapshot([array])

    def add_result(self, key: object, outputs: ArrayTree, state: object, complete: bool) -> None:
        """Unless `complete`, snapshot only integer arrays, which hold the random generator."""
        arrays = [array for array, _ in self._initial_state if complete or array.dtype.kind != "f"]
        self.results[key] = CallbackResult(outputs, state, take_snapshot(arrays))

    def roll_back(self) -> None:
        restore_snapshot(self._initial_state)
