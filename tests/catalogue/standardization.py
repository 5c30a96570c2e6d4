"""Layers that normalize each sample by its own statistics."""

import nnmod as nn
from catalogue import Entry


def randomize_parameters(module):
    """A weight of 1 and a bias of 0 would hide errors in their use."""
    module._initialize_uniform(1.0, 1, *module.parameters()[0])
    return module


ENTRIES = [
    Entry(lambda: randomize_parameters(nn.LayerNorm(4)), (2, 3, 4)),
    Entry(lambda: nn.LayerNorm((3, 2), 0.1, affine=False), (2, 3, 2)),
    Entry(lambda: randomize_parameters(nn.RMSNorm(4)), (2, 3, 4)),
    Entry(lambda: randomize_parameters(nn.GroupNorm(2, 4)), (2, 4, 3, 2)),
    Entry(lambda: randomize_parameters(nn.InstanceNorm(3)), (2, 3, 2, 4)),
]
