"""The base of modules that compute both gradients at once."""

from typing import Any

from .component import EMPTY_ARRAY, is_user_defined
from .module import Module


class JointModule(Module):
    """A module whose two gradients share most of their work, and so come from one method."""

    def backpropagate(self, input: Any, gradOutput: Any, scale: float | None, needed: bool) -> Any:
        """Add `scale` times the parameters' gradient, unless `scale` is None.

        Returns the input's gradient, or anything if that is not `needed`.
        """
        raise NotImplementedError("a container must define updateGradInput, or backpropagate")

    def updateGradInput(self, input: Any, gradOutput: Any) -> Any:
        self.gradInput = self._backward(input, gradOutput, None, True)
        return self.gradInput

    def accGradParameters(self, input: Any, gradOutput: Any, scale: float = 1.0) -> None:
        if self._defines_backpropagate():
            self._backward(input, gradOutput, scale, False)

    def _defines_backpropagate(self) -> bool:
        return type(self).backpropagate is not JointModule.backpropagate

    def _accumulates_gradients(self) -> bool:
        return self._defines_backpropagate() or is_user_defined(self.accGradParameters)

    def _backward(self, input: Any, gradOutput: Any, scale: float | None, needed: bool) -> Any:
        if self.output is EMPTY_ARRAY:
            raise RuntimeError("backward needs a forward before it")
        return self.backpropagate(input, gradOutput, scale, needed)
