"""One time step of each type of recurrent layer, forward and backward."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ..activation.functions import sigmoid


class Step(NamedTuple):
    """The arrays of one time step. A state is (S, N, H): h, followed by c for an LSTM."""

    gates: Array  # (N, blocks * H): the input's terms, later overwritten with what backward reads
    previous_state: Array
    next_state: Array


def split_gates(gates: Array, hidden_size: int) -> tuple[Array, ...]:
    """Views of the consecutive blocks of `hidden_size` columns."""
    starts = range(0, gates.shape[-1], hidden_size)
    return tuple(gates[..., start : start + hidden_size] for start in starts)


@dataclass(frozen=True)
class Cell:
    """The base of cells. `weight` is the (H, gates * H) matrix that multiplies h."""

    weight: Array

    is_additive: ClassVar[bool] = True
    """Whether h affects the next step only through `h @ weight`, added to the input's terms."""

    def forward(self, step: Step) -> None:
        """Fill `step.next_state`."""
        raise NotImplementedError

    def backward(
        self,
        step: Step,
        grad_output: Array,
        grad_state: Array,
        grad_input_terms: Array,
        grad_hidden_terms: Array,
    ) -> None:
        """Fill the gradients of the input's terms and of `h @ weight`: one array if `is_additive`.

        `grad_state` is moved one step back in place, except for the path through `weight`.
        """
        raise NotImplementedError

    def _split_gates(self, gates: Array) -> tuple[Array, ...]:
        return split_gates(gates, len(self.weight))


@formula
def compute_lstm_state(i: Array, f: Array, o: Array, g: Array, c: Array) -> tuple[Array, ...]:
    """From the four preactivations and c, the four activations and the next h and c."""
    i, f, o, g = sigmoid(i), sigmoid(f), sigmoid(o), np.tanh(g)
    c = f * c + i * g
    return i, f, o, g, o * np.tanh(c), c


@formula
def compute_lstm_gradients(
    i: Array,
    f: Array,
    o: Array,
    g: Array,
    previous_c: Array,
    c: Array,
    grad_output: Array,
    grad_h: Array,
    grad_c: Array,
) -> tuple[Array, ...]:
    """From the four activations, the gradients of the preactivations and of `previous_c`."""
    tanh_cell = np.tanh(c)
    grad_h = grad_h + grad_output
    grad_c = grad_c + grad_h * o * (1 - tanh_cell * tanh_cell)
    return (
        grad_c * g * i * (1 - i),
        grad_c * previous_c * f * (1 - f),
        grad_h * tanh_cell * o * (1 - o),
        grad_c * i * (1 - g * g),
        grad_c * f,
    )


class LSTMCell(Cell):
    """The gates are in the order input, forget, output, candidate."""

    def forward(self, step: Step) -> None:
        kernels.matmul(step.previous_state[0], self.weight, step.gates, accumulate=True)
        gates = self._split_gates(step.gates)
        out = *gates, step.next_state[0], step.next_state[1]
        compute_lstm_state(*gates, step.previous_state[1], out=out)

    def backward(
        self,
        step: Step,
        grad_output: Array,
        grad_state: Array,
        grad_input_terms: Array,
        grad_hidden_terms: Array,
    ) -> None:
        grad_c = grad_state[1]
        compute_lstm_gradients(
            *self._split_gates(step.gates),
            step.previous_state[1],
            step.next_state[1],
            grad_output,
            grad_state[0],
            grad_c,
            out=(*self._split_gates(grad_input_terms), grad_c),
        )


@formula
def _compute_gru_state(
    xr: Array, xz: Array, xn: Array, hr: Array, hz: Array, hn: Array, bias: Array, h: Array
) -> tuple[Array, ...]:
    """The four arrays that backward reads, and the next h."""
    r = sigmoid(xr + hr)
    z = sigmoid(xz + hz)
    hn = hn + bias
    n = np.tanh(xn + r * hn)
    return r, z, n, hn, n + z * (h - n)


@formula
def _compute_gru_gradients(
    r: Array, z: Array, n: Array, hn: Array, h: Array, grad_output: Array, grad_h: Array
) -> tuple[Array, ...]:
    """The gradients of xr, xz, xn and the hidden bias, of hr, hz and hn, and of h."""
    grad_h = grad_h + grad_output
    grad_n = grad_h * (1 - z) * (1 - n * n)
    grad_r = grad_n * hn * r * (1 - r)
    grad_z = grad_h * (h - n) * z * (1 - z)
    return grad_r, grad_z, grad_n, grad_n * r, grad_r, grad_z, grad_n * r, grad_h * z


@dataclass(frozen=True)
class GRUCell(Cell):
    """The gates are in the order reset, update, candidate. `Step.gates` has a fourth block."""

    hidden_bias: Array

    is_additive = False

    def forward(self, step: Step) -> None:
        h = step.previous_state[0]
        hidden_terms = self._split_gates(kernels.matmul(h, self.weight))
        blocks = self._split_gates(step.gates)
        out = *blocks, step.next_state[0]
        _compute_gru_state(*blocks[:3], *hidden_terms, self.hidden_bias, h, out=out)

    def backward(
        self,
        step: Step,
        grad_output: Array,
        grad_state: Array,
        grad_input_terms: Array,
        grad_hidden_terms: Array,
    ) -> None:
        grad_h = grad_state[0]
        out = *self._split_gates(grad_input_terms), *self._split_gates(grad_hidden_terms), grad_h
        blocks = self._split_gates(step.gates)
        _compute_gru_gradients(*blocks, step.previous_state[0], grad_output, grad_h, out=out)


@formula
def _compute_rnn_state(preactivation: Array, nonlinearity: str) -> Array:
    return np.tanh(preactivation) if nonlinearity == "tanh" else np.maximum(preactivation, 0)


@formula
def _compute_rnn_gradient(h: Array, grad_output: Array, grad_h: Array, nonlinearity: str) -> Array:
    grad_h = grad_output + grad_h
    return grad_h * (1 - h * h) if nonlinearity == "tanh" else np.where(h <= 0, 0, grad_h)


@dataclass(frozen=True)
class RNNCell(Cell):
    """`nonlinearity` is "tanh" or "relu"."""

    nonlinearity: str = "tanh"

    def forward(self, step: Step) -> None:
        kernels.matmul(step.previous_state[0], self.weight, step.gates, accumulate=True)
        _compute_rnn_state(step.gates, self.nonlinearity, out=step.next_state[0])

    def backward(
        self,
        step: Step,
        grad_output: Array,
        grad_state: Array,
        grad_input_terms: Array,
        grad_hidden_terms: Array,
    ) -> None:
        _compute_rnn_gradient(
            step.next_state[0], grad_output, grad_state[0], self.nonlinearity, out=grad_input_terms
        )
