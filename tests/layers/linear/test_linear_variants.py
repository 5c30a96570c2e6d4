"""Bilinear, PartialLinear, Maxout, the distance layers and Kmeans."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn

X = np.random.default_rng(0).normal(size=(5, 4))


def test_partition_selects_outputs():
    layer = nn.PartialLinear(4, 6).double()
    layer.bias[...] = np.arange(6)
    full = X @ layer.weight.T + layer.bias
    assert_close(layer.setPartition([4, 1]).forward(X), full[:, [4, 1]], 1e-12)
    assert_close(layer.resetPartition().forward(X), full, 1e-12)


def test_zero_norms_and_distances_have_finite_gradients():
    euclidean = nn.Euclidean(4, 3)
    cosine = nn.Cosine(4, 3)
    for layer, x in ((euclidean, euclidean.weight[:, 1].copy()), (cosine, np.zeros(4))):
        assert layer.forward(x)[1] == 0
        assert np.isfinite(layer.backward(x, np.ones(3))).all()
        assert np.isfinite(layer.gradWeight).all()


def test_kmeans_step_moves_centroids_to_cluster_means():
    points = np.array([[0.0], [2], [10], [14]])
    layer = nn.Kmeans(3, 1)
    layer.weight[:, 0] = [0, 10, 99]
    layer.backward(points, layer.forward(points))
    layer.updateParameters(1)
    assert (layer.loss, layer.clusterSampleCount.tolist()) == (20, [2, 2, 0])
    assert layer.weight[:, 0].tolist() == [1, 12, 99]


@pytest.mark.parametrize("method", ["initRandom", "initKmeansPlus"])
def test_kmeans_initialization_picks_distinct_samples(method):
    layer = getattr(nn.Kmeans(5, 4).double(), method)(X)
    assert sorted(layer.weight.tolist()) == sorted(X.tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Bilinear(4, 4, 2)([X, X[:1]]), r"expected \(5, 4\), got \(1, 4\)"),
        (lambda: nn.Bilinear(4, 4, 2)([X]), "a list of 2"),
        (lambda: nn.Cosine(3, 2)(X), r"Cosine: expected \(\.\.\., 3\)"),
        (lambda: nn.Kmeans(6, 4).initRandom(X), "k=6 needs at least as many samples"),
        (lambda: nn.Maxout(4, 3, 0), "maxoutNumber"),
        (lambda: nn.PartialLinear(4, 3).setPartition([3]), "index 3, .* subtract 1"),
    ],
)
def test_invalid_call_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
