"""The container that chains modules."""

from ...core.axes import ensure_axis_tracking
from ...core.container import Container
from ...trees import ArrayTree

__all__ = ["Sequential"]


class Sequential(Container):
    """Feeds each module's output to the next: y = f_n(... f_1(f_0(x)))."""

    replayable = True

    @ensure_axis_tracking
    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        calls = []
        for index in range(len(self.modules)):
            calls.append(self.run(index, input))
            input = calls[-1].output
        self._saved = calls
        self.output = input
        return input

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree:
        for call in reversed(self._saved):
            gradOutput = call.backward(gradOutput, scale, needed or call is not self._saved[0])
        return gradOutput

    def _needs_input_gradient(self) -> bool:
        return super()._needs_input_gradient() and all(
            module._needs_input_gradient() for module in self.modules[:1]
        )

    def _format_diagram(self) -> list[str]:
        stages = ["input", *(f"({index})" for index in range(len(self))), "output"]
        return [f"[{' -> '.join(stages)}]", *super()._format_diagram()]
