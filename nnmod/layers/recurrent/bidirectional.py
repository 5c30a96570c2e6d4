"""The container that reads sequences in both directions."""

import numpy as np

from optim.runtime import Array, namespace

from ... import kernels
from ...core.container import Container
from ...trees import ArrayTree, is_table, iter_leaves
from .base import Recurrent
from .sequences import SequenceBatch

__all__ = ["Bidirectional"]


def _concatenate_directions(forward: list[Array], reverse: list[Array]) -> list[Array]:
    return [kernels.concatenate(pair, -1) for pair in zip(forward, reverse, strict=True)]


def _reverse_time(batch: Array, sequences: SequenceBatch) -> Array:
    """Reverse each sequence of (N, T, K) up to its length. The padding stays at the end."""
    if sequences.lengths is None:
        return batch[:, ::-1]
    lengths = sequences.read_lengths()[:, None]
    times = np.arange(batch.shape[1])
    source_times = np.where(times < lengths, lengths - 1 - times, times)
    indices = (np.arange(len(batch))[:, None] * len(times) + source_times).ravel()
    rows = kernels.reshape(batch, (len(indices), batch.shape[2]))
    return kernels.take_rows(rows, namespace(batch).asarray(indices)).reshape(batch.shape)


class Bidirectional(Container):
    """Runs a recurrent layer in both directions of time, from (N, T, D) to (N, T, 2H).

        y = concatenate(layer(x), reversed(reverseLayer(reversed(x))))

    `layer` is an LSTM, GRU or RNN, and `reverseLayer` defaults to a copy of it with new weights.
    The input has the formats that `layer` takes. With lengths, each sequence is read backwards from
    its own end. Initial and final states are (N, 2H), the forward direction's first.
    """

    replayable = True

    def __init__(self, layer: Recurrent, reverseLayer: Recurrent | None = None) -> None:
        if reverseLayer is None and isinstance(layer, Recurrent):
            reverseLayer = layer.clone().reset()
        super().__init__(*iter_leaves([layer, reverseLayer]))
        self._get_directions()

    def _get_directions(self) -> list[Recurrent]:
        """The forward and the reverse layer, validated on each call as children can be replaced."""
        layers = [module for module in self.modules if isinstance(module, Recurrent)]
        if not len(layers) == len(self.modules) == 2:
            raise TypeError(f"Bidirectional takes layers such as nn.LSTM(4, 3), got {self.modules}")
        if len({(layer.inputSize, layer.stateNames, layer.returnState) for layer in layers}) > 1:
            raise ValueError(
                "both directions of Bidirectional need the same inputSize, state arrays and "
                f"returnState, got {layers}"
            )
        if layers[1].rememberStates:
            raise ValueError(
                "the reverse direction of Bidirectional cannot remember states, as it does not "
                "end where the next call begins; pass a reverseLayer without rememberStates"
            )
        return layers

    def _split_directions(self, arrays: list[Array]) -> tuple[list[Array], list[Array]]:
        size = self._get_directions()[0].hiddenSize
        return [array[..., :size] for array in arrays], [array[..., size:] for array in arrays]

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        layer, reverse_layer = self._get_directions()
        hidden_size = layer.hiddenSize + reverse_layer.hiddenSize
        sequences = SequenceBatch.parse(input, layer.inputSize, layer.stateNames, hidden_size)
        forward_state, reverse_state = self._split_directions(sequences.initial)
        lengths = [] if sequences.lengths is None else [sequences.lengths]
        reversed_x = _reverse_time(sequences.x, sequences)
        forward_call = self.run(0, [sequences.x, *forward_state, *lengths])
        reverse_call = self.run(1, [reversed_x, *reverse_state, *lengths])
        self._saved = sequences, forward_call, reverse_call

        forward_outputs = list(iter_leaves(forward_call.output))
        reverse_outputs = list(iter_leaves(reverse_call.output))
        reverse_outputs[0] = _reverse_time(reverse_outputs[0], sequences)
        outputs = _concatenate_directions(forward_outputs, reverse_outputs)
        self.output = sequences.restore_format(outputs, layer.returnState)
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        sequences, forward_call, reverse_call = self._saved
        forward_parts, reverse_parts = self._split_directions(sequences.add_batch_axis(gradOutput))
        reverse_parts[0] = _reverse_time(reverse_parts[0], sequences)
        has_states = is_table(gradOutput)
        grad_forward = forward_call.backward(
            forward_parts if has_states else forward_parts[0], scale, needed
        )
        grad_reverse = reverse_call.backward(
            reverse_parts if has_states else reverse_parts[0], scale, needed
        )
        if not needed:
            return None
        grad_x = kernels.add(grad_forward[0], _reverse_time(grad_reverse[0], sequences))
        states = slice(1, 1 + len(sequences.initial))
        grad_initial_state = _concatenate_directions(grad_forward[states], grad_reverse[states])
        return sequences.assemble_gradient([grad_x, *grad_initial_state], input)

    def _format_diagram(self) -> list[str]:
        return self._format_branches()
