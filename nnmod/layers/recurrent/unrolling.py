"""The loop over time steps, forward and backward, for nnmod's and Caffe's recurrent layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from .cells import Cell, Step


@formula
def select_before_end(time: Array, lengths: Array, before_end: Array, after_end: Array) -> Array:
    return np.where(time < lengths, before_end, after_end)


@formula
def _select_at_end(time: Array, lengths: Array, at_end: Array, elsewhere: Array) -> Array:
    return np.where(time == lengths, at_end, elsewhere)


@formula
def scale_state(state: Array, continuation: Array) -> Array:
    """`state * continuation`, where a continuation of 0 also clears NaN and infinity."""
    return np.where(continuation == 0, 0, continuation * state)


def merge_time_and_batch(steps: Array) -> Array:
    """A view of the contiguous (T, N, K) as (T * N, K)."""
    return steps.reshape(steps.shape[0] * steps.shape[1], steps.shape[2])


class Trajectory(NamedTuple):
    """The buffers of a pass over T time steps, for N sequences with S state arrays of size H."""

    gates: Array  # (T, N, blocks * H); the caller fills in the input's terms
    states: Array  # (S, T + 1, N, H); the caller fills in the initial state, states[:, 0]
    previous_states: Array  # (S, T, N, H): what each step reads, after any continuation
    lengths: Array | None  # (N, 1); a sequence keeps its state after its end
    distinct_lengths: tuple[int, ...]
    continuation: Array | None  # (T, N, 1); multiplies the state before each step

    @classmethod
    def allocate(
        cls,
        gates: Array,
        state_count: int,
        hidden_size: int,
        *,
        lengths: Array | None = None,
        distinct_lengths: tuple[int, ...] = (),
        continuation: Array | None = None,
    ) -> Trajectory:
        step_count, batch_size, _ = gates.shape
        states = kernels.empty((state_count, step_count + 1, batch_size, hidden_size), gates)
        previous_states = states[:, :-1]
        if continuation is not None:
            previous_states = kernels.empty(previous_states.shape, gates)
        distinct_lengths = distinct_lengths or (step_count,)
        return cls(gates, states, previous_states, lengths, distinct_lengths, continuation)

    def get_step(self, time: int) -> Step:
        return Step(self.gates[time], self.previous_states[:, time], self.states[:, time + 1])

    def get_final_state(self) -> list[Array]:
        """[h] or [h, c], each (N, H)."""
        return [self.states[index, -1] for index in range(len(self.states))]


class TrajectoryGradients(NamedTuple):
    input_terms: Array  # like `Trajectory.gates`
    hidden_terms: Array  # (T, N, gates * H), with respect to each step's `h @ weight`
    initial_state: list[Array]  # valid only if requested


def run_steps(cell: Cell, trajectory: Trajectory) -> None:
    """Fill the state after each step."""
    min_length = min(trajectory.distinct_lengths)
    for time in range(len(trajectory.gates)):
        step = trajectory.get_step(time)
        if trajectory.continuation is not None:
            state = trajectory.states[:, time]
            scale_state(state, trajectory.continuation[time], out=step.previous_state)
        cell.forward(step)
        if time >= min_length:
            select_before_end(
                time, trajectory.lengths, step.next_state, step.previous_state, out=step.next_state
            )


def backpropagate_steps(
    cell: Cell,
    trajectory: Trajectory,
    grad_output: Array,
    grad_final_state: Sequence[Array],
    needs_initial_gradient: bool,
) -> TrajectoryGradients:
    """Backpropagation through time, from the gradients of every h, (T, N, H), and of the final
    state, which may be an empty sequence.
    """
    gates = trajectory.gates
    step_count = len(gates)
    transposed_weight = kernels.contiguous(cell.weight.T)
    grad_input_terms = kernels.empty(gates.shape, gates)
    grad_hidden_terms = grad_input_terms
    if not cell.is_additive:
        grad_hidden_terms = kernels.empty((*gates.shape[:2], len(transposed_weight)), gates)
    grad_state = kernels.zeros(trajectory.states[:, 0].shape, gates)
    lengths = step_count if trajectory.lengths is None else trajectory.lengths

    for time in reversed(range(step_count)):
        # The gradient is zero in the padding; that of a final state enters at its sequence's end.
        if time + 1 in trajectory.distinct_lengths:
            for index, grad_final in enumerate(grad_final_state):
                current = grad_state[index]
                _select_at_end(time + 1, lengths, grad_final, current, out=current)
        cell.backward(
            trajectory.get_step(time),
            grad_output[time],
            grad_state,
            grad_input_terms[time],
            grad_hidden_terms[time],
        )
        if time > 0 or needs_initial_gradient:
            kernels.matmul(
                grad_hidden_terms[time],
                transposed_weight,
                grad_state[0],
                accumulate=not cell.is_additive,
            )
            if trajectory.continuation is not None:
                scale_state(grad_state, trajectory.continuation[time], out=grad_state)

    grad_initial_state = [grad_state[index] for index in range(len(grad_state))]
    return TrajectoryGradients(grad_input_terms, grad_hidden_terms, grad_initial_state)
