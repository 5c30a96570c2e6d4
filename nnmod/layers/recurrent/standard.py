"""LSTM, GRU and RNN."""

from optim.runtime import Array

from .base import Recurrent
from .cells import Cell, GRUCell, LSTMCell, RNNCell

__all__ = ["GRU", "LSTM", "RNN"]


class LSTM(Recurrent):
    """Long short-term memory, from (N, T, D) to (N, T, H) or from (T, D) to (T, H).

        i, f, o, g = split([x, h] @ weight + bias)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        y = h = sigmoid(o) * tanh(c)

    `weight` is (D + H, 4H) and `bias` is (4H,). The input is x, [x, h0, c0], [x, lengths] or
    [x, h0, c0, lengths]. With `returnState` the output is [y, h, c]. With `rememberStates` each
    call starts where the previous one ended, until `resetStates()`.
    """

    stateNames = ("h", "c")
    _gate_count = 4
    _bias_block_count = 4

    def _create_cell(self, hidden_weight: Array) -> Cell:
        return LSTMCell(hidden_weight)


class GRU(Recurrent):
    """Gated recurrent units, from (N, T, D) to (N, T, H) or from (T, D) to (T, H).

        xr, xz, xn = split(x @ weight[:D] + bias[:3H])
        hr, hz, hn = split(h @ weight[D:])
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        y = h = z * h + (1 - z) * tanh(xn + r * (hn + bias[3H:]))

    The reset gate acts after the product, as in PyTorch and cuDNN. `weight` is (D + H, 3H) and
    `bias` is (4H,). The input is x, [x, h0], [x, lengths] or [x, h0, lengths]. With `returnState`
    the output is [y, h]. With `rememberStates` each call starts where the previous one ended,
    until `resetStates()`.
    """

    _gate_count = 3
    _bias_block_count = 4

    def _create_cell(self, hidden_weight: Array) -> Cell:
        return GRUCell(hidden_weight, self.bias[-self.hiddenSize :])


class RNN(Recurrent):
    """A simple recurrent layer, from (N, T, D) to (N, T, H) or from (T, D) to (T, H).

        y = h = f([x, h] @ weight + bias)

    f is the `nonlinearity`, "tanh" or "relu". `weight` is (D + H, H) and `bias` is (H,). The input
    is x, [x, h0], [x, lengths] or [x, h0, lengths]. With `returnState` the output is [y, h]. With
    `rememberStates` each call starts where the previous one ended, until `resetStates()`.
    """

    def __init__(
        self,
        inputSize: int,
        hiddenSize: int,
        nonlinearity: str = "tanh",
        *,
        rememberStates: bool = False,
        returnState: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        self.nonlinearity = nonlinearity
        super().__init__(
            inputSize, hiddenSize, rememberStates=rememberStates, returnState=returnState
        )

    def _create_cell(self, hidden_weight: Array) -> Cell:
        return RNNCell(hidden_weight, self.nonlinearity)

    def _format_details(self) -> str:
        return super()._format_details() + (" with relu" if self.nonlinearity == "relu" else "")
