"""The base class of layers that apply one function to every element."""

from typing import ClassVar

from optim.runtime import Array, Formula

from ...core.module import Module


class Pointwise(Module):
    """The base of elementwise layers, y = f(x), for any shape.

    A subclass has the formulas `function(x, *options)` and `gradient(x, gradOutput, *options)`,
    and lists in `options` the attributes to pass to them. The gradient takes x rather than y,
    because computing y again is faster than reading it from memory.
    """

    takes = "array"
    replayable = True
    function: ClassVar[Formula]
    gradient: ClassVar[Formula]
    options: ClassVar[tuple[str, ...]] = ()

    def _get_option_values(self) -> list[object]:
        return [getattr(self, name) for name in self.options]

    def updateOutput(self, input: Array) -> Array:
        self.output = self.function(input, *self._get_option_values())
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = self.gradient(input, gradOutput, *self._get_option_values())
        return self.gradInput
