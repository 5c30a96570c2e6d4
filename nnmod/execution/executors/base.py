"""What the executors of both devices have in common."""

from collections.abc import Callable, Iterable

import numpy as np

from optim.runtime import Array, Shape

from ..arena import ScratchPool


class Executor[Launch]:
    """The launch recorder while a graph is lowered: backends append to it and run nothing."""

    def __init__(self, scratch: ScratchPool) -> None:
        self.launches: list[Launch] = []
        self.label = ""
        self.retained_arrays: dict[int, Array] = {}
        """The arrays that launches point into, which must outlive them."""
        self._scratch = scratch

    def begin_operation(self, label: str) -> None:
        self.label = label
        self._scratch.release_all()

    def allocate(self, shape: Shape, dtype: np.dtype, strides: Shape | None, nbytes: int) -> Array:
        return self._scratch.allocate(nbytes).get_array(0, shape, strides, dtype)

    def add_launch(self, launch: Launch, arrays: Iterable[Array]) -> None:
        self.launches.append(launch)
        for array in arrays:
            self.retained_arrays[id(array)] = array

    def finish_segment(self) -> Callable[[], None]:
        """A function that runs the launches added since the previous segment."""
        raise NotImplementedError

    def create_redirection(self, buffer: Array) -> Callable[[Array], None] | None:
        """A function that makes the launches read another array in place of `buffer`, or None."""
        return None
