"""LSTM, RNN and LSTMUnit. Time is the first axis, and a `cont` of 0 starts a new sequence."""

import math

from optim.runtime import Array, Shape, namespace

from ... import kernels
from ... import layers as nn
from ...core.joint import JointModule
from ...core.module import Module
from ...layers.recurrent.cells import (
    Cell,
    LSTMCell,
    RNNCell,
    compute_lstm_gradients,
    compute_lstm_state,
    split_gates,
)
from ...layers.recurrent.unrolling import (
    Trajectory,
    backpropagate_steps,
    merge_time_and_batch,
    run_steps,
    scale_state,
)
from ...trees import ArrayTree, Table, get_shapes, iter_leaves
from ..registry import BuildResult, Layer, chain_modules, register
from .dense import create_linear
from .shape import create_flatten


class LSTMUnit(Module):
    """One LSTM step without weights, from [c, gates, cont] to [c, h].

    The shapes are (1, N, H), (1, N, 4H) and (1, N). The gates are the preactivations of the input,
    forget and output gates and of the candidate. `cont` multiplies the previous c.
    """

    takes = "table"
    replayable = True

    def updateOutput(self, input: Table) -> list[Array]:
        c, gates, continuation = input
        previous_c = scale_state(c, continuation[..., None])
        *activations, h, next_c = compute_lstm_state(*split_gates(gates, c.shape[-1]), previous_c)
        self._saved = activations, previous_c, next_c
        self.output = [next_c, h]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Table) -> list[Array]:
        c, gates, continuation = input
        activations, previous_c, next_c = self._saved
        grad_next_c, grad_h = gradOutput
        grad_gates = kernels.empty_like(gates)
        grad_c = kernels.empty_like(c)
        out = *split_gates(grad_gates, c.shape[-1]), grad_c
        compute_lstm_gradients(*activations, previous_c, next_c, 0.0, grad_h, grad_next_c, out=out)
        scale_state(grad_c, continuation[..., None], out=grad_c)
        self.gradInput = [grad_c, grad_gates, kernels.zeros_like(continuation)]
        return self.gradInput


