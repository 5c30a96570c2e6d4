import numpy as np

import nnmod as nn
from catalogue import Entry, indices


class AutoMish(nn.AutoModule):
    def computeOutput(self, input):
        return input * np.tanh(np.log1p(np.exp(input)))


class AutoGatedBlock(nn.AutoModule):
    """Own parameters, an array attribute, and a child that is called twice."""

    def __init__(self, size):
        super().__init__()
        self.projection = nn.Linear(size, size)
        self.mask = np.arange(size) % 2 == 0
        self.slope = 0.25
        self.addParameter("gain", size)
        self.gain[...] = np.linspace(0.5, 1.5, size)

    def computeOutput(self, input):
        hidden = self.projection(np.tanh(self.projection(input)))
        normalized = (hidden - hidden.mean(-1, keepdims=True)) / hidden.std(-1, keepdims=True)
        return np.where(self.mask, normalized * np.exp(self.gain), self.slope * input)


class AutoAttention(nn.AutoModule):
    """A table in, and a table out."""

    def computeOutput(self, input):
        query, memory = input
        scores = query @ memory.mT
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return [np.einsum("...qk,...kd->...qd", weights, memory), weights[..., 0]]


class AutoTiedEmbedding(nn.AutoModule):
    """It calls a child on indices, and also reads the child's parameter."""

    def __init__(self):
        super().__init__()
        self.table = nn.LookupTable(5, 3)

    def computeOutput(self, input):
        return (self.table(input) + self.table.weight[4 - input]) @ self.table.weight.T


ENTRIES = [
    Entry(AutoMish, (2, 5)),
    Entry(lambda: AutoGatedBlock(4), (3, 4)),
    Entry(AutoAttention, [(2, 3, 4), (2, 5, 4)]),
    Entry(AutoTiedEmbedding, indices(5, 2, 3)),
]
