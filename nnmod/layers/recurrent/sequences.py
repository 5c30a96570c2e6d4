"""The input formats of recurrent layers: a sample or a batch, with optional states and lengths."""

from typing import Any, NamedTuple

import numpy as np

from optim.runtime import Array, invalidate_trace, to_host

from ... import kernels
from ...core.arrays import zeros_like
from ...core.checks import expect_array, expect_shape, expect_table
from ...trees import ArrayTree, is_table
from .unrolling import select_before_end


def _format_input_formats(state_names: tuple[str, ...]) -> str:
    names = ", ".join(f"{name}0" for name in state_names)
    return f"x, [x, {names}], [x, lengths] or [x, {names}, lengths]"


def _as_list(value: ArrayTree) -> list[Array]:
    return list(value) if is_table(value) else [value]


class SequenceBatch(NamedTuple):
    """The parts of a recurrent layer's input, with a batch axis even if it was `single`."""

    x: Array  # (N, T, D)
    initial: list[Array]  # the initial state, each (N, H); empty if the input has none
    lengths: Array | None  # (N,)
    single: bool

    @classmethod
    def parse(
        cls, input: ArrayTree, input_size: int, state_names: tuple[str, ...], hidden_size: int
    ) -> SequenceBatch:
        """Validate x or [x, *states, lengths], where the states and the lengths are optional."""
        entries = _as_list(input)
        expect_table(entries)
        for entry in entries:
            if is_table(entry):
                formats = _format_input_formats(state_names)
                raise TypeError(f"expected {formats}, got a list within the list")
            expect_array(entry)
        x, *initial = entries
        expect_shape(x, ("N", "T", input_size), ("T", input_size))
        if x.shape[-2] == 0:
            raise ValueError(f"expected at least one time step, got {x.shape}")
        batch_shape = x.shape[:-2]
        state_shape = (*batch_shape, hidden_size)
        lengths = initial.pop() if initial and initial[-1].shape == batch_shape else None
        if initial and [state.shape for state in initial] != [state_shape] * len(state_names):
            raise ValueError(
                f"expected {_format_input_formats(state_names)}, with states of shape "
                f"{state_shape} and lengths of {batch_shape}; got shapes "
                f"{[entry.shape for entry in entries]}. "
                "To make a batch of a list of sequences, pad them and use np.stack"
            )
        if batch_shape:
            return cls(x, initial, lengths, single=False)
        lengths = None if lengths is None else lengths[None]
        return cls(x[None], [state[None] for state in initial], lengths, single=True)

    def read_lengths(self) -> np.ndarray:
        """The validated lengths on the host. Reading their values invalidates the trace."""
        invalidate_trace()
        assert self.lengths is not None
        lengths = to_host(kernels.read_values(self.lengths))
        step_count = self.x.shape[1]
        is_valid = (lengths >= 1) & (lengths <= step_count) & (np.rint(lengths) == lengths)
        if not is_valid.all():
            raise ValueError(
                f"got the length {lengths[~is_valid][0]:g}, but with {step_count} time steps "
                f"lengths must be integers from 1 to {step_count}"
            )
        return lengths.astype(np.int64)

    def add_batch_axis(self, value: ArrayTree) -> list[Array]:
        """An output, or its gradient, as a list of arrays that have a batch axis."""
        return [array[None] if self.single else array for array in _as_list(value)]

    def restore_format(self, batches: list[Array], as_table: bool) -> Any:
        """The inverse of `add_batch_axis`."""
        arrays = [batch[0, ...] if self.single else batch for batch in batches]
        return arrays if as_table else arrays[0]

    def assemble_gradient(self, gradients: list[Array], input: ArrayTree) -> ArrayTree:
        """The gradient of `input`, from the gradients of x and of the initial state."""
        if self.lengths is not None:
            gradients = [*gradients, *_as_list(zeros_like(self.lengths))]
        return self.restore_format(gradients, is_table(input))

    def to_time_major(self, batch: Array) -> Array:
        """(N, T, K) as (T, N, K), with zeros after each sequence's end."""
        steps = batch.swapaxes(0, 1)
        if self.lengths is None:
            return steps
        times = kernels.constant(np.arange(len(steps))[:, None, None], batch)
        out = kernels.empty(steps.shape, batch)
        return select_before_end(times, self.lengths[:, None], steps, 0.0, out=out)
