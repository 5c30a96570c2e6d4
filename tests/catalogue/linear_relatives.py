"""Layers that are related to Linear: embeddings, distances, sparse input, weight norms."""

import numpy as np

import nnmod as nn
from catalogue import Entry, indices


def create_pair_sampler(*shape):
    """Integer (key, value) pairs, because a perturbed float key would be invalid."""
    return lambda random: random.integers(0, 6, (*shape, 2))


def create_index_linear(**options):
    return nn.IndexLinear(6, 3, True, **options).reset()


def create_weighted_euclidean():
    layer = nn.WeightedEuclidean(4, 3)
    layer.diagCov[...] = np.linspace(-1, 2, 12).reshape(4, 3)
    return layer


ENTRIES = [
    Entry(lambda: nn.Bilinear(4, 3, 2), [(2, 4), (2, 3)]),
    Entry(lambda: nn.Bilinear(1, 2, 3, False), [(2, 2, 1), (2, 2, 2)]),
    Entry(lambda: nn.Cosine(4, 3), (2, 4)),
    Entry(lambda: nn.Euclidean(4, 3), (2, 2, 4)),
    Entry(create_weighted_euclidean, (2, 4)),
    Entry(lambda: nn.Kmeans(3, 4), (5, 4), differentiable=False),
    Entry(lambda: nn.Maxout(4, 3, 2, nn.Tanh()), (2, 4)),
    Entry(lambda: nn.PartialLinear(4, 3, False), (2, 4)),
    Entry(lambda: nn.PartialLinear(2, 7).setPartition([5, 0, 5]), (2, 2)),
    Entry(lambda: nn.LookupTable(4, 3), indices(4, 2, 5)),
    Entry(lambda: nn.LookupTable(20, 2), indices(3, 5)),
    Entry(lambda: nn.SparseLinear(6, 3), create_pair_sampler(2, 4)),
    Entry(
        lambda: nn.SparseLinear(6, 3, True),
        [create_pair_sampler(3), create_pair_sampler(0), create_pair_sampler(1)],
        per_sample=False,
    ),
    Entry(lambda: create_index_linear(keysOffset=2), [indices(4, 2, 3), (2, 3)]),
    Entry(create_index_linear, [[indices(6, 3), indices(6, 1)], [(3,), (1,)]], per_sample=False),
    Entry(
        create_index_linear, [indices(6, 4), (4,), lambda _: np.array([1, 0, 3])], per_sample=False
    ),
    Entry(lambda: nn.LinearWeightNorm(4, 3), (2, 4)),
    Entry(lambda: nn.WeightNorm(nn.Linear(4, 3, False)), (2, 4)),
    Entry(lambda: nn.WeightNorm(nn.SpatialFullConvolution(3, 2, 2, 1), 1), (2, 3, 2, 2)),
]
