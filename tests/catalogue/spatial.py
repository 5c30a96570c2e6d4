"""Convolution, pooling, normalization and upsampling variants."""

import numpy as np

import nnmod as nn
from catalogue import Entry, positive
from nnmod.core.devices import to_device

ASYMMETRIC_KERNEL = [[1, 2, 4], [3, 5, 1], [2, 1, 1]]
CONNECTIONS = [[0, 0], [2, 0], [1, 1], [0, 1], [2, 0]]


class FixedSpatialPooling(nn.SpatialMaxPooling):
    """A pooling with constant argmax indices, which survive copying and casting."""

    @property
    def _saved(self):
        return to_device(np.array([[[[5, 2]]], [[[0, 7]]]], np.int32), self._device), (3, 4)


class FixedVolumetricPooling(nn.VolumetricMaxPooling):
    @property
    def _saved(self):
        return to_device(np.array([[[[[9, 2]]]]], np.int32), self._device), (2, 2, 4)


def create_unpooling_model(pooling, unpooling):
    return nn.Sequential(pooling, nn.Tanh(), unpooling(pooling))


ENTRIES = [
    Entry(lambda: nn.SpatialLPPooling(2, 2, 3, 2, 1, 2), (2, 2, 5, 4)),
    Entry(lambda: nn.SpatialLPPooling(2, 1.5, 2, 2), positive(2, 2, 4, 3)),
    Entry(lambda: nn.FeatureLPPooling(3, 2, 2, True), (2, 6, 2), per_sample=False),
    Entry(lambda: nn.SpatialSubtractiveNormalization(2, [1, 2, 4]), (2, 2, 3, 4)),
    Entry(lambda: nn.SpatialDivisiveNormalization(2, ASYMMETRIC_KERNEL, 1.1, 2), (2, 2, 3, 4)),
    Entry(lambda: nn.SpatialContrastiveNormalization(2, [1, 2, 4]), (2, 2, 3, 4)),
    Entry(lambda: nn.SpatialCrossMapLRN(4, 0.5), (2, 5, 2, 2)),
    Entry(lambda: nn.SpatialDilatedConvolution(2, 4, 2, 2, 1, 2, 1, 0, 2, 3, 2), (2, 2, 6, 3)),
    Entry(lambda: nn.VolumetricConvolution(2, 2, 2, 1, 2, 1, 2, 1, 1), (2, 2, 2, 2, 3)),
    Entry(lambda: nn.VolumetricDilatedConvolution(1, 2, 2, 2, 1, dilationT=2), (2, 1, 4, 2, 3)),
    Entry(
        lambda: nn.SpatialFullConvolution(4, 2, 3, 2, 2, 1, 1, 0, 1, groups=2, dilationH=2),
        (2, 4, 2, 2),
    ),
    Entry(lambda: nn.SpatialFullConvolution(2, 1, 3, 3, 2, 2), [(2, 2, 2, 2), (2, 1, 6, 5)]),
    Entry(lambda: nn.VolumetricFullConvolution(2, 1, 2, 3, 1, 2, adjT=1), (2, 2, 2, 2, 2)),
    Entry(lambda: nn.SpatialConvolutionLocal(2, 2, 4, 3, 3, 2, 2, 1, 1, 0), (2, 2, 3, 4)),
    Entry(lambda: nn.SpatialConvolutionMap(CONNECTIONS, 2, 3, 2, 2), (2, 3, 4, 5)),
    Entry(lambda: nn.SpatialFullConvolutionMap(CONNECTIONS, 2, 3, 2, 1), (2, 3, 2, 2)),
    Entry(lambda: nn.SpatialFullConvolutionMap(nn.tables.oneToOne(2), 2, 1), (2, 2, 2, 2)),
    Entry(lambda: nn.SpatialDepthWiseConvolution(3, 2, 2, 3, 2, 1, 1, 0), (2, 3, 4, 2)),
    Entry(lambda: nn.TemporalConvolution(3, 2, 2, 2), (2, 5, 3)),
    Entry(lambda: nn.TemporalRowConvolution(3, 2, 2), (2, 5, 3)),
    Entry(lambda: nn.SpatialSubSampling(2, 2, 3, 2), (2, 2, 4, 5)),
    Entry(lambda: nn.TemporalSubSampling(2, 3, 2), (2, 6, 2)),
    Entry(lambda: nn.TemporalMaxPooling(3, 2), (2, 6, 2)),
    Entry(lambda: nn.SpatialDilatedMaxPooling(2, 2, 1, 2, 1, 0, 2, 3).ceil(), (2, 2, 5, 3)),
    Entry(lambda: nn.VolumetricMaxPooling(2, 1, 2), (2, 2, 2, 4, 2)),
    Entry(lambda: nn.VolumetricAveragePooling(2, 1, 2, padT=1), (2, 2, 2, 4, 2)),
    Entry(lambda: nn.VolumetricDilatedMaxPooling(2, 2, 1, padT=1, dilationT=2), (2, 1, 4, 2, 3)),
    Entry(lambda: nn.SpatialAdaptiveMaxPooling(3, 2), (2, 2, 5, 2)),
    Entry(lambda: nn.SpatialAdaptiveAveragePooling(3, 2), (2, 2, 5, 2)),
    Entry(lambda: nn.SpatialFractionalMaxPooling(2, 2, 3, 4), (2, 1, 6, 5), per_sample=False),
    Entry(
        lambda: nn.VolumetricFractionalMaxPooling(2, 2, 2, 0.7, 0.5, 0.5),
        (1, 2, 5, 2, 4),
        per_sample=False,
    ),
    Entry(lambda: nn.TemporalDynamicKMaxPooling(2, 0.5), (2, 5, 3)),
    Entry(
        lambda: create_unpooling_model(nn.SpatialMaxPooling(2, 2), nn.SpatialMaxUnpooling),
        (2, 2, 3, 4),
    ),
    Entry(
        lambda: create_unpooling_model(nn.VolumetricMaxPooling(2, 1, 2), nn.VolumetricMaxUnpooling),
        (2, 1, 2, 4, 2),
    ),
    Entry(
        lambda: nn.SpatialMaxUnpooling(FixedSpatialPooling(2, 2)), (2, 1, 1, 2), per_sample=False
    ),
    Entry(
        lambda: nn.VolumetricMaxUnpooling(FixedVolumetricPooling(2, 2, 2)),
        (1, 1, 1, 2),
        per_sample=False,
    ),
    Entry(lambda: nn.SpatialUpSamplingNearest(3), (2, 2, 2, 3)),
    Entry(lambda: nn.SpatialUpSamplingBilinear({"oheight": 2, "owidth": 7}), (2, 2, 4, 3)),
    Entry(lambda: nn.UpSampling(2, "linear"), (2, 1, 1, 2, 3), per_sample=False),
    Entry(lambda: nn.LayerNormalization(4, 0.5, 0.1), (2, 3, 4)),
]
