import nnmod as nn
from catalogue import Entry

ENTRIES = [
    Entry(lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), (3, 4)),
    Entry(lambda: nn.ConcatTable(nn.Linear(4, 3), nn.Identity()), (3, 4)),
    Entry(nn.CAddTable, [(2, 3), (2, 3), (2, 3)]),
    Entry(nn.Identity, [(2, 3), [(2, 1), (2, 2)]]),
    Entry(lambda: nn.Select(-1, 1), (2, 3, 4)),
    Entry(lambda: nn.Reshape(3, 2), (2, 2, 3)),
    Entry(lambda: nn.View(-1).setNumInputDims(2), (2, 2, 3)),
    Entry(lambda: nn.Linear(4, 3), (2, 4)),
    Entry(lambda: nn.Linear(4, 3, False), (2, 2, 4)),
    Entry(nn.Tanh, (2, 5)),
    Entry(nn.Sigmoid, (2, 5)),
    Entry(nn.ReLU, (2, 5)),
    Entry(nn.SoftMax, (2, 5)),
    Entry(nn.LogSoftMax, (2, 3, 2, 2)),
    Entry(lambda: nn.Dropout(0.3), (2, 5), per_sample=False),
    Entry(lambda: nn.SpatialConvolution(4, 2, 3, 2, 2, 1, 1, groups=2), (2, 4, 3, 4)),
    Entry(lambda: nn.SpatialConvolutionMM(2, 3, 2, 2), (2, 2, 3, 4)),
    Entry(lambda: nn.SpatialMaxPooling(3, 2, 2, 1, 1).ceil(), (2, 2, 3, 4)),
    Entry(lambda: nn.SpatialAveragePooling(3, 2, 2, 1, 1).ceil(), (2, 2, 3, 4)),
    Entry(lambda: nn.BatchNormalization(3), (4, 3), per_sample=False),
    Entry(lambda: nn.SpatialBatchNormalization(2).evaluate(), (2, 2, 2, 3)),
    Entry(lambda: nn.VolumetricBatchNormalization(2), (2, 2, 2, 1, 3), per_sample=False),
]
