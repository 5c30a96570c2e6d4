"""Max pooling over sequences of frames, which are (T, C) or a batch of such."""

import math

import numpy as np

from optim.runtime import Array, namespace

from ... import kernels
from ...core.checks import validate_float, validate_integer
from ..spatial import SpatialModule
from .standard import MaxPooling

__all__ = ["TemporalDynamicKMaxPooling", "TemporalMaxPooling"]


class TemporalMaxPooling(MaxPooling):
    """1-D max pooling over the time axis of (T, C) or a batch of such.

    y[t, c] = maximum of x[t dW + k, c] over k < kW. The stride defaults to the window size.
    """

    axes = "W"
    channels_last = True

    def __init__(self, kW: int, dW: int | None = None) -> None:
        self._configure_windows(kW=kW, dW=kW if dW is None else dW)


class TemporalDynamicKMaxPooling(SpatialModule):
    """Keeps the k largest values of each feature of (T, C), in their order in time.

    Takes (T, C) or a batch of such, and gives (k, C) with k = max(minK, ceil(factor T))
    (Kalchbrenner et al., 2014). NaN counts as largest, and a tie goes to the earlier frame.
    """

    axes = "T"
    channels_last = True

    def __init__(self, minK: int, factor: float = 0.0) -> None:
        self.minK = validate_integer(self, "minK", minK)
        self.factor = validate_float(self, "factor", factor, 0, 1)

    def updateOutput(self, input: Array) -> Array:
        xp = namespace(input)
        batch = self._as_batch(input)
        frame_count = batch.shape[2]
        if frame_count < self.minK:
            raise ValueError(f"expected at least minK={self.minK} frames, got {frame_count}")
        output_count = max(self.minK, math.ceil(self.factor * frame_count))
        values = kernels.read_values(batch)
        ranking = xp.argsort(xp.where(xp.isnan(values), -np.inf, -values), kind="stable")
        indices = xp.sort(ranking[..., :output_count].astype(np.int32))
        self._saved = indices, batch.shape[2:]
        self.output = self._restore_layout(kernels.gather_at_argmax(batch, indices), input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        indices, size = self._saved
        gradInput = kernels.scatter_to_argmax(self._as_batch(gradOutput), indices, size)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput

    def _format_details(self) -> str:
        return f"({self.minK}, {self.factor:g})"