class Recurrence(JointModule):
    """The time loop of Caffe's RNN or LSTM, on input that is already projected to the gates.

        gates[t] = x[t] + static + weight @ (cont[t] * h)

    Takes [x, cont] of (T, N, gates) and (T, N), followed by `static` of (N, gates) if it has one.
    Outputs every h, (T, N, H), and keeps the final state for the next call. If it is `exposed`, the
    initial state comes from further inputs of (1, N, H), and the final state follows the output.
    """

    takes = "table"
    replayable = True
    weight: Array
    gradWeight: Array

    def __init__(self, shape: Shape, static: bool, exposed: bool) -> None:
        self.addParameter("weight", shape)
        self.static = static
        self.exposed = exposed
        self.state: list[Array] = []  # belongs to the data, so it is not in `bufferNames`

    def _is_lstm(self) -> bool:
        return self.weight.shape[0] != self.weight.shape[1]

    def _create_cell(self) -> Cell:
        return LSTMCell(self.weight.T) if self._is_lstm() else RNNCell(self.weight.T)

    def _get_initial_state(self, input: Table) -> list[Array]:
        """Validate the input, and return [h] or [h, c], each (N, H)."""
        step_count, batch_size, _ = input[0].shape
        gate_size, hidden_size = self.weight.shape
        state_count = 2 if self._is_lstm() else 1
        state_shape = batch_size, hidden_size
        expected: list[Shape] = [(step_count, batch_size)]
        if self.static:
            expected.append((batch_size, gate_size))
        if self.exposed:
            expected += [(1, *state_shape)] * state_count
        if (actual := get_shapes(input[1:])) != expected:
            raise ValueError(f"expected {expected} after the sequence, got {actual}")
        if self.exposed:
            return [state[0] for state in input[-state_count:]]
        if get_shapes(self.state) != [state_shape] * state_count:
            xp = namespace(self.weight)
            self.state = [xp.zeros(state_shape, self.weight.dtype) for _ in range(state_count)]
        return self.state

    def updateOutput(self, input: Table) -> ArrayTree:
        initial_state = self._get_initial_state(input)
        gates = kernels.empty(input[0].shape, input[0])
        kernels.add(input[0], input[2] if self.static else 0.0, out=gates)
        trajectory = Trajectory.allocate(
            gates, len(initial_state), self.weight.shape[1], continuation=input[1][..., None]
        )
        for index, state in enumerate(initial_state):
            kernels.copy(state, trajectory.states[index, 0])
        run_steps(self._create_cell(), trajectory)
        self._saved = trajectory

        output = trajectory.states[0, 1:]
        final_state = trajectory.get_final_state()
        if self.exposed:
            self.output = [output, *(state[None] for state in final_state)]
        else:
            for state, remembered in zip(final_state, self.state, strict=True):
                kernels.copy(state, remembered)
            self.output = output
        return self.output

    def backpropagate(
        self, input: Table, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> list[Array]:
        trajectory = self._saved
        grad_output, *grad_final_state = iter_leaves(gradOutput)
        gradients = backpropagate_steps(
            self._create_cell(),
            trajectory,
            grad_output,
            [grad[0] for grad in grad_final_state],
            needs_initial_gradient=self.exposed,
        )
        if scale is not None:
            kernels.matmul(
                merge_time_and_batch(gradients.hidden_terms).T,
                merge_time_and_batch(trajectory.previous_states[0]),
                self.gradWeight,
                scale=scale,
                accumulate=True,
            )
        gradInput = [gradients.input_terms, kernels.zeros_like(input[1])]
        if self.static:
            gradInput.append(kernels.reduce_sum(gradients.input_terms, 0)[0])
        if self.exposed:
            gradInput += [grad[None] for grad in gradients.initial_state]
        return gradInput


def _create_input_projections(layer: Layer, gate_size: int, has_static: bool) -> Module:
    """The table that projects x and any static input to the gates, and passes on the rest."""
    options = type(layer.spec.recurrent_param)()
    options.CopyFrom(layer.spec.recurrent_param)
    options.num_output = gate_size

    def create_projection(shape: Shape, axis: int, bias: bool) -> Module:
        linear = create_linear(layer, math.prod(shape[axis:]), options, bias)
        return chain_modules(create_flatten(len(shape), axis), linear)

    projections: list[Module] = [nn.Identity() for _ in layer.shapes]
    projections[0] = create_projection(layer.shapes[0], axis=2, bias=True)
    if has_static:
        projections[2] = create_projection(layer.shapes[2], axis=1, bias=False)
    return nn.ParallelTable(*projections)


@register("LSTM", bottoms=(2, 5), tops=(1, 3))
@register("RNN", bottoms=(2, 4), tops=(1, 2))
def build_recurrent(layer: Layer) -> BuildResult:
    options = layer.spec.recurrent_param
    is_lstm = layer.spec.type == "LSTM"
    shape = layer.shape
    hidden_size = options.num_output
    exposed_count = (2 if is_lstm else 1) if options.expose_hidden else 0
    static_count = len(layer.shapes) - 2 - exposed_count
    if static_count not in (0, 1) or len(layer.spec.top) != 1 + exposed_count:
        raise ValueError(
            "the bottoms are x, cont, an optional static input, and with expose_hidden the initial "
            "state; the tops are y, and with expose_hidden the final state. Got "
            f"{len(layer.shapes)} bottoms and {len(layer.spec.top)} tops"
        )
    if len(shape) < 2 or layer.shapes[1] != shape[:2]:
        raise ValueError(f"expected x of (T, N, ...) and cont of (T, N), got {layer.shapes[:2]}")

    gate_size = 4 * hidden_size if is_lstm else hidden_size
    projections = _create_input_projections(layer, gate_size, static_count > 0)
    recurrence = Recurrence((gate_size, hidden_size), static_count > 0, exposed_count > 0)
    layer.blob(recurrence, "weight", options.weight_filler)
    output_projection = None
    if not is_lstm:
        linear = create_linear(layer, hidden_size, options, bias=True)
        output_projection = chain_modules(linear, nn.Tanh())
        if exposed_count:
            output_projection = nn.ParallelTable(output_projection, nn.Identity())
    top_shapes = [(*shape[:2], hidden_size), *[(1, shape[1], hidden_size)] * exposed_count]
    return chain_modules(projections, recurrence, output_projection), top_shapes


@register("LSTMUnit", bottoms=3, tops=2)
def build_lstm_unit(layer: Layer) -> BuildResult:
    shape = layer.shape
    if len(shape) != 3 or layer.shapes[1:] != [(*shape[:2], 4 * shape[2]), shape[:2]]:
        raise ValueError(f"expected (1, N, H), (1, N, 4 H) and (1, N), got {layer.shapes}")
    return LSTMUnit(), [shape, shape]
