"""The modules of the package torch-rnn."""

from typing import Self

from optim.runtime import Array

from ... import kernels, layers
from ...core.axes import apply_axis_rule
from ...core.checks import expect_arrays
from ...layers.recurrent.base import Recurrent
from ...trees import ArrayTree, is_table


class StateFirstRecurrent(Recurrent):
    """The base of layers whose table input is in reverse order, with the sequence last."""

    replayable = True

    def _reorder_input(self, input: ArrayTree) -> ArrayTree:
        """The input in nnmod's order. An omitted cell state is the remembered one, or zeros."""
        if not is_table(input):
            return input
        state_count = len(self.stateNames)
        if not 2 <= len(input) <= state_count + 1:
            names = ", ".join(f"{name}0" for name in reversed(self.stateNames))
            raise ValueError(f"expected x or [{names}, x], got a table of {len(input)} entries")
        expect_arrays(input, len(input))
        x, *states = input[::-1]
        if len(states) < state_count:
            states.append(self._get_default_cell_state(states[0]))
        return [x, *states]

    def _get_default_cell_state(self, hidden: Array) -> Array:
        if not self.rememberStates:
            return kernels.zeros_like(hidden)
        shape = len(self.stateNames), hidden.size // self.hiddenSize, self.hiddenSize
        return self._ensure_carried_state(shape, False)[1].reshape(hidden.shape)

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        return super().updateOutput(self._reorder_input(input))

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        gradInput = super().backpropagate(self._reorder_input(input), gradOutput, scale, needed)
        return gradInput[: len(input)][::-1] if is_table(gradInput) else gradInput


class LSTM(StateFirstRecurrent, layers.LSTM):
    """torch-rnn's nn.LSTM, whose input is x, [h0, x] or [c0, h0, x]."""


class VanillaRNN(StateFirstRecurrent, layers.RNN):
    """torch-rnn's nn.VanillaRNN, whose input is x or [h0, x]."""


@apply_axis_rule.register(StateFirstRecurrent)
def _track_state_first(module: StateFirstRecurrent, input: ArrayTree, output: ArrayTree) -> None:
    apply_axis_rule.dispatch(Recurrent)(module, input[-1] if is_table(input) else input, output)


class LanguageModel(layers.Sequential):
    """torch-rnn's nn.LanguageModel: from token indices (N, T) to the next token's scores (N, T, V).

    `idx_to_token` lists the tokens, and `token_to_idx` is its inverse; both count from 0. Each
    call continues the previous one's sequences, until `resetStates()`.
    """

    idx_to_token: list[str]
    token_to_idx: dict[str, int]

    def resetStates(self) -> Self:
        """Let the next call start new sequences, in a batch of any size."""
        for module in self.listModules():
            if isinstance(module, Recurrent):
                module.resetStates()
        return self
