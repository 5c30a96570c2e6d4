"""The unit of computation that a graph is made of."""

from collections.abc import Sequence

from optim.runtime import Array
from optim.runtime.context import TRACER

from .dispatch import get_backend


class Primitive:
    """An operation that writes to given arrays. By default, the backend function `name` does it.

    Calling it runs it, or during tracing adds it to the graph. Passes compare primitives by
    identity.
    """

    is_barrier = False
    """Whether passes must not move other operations across it."""

    def __init__(self, name: str, has_side_effects: bool = False) -> None:
        self.name = name
        self.has_side_effects = has_side_effects
        """Whether it must run even if nothing reads its outputs."""

    def __call__(
        self, outputs: Sequence[Array], inputs: Sequence[object], accumulates: bool = False
    ) -> None:
        """`accumulates` says that the last output is also read."""
        if (tracer := TRACER.get()) is None:
            self.run(outputs, inputs)
        else:
            tracer.record(self, outputs, inputs, accumulates)

    def run(self, outputs: Sequence[Array], inputs: Sequence[object]) -> None:
        getattr(get_backend(*outputs, *inputs), self.name)(*outputs, *inputs)
