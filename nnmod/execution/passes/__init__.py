"""Graph optimizations. Each is a function from graph to graph that preserves all results."""

import functools
from collections.abc import Callable

from ...kernels.constants import ConstantPool
from ..graph import Graph
from .activation_gradients import compute_gradients_from_outputs
from .affine_folding import fold_affine_formulas
from .constant_folding import fold_constants
from .dead_code import eliminate_dead_code
from .epilogues import fuse_epilogues
from .fills import eliminate_fills
from .fusion import fuse_elementwise
from .pooling_order import pool_before_activation
from .tiling import tile_operations

# On the CPU a launch costs less than a microsecond, so fusing small arrays cannot repay compiling
# one more kernel. On a GPU every launch counts.
MIN_CPU_FUSION_SIZE = 1 << 14


def get_passes(device: int | None) -> list[Callable[[Graph], Graph]]:
    """The passes for a device, in order. Buffer planning follows, when the graph is compiled."""
    common_passes = [eliminate_dead_code, compute_gradients_from_outputs, pool_before_activation]
    if device is not None:
        from .cuda import CUDA_PASSES

        return [*common_passes, *CUDA_PASSES]
    return [
        *common_passes,
        eliminate_fills,
        fuse_epilogues,
        functools.partial(fuse_elementwise, min_size=MIN_CPU_FUSION_SIZE),
        tile_operations,
    ]


def optimize_graph(graph: Graph, device: int | None) -> Graph:
    for apply_pass in get_passes(device):
        graph = apply_pass(graph)
    return graph


def fold_weights(graph: Graph, pool: ConstantPool) -> Graph:
    """The passes for constant weights, which precede the others. They change rounding."""
    return fold_affine_formulas(fold_constants(eliminate_dead_code(graph), pool), pool)
