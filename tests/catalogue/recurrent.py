"""Recurrent layers, with and without initial states and lengths."""

import nnmod as nn
from catalogue import Entry

INPUT_SHAPE = 3, 4, 2


def draw_lengths(random):
    return random.permutation([4, 1, 2])


ENTRIES = [
    Entry(lambda: nn.LSTM(2, 3), INPUT_SHAPE),
    Entry(lambda: nn.LSTM(2, 3, returnState=True), [INPUT_SHAPE, (3, 3), (3, 3)]),
    Entry(lambda: nn.GRU(2, 3), INPUT_SHAPE),
    Entry(lambda: nn.GRU(2, 3, returnState=True), [INPUT_SHAPE, (3, 3), draw_lengths]),
    Entry(lambda: nn.RNN(2, 3), [INPUT_SHAPE, draw_lengths]),
    Entry(lambda: nn.RNN(2, 3, "relu"), [INPUT_SHAPE, (3, 3)]),
    Entry(lambda: nn.Bidirectional(nn.GRU(2, 3), nn.RNN(2, 1)), INPUT_SHAPE),
    Entry(
        lambda: nn.Bidirectional(nn.LSTM(2, 1, returnState=True)),
        [INPUT_SHAPE, (3, 2), (3, 2), draw_lengths],
    ),
]
