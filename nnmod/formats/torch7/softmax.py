"""Softmax layers that normalize over the same axes as Torch7's and cudnn.torch's.

nnmod's own layers take the class axis from the layer that produced the scores, which would change
what a stored network computes. These subclasses keep the class names, and so the printed form.
"""

import itertools

from optim.runtime import Array

from ... import layers
from ...core.axes import is_batched
from ...core.module import Module
from ...layers.activation.softmax import SoftmaxBase


class RankBasedSoftmax(SoftmaxBase):
    """The class axis is 0 for 1-D and 3-D input, and 1 for 2-D and 4-D input."""

    def _get_axis(self, input: Array) -> int:
        if self.dimension is not None or not 1 <= input.ndim <= 4:
            return super()._get_axis(input)
        if input.ndim == 3 and is_batched():
            raise ValueError(
                f"a softmax from a Torch7 file normalizes {input.shape} over axis 0, which is the "
                "batch axis; set its `dimension` to the class axis"
            )
        return 0 if input.ndim % 2 else 1


class SoftMax(RankBasedSoftmax, layers.SoftMax):
    """Torch7's nn.SoftMax."""


class LogSoftMax(RankBasedSoftmax, layers.LogSoftMax):
    """Torch7's nn.LogSoftMax."""


class SoftMin(RankBasedSoftmax, layers.SoftMin):
    """Torch7's nn.SoftMin."""


class SpatialSoftMax(RankBasedSoftmax, layers.SpatialSoftMax):
    """Torch7's nn.SpatialSoftMax."""


class SpatialLogSoftMax(RankBasedSoftmax, layers.SpatialLogSoftMax):
    """Torch7's nn.SpatialLogSoftMax."""


class InstanceSoftmaxBase(RankBasedSoftmax):
    """cuDNN's instance mode: an image is normalized over its channels and pixels together."""

    def _flatten_samples(self, array: Array) -> Array:
        if self.dimension is not None:
            return array
        return array.reshape(*array.shape[: self._get_axis(array)], -1)

    def updateOutput(self, input: Array) -> Array:
        self.output = super().updateOutput(self._flatten_samples(input)).reshape(input.shape)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        flattened = self._flatten_samples(input), self._flatten_samples(gradOutput)
        self.gradInput = super().updateGradInput(*flattened).reshape(input.shape)
        return self.gradInput


class InstanceSoftMax(InstanceSoftmaxBase, layers.SoftMax):
    """cudnn.SoftMax."""


class InstanceLogSoftMax(InstanceSoftmaxBase, layers.LogSoftMax):
    """cudnn.LogSoftMax."""


def simplify_softmaxes(sequence: list[Module]) -> list[Module]:
    """Use nnmod's own class for a softmax that follows a Linear, where all the rules agree.

    Torch7's Linear produces only (C,) and (N, C).
    """
    result = sequence[:1]
    for previous, module in itertools.pairwise(sequence):
        if isinstance(previous, layers.Linear) and isinstance(module, RankBasedSoftmax):
            plain_class = type(module).__bases__[-1]
            replacement = plain_class()
            replacement.__setstate__(module._get_settings())
            result.append(replacement)
        else:
            result.append(module)
    return result
