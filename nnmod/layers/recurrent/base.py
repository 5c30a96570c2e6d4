"""The base class of LSTM, GRU and RNN: parameters, the input projection, remembered state."""

from typing import ClassVar, Self

from optim.runtime import Array, Shape, invalidate_trace, namespace

from ... import kernels
from ...core.arrays import copy_tree
from ...core.checks import validate_integer
from ...core.joint import JointModule
from ...trees import ArrayTree
from .cells import Cell
from .sequences import SequenceBatch
from .unrolling import Trajectory, backpropagate_steps, merge_time_and_batch, run_steps


class Recurrent(JointModule):
    """The base of layers that map (N, T, D) to (N, T, H), or (T, D) to (T, H), step by step.

    The input is x, or a list of x, then the initial state if any, then the lengths if any.
    Steps beyond a sequence's length are never read; they keep its state and output zeros.
    With `returnState` the output is a list of y and the final state, and takes gradients for both.
    With `rememberStates` each call starts where the previous one ended, until `resetStates()`.

    The first D rows of `weight` multiply x, and the other H rows multiply h.
    """

    replayable = True
    stateNames: ClassVar[tuple[str, ...]] = ("h",)
    _gate_count: ClassVar[int] = 1  # blocks of H columns in the weight
    _bias_block_count: ClassVar[int] = 1  # blocks of H elements in the bias and in `Step.gates`
    weight: Array
    gradWeight: Array
    bias: Array
    gradBias: Array

    carried: Array | None = None
    """The remembered state, (S, N, H). It belongs to the data, so it is not in `bufferNames`."""

    def __init__(
        self,
        inputSize: int,
        hiddenSize: int,
        *,
        rememberStates: bool = False,
        returnState: bool = False,
    ) -> None:
        self.inputSize = validate_integer(self, "inputSize", inputSize)
        self.hiddenSize = validate_integer(self, "hiddenSize", hiddenSize)
        self.rememberStates = rememberStates
        self.returnState = returnState
        row_count = self.inputSize + self.hiddenSize
        self.addParameter("weight", (row_count, self._gate_count * self.hiddenSize))
        self.addParameter("bias", (self._bias_block_count * self.hiddenSize,))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.hiddenSize, self.weight, self.bias)
        return self.resetStates()

    def resetStates(self) -> Self:
        """Let the next call start from zeros, with a batch of any size."""
        if self.carried is not None:
            self.carried.fill(0)  # in place, so that compiled graphs stay valid
        return self

    def finalState(self) -> list[Array]:
        """A copy of the state, [h] or [h, c], in which the latest `forward` left each sequence."""
        if self._saved is None:
            raise RuntimeError(f"{type(self).__name__}: finalState needs a forward before it")
        sequences, _, trajectory = self._saved
        final_state: list[Array] = sequences.restore_format(trajectory.get_final_state(), True)
        return list(copy_tree(final_state))

    def _create_cell(self, hidden_weight: Array) -> Cell:
        raise NotImplementedError

    def _ensure_carried_state(self, shape: Shape, has_initial_state: bool) -> Array:
        """`carried`, allocated again if the batch size has changed."""
        if self.carried is None or self.carried.shape != shape:
            if self.carried is not None and not has_initial_state and self.carried.any():
                raise ValueError(
                    f"the remembered state is that of {self.carried.shape[1]} sequences, "
                    f"but this batch has {shape[1]}; call resetStates() first"
                )
            self.carried = namespace(self.weight).zeros(shape, self.weight.dtype)
        return self.carried

    def _allocate_trajectory(self, sequences: SequenceBatch) -> Trajectory:
        batch_size, step_count, _ = sequences.x.shape
        gates = kernels.empty((step_count, batch_size, len(self.bias)), sequences.x)
        if sequences.lengths is None:
            return Trajectory.allocate(gates, len(self.stateNames), self.hiddenSize)
        return Trajectory.allocate(
            gates,
            len(self.stateNames),
            self.hiddenSize,
            lengths=sequences.lengths[:, None],
            distinct_lengths=tuple(set(sequences.read_lengths().tolist())),
        )

    def _run_time_loop(self, input_rows: Array, trajectory: Trajectory) -> None:
        """Project the whole (T * N, D) input, and then run the cell over each time step."""
        column_count = self.weight.shape[1]
        input_terms = merge_time_and_batch(trajectory.gates)[:, :column_count]
        weight, bias = self.weight[: self.inputSize], self.bias[:column_count]
        kernels.matmul(input_rows, weight, input_terms, bias=bias)
        run_steps(self._create_cell(self.weight[self.inputSize :]), trajectory)

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        sequences = SequenceBatch.parse(input, self.inputSize, self.stateNames, self.hiddenSize)
        batch_size, step_count, _ = sequences.x.shape
        trajectory = self._allocate_trajectory(sequences)
        input_rows = kernels.reshape(
            sequences.to_time_major(sequences.x), (step_count * batch_size, self.inputSize)
        )

        initial_state = trajectory.states[:, 0]
        carried = None
        if self.rememberStates:
            carried = self._ensure_carried_state(initial_state.shape, bool(sequences.initial))
        if sequences.initial:
            for index, state in enumerate(sequences.initial):
                kernels.copy(state, initial_state[index])
        elif carried is not None:
            kernels.copy(carried, initial_state)
        else:
            kernels.fill(initial_state, 0.0)

        self._run_time_loop(input_rows, trajectory)

        if carried is not None:
            kernels.copy(trajectory.states[:, -1], carried)
        hidden = trajectory.states[0, 1:].swapaxes(0, 1)
        output = sequences.to_time_major(hidden).swapaxes(0, 1)  # zeros in the padding
        self._saved = sequences, input_rows, trajectory
        outputs = [output, *trajectory.get_final_state()]
        self.output = sequences.restore_format(outputs, self.returnState)
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        sequences, input_rows, trajectory = self._saved
        if sequences.lengths is not None:
            invalidate_trace()  # the launches depend on the lengths' values
        grad_output, *grad_final_state = sequences.add_batch_axis(gradOutput)
        gradients = backpropagate_steps(
            self._create_cell(self.weight[self.inputSize :]),
            trajectory,
            sequences.to_time_major(grad_output),
            grad_final_state,
            needs_initial_gradient=needed and bool(sequences.initial),
        )
        grad_blocks = merge_time_and_batch(gradients.input_terms)
        grad_gates = grad_blocks[:, : self.weight.shape[1]]
        if scale is not None:
            kernels.matmul(
                input_rows.T,
                grad_gates,
                self.gradWeight[: self.inputSize],
                scale=scale,
                accumulate=True,
            )
            kernels.matmul(
                merge_time_and_batch(trajectory.previous_states[0]).T,
                merge_time_and_batch(gradients.hidden_terms),
                self.gradWeight[self.inputSize :],
                scale=scale,
                accumulate=True,
            )
            kernels.add_scaled(self.gradBias, kernels.reduce_sum(grad_blocks, 0)[0], scale)
        if not needed:
            return None
        grad_x = kernels.empty((*trajectory.gates.shape[:2], self.inputSize), grad_gates)
        kernels.matmul(grad_gates, self.weight[: self.inputSize].T, merge_time_and_batch(grad_x))
        grad_initial_state = gradients.initial_state if sequences.initial else []
        return sequences.assemble_gradient([grad_x.swapaxes(0, 1), *grad_initial_state], input)

    def _format_details(self) -> str:
        return f"({self.inputSize} -> {self.hiddenSize})"
