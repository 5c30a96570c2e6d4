"""k-means clustering as a layer."""

import math
from typing import Self

import numpy as np

from optim.runtime import Array, namespace, to_host
from optim.validation import prefix_errors

from ... import kernels
from ...core.arrays import as_array, convert_arrays
from ...core.checks import expect_shape, validate_float, validate_integer
from ...core.devices import get_device
from ...core.module import Module
from ...kernels.random import generator
from ..rows import as_rows, sum_by_index
from .distance import square_difference

__all__ = ["Kmeans"]


class Kmeans(Module):
    """k-means clustering: maps each vector of (..., dim) to the index of the nearest centroid.

    The centroids are the rows of `weight`, (k, dim). Backward ignores gradOutput: it adds to each
    centroid's gradient the mean of centroid - x over its samples, so `updateParameters(1)` is one
    step of Lloyd's algorithm. A `scale` passed here replaces backward's. The input's gradient is 0.
    """

    takes = "array"
    weight: Array
    gradWeight: Array

    def __init__(self, k: int, dim: int, scale: float | None = None) -> None:
        self.k = validate_integer(self, "k", k)
        self.dim = validate_integer(self, "dim", dim)
        self.scale = None if scale is None else validate_float(self, "scale", scale, 0)
        self.addParameter("weight", (self.k, self.dim))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        """Draw centroids uniformly from [-stdv, stdv], by default from [-1, 1]."""
        self._initialize_uniform(None if stdv is None else stdv / math.sqrt(3), 1, self.weight)
        return self

    def _convert_samples(self, input: Array) -> Array:
        samples = as_array(convert_arrays(input, self.weight.dtype, get_device(self.weight)))
        with prefix_errors("Kmeans: "):
            expect_shape(samples, ("N", self.dim))
            if len(samples) < self.k:
                raise ValueError(f"k={self.k} needs at least as many samples, got {len(samples)}")
        return samples

    def initRandom(self, input: Array) -> Self:
        """Set the centroids to k distinct rows of `input`."""
        samples = self._convert_samples(input)
        self.weight[...] = samples[generator.choice(len(samples), self.k, replace=False)]
        return self

    def initKmeansPlus(self, input: Array, p: float = 0.95) -> Self:
        """Draw each centroid from the fraction 1 - p of rows farthest from the earlier ones."""
        samples = self._convert_samples(input)
        p = validate_float(self, "p", p, 0, 1)
        candidate_count = max(1, math.ceil((1 - p) * len(samples)))
        nearest_distances = np.full(len(samples), np.inf)
        index = generator.integers(len(samples))
        for centroid in self.weight:
            centroid[...] = samples[index]
            distances = to_host(square_difference.sum(samples, centroid, 1.0, axis=1))[:, 0]
            nearest_distances = np.minimum(nearest_distances, distances)
            index = generator.choice(np.argsort(nearest_distances)[-candidate_count:])
        return self

    @property
    def loss(self) -> float:
        """The sum of squared distances to the nearest centroids, in the latest forward."""
        return 0.0 if self._saved is None else float(self._saved[1].sum())

    @property
    def clusterSampleCount(self) -> Array:
        """The number of samples that the latest forward assigned to each centroid."""
        xp = namespace(self.weight)
        if self._saved is None or not self._saved[0].size:
            return xp.zeros(self.k, np.int64)
        return xp.bincount(self._saved[0], minlength=self.k)

    def updateOutput(self, input: Array) -> Array:
        expect_shape(input, (..., self.dim))
        distances = square_difference.sum(as_rows(input)[:, None], self.weight, 1.0, axis=2)
        distances = kernels.read_values(distances)[..., 0]
        assignments = distances.argmin(1)
        self._saved = assignments, distances.min(1)
        self.output = assignments.reshape(input.shape[:-1])
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.zeros_like(input)
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        assignments, _ = self._saved
        offsets = kernels.subtract(kernels.take_rows(self.weight, assignments), as_rows(input))
        counts = self.clusterSampleCount.clip(1).astype(offsets.dtype)
        means = kernels.divide(sum_by_index(offsets, assignments, self.k), counts[:, None])
        kernels.add_scaled(self.gradWeight, means, scale if self.scale is None else self.scale)
