import numpy as np

import nnmod as nn
from catalogue import Entry, indices

ENTRIES = [
    Entry(lambda: nn.Sum(0, 2), (2, 3, 2)),
    Entry(lambda: nn.Mean(-1), (2, 2, 3)),
    Entry(lambda: nn.Max(0, 2), (2, 3, 2)),
    Entry(lambda: nn.Min(-1), (2, 2, 3)),
    Entry(lambda: nn.Normalize(2), (2, 4)),
    Entry(lambda: nn.Normalize(0.7, 0.1), (2, 4)),
    Entry(lambda: nn.Normalize(np.inf, 0.1), (2, 4)),
    Entry(lambda: nn.Collapse(2), (2, 3, 2)),
    Entry(nn.Flatten, (2, 3, 2), per_sample=False),
    Entry(lambda: nn.Squeeze(None, 2), (2, 1, 3)),
    Entry(lambda: nn.Unsqueeze(0, 1), (2, 3)),
    Entry(lambda: nn.Narrow(-1, -3, 2), (2, 4)),
    Entry(lambda: nn.Transpose([0, 1], [1, 2]).setNumInputDims(3), (2, 1, 2, 3)),
    Entry(lambda: nn.Replicate(3, 0, 1), (2, 2)),
    Entry(lambda: nn.PixelShuffle(2), (2, 4, 1, 2)),
    Entry(lambda: nn.Convert("chw", "wch"), (2, 2, 1, 3)),
    Entry(lambda: nn.Convert("t", "b"), (2, 3)),
    Entry(nn.Contiguous, (2, 3)),
    Entry(nn.Copy, (2, 3)),
    Entry(lambda: nn.Constant([0.5, 2], 1), (2, 3)),
    Entry(lambda: nn.Padding(0, 2, 1, -1, 1), (2, 3)),
    Entry(lambda: nn.SpatialZeroPadding(1, -1, 0, 2), (2, 1, 2, 3)),
    Entry(lambda: nn.SpatialReflectionPadding(2, -1, 1, 1), (2, 1, 2, 3)),
    Entry(lambda: nn.SpatialReplicationPadding(2, -1, 1, 2), (2, 1, 2, 3)),
    Entry(lambda: nn.VolumetricReplicationPadding(1, 0, 0, 2, -1, 1), (2, 1, 2, 1, 2)),
    Entry(lambda: nn.Index(1), [(2, 3, 2), indices(3, 5)], per_sample=False),
    Entry(nn.MaskedSelect, [(2, 3), indices(2, 2, 3)], per_sample=False),
    Entry(lambda: nn.OneHot(4), indices(4, 2, 3)),
]
