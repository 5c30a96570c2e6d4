"""The passes for a GPU, where the number of launches matters as much as the memory traffic."""

import functools
from collections.abc import Callable

from ...graph import Graph
from ..fills import eliminate_fills
from ..fusion import fuse_elementwise
from .library_calls import expose_library_steps
from .row_fusion import fuse_rows

MIN_ELIMINATED_FILL_SIZE = 1 << 20  # elements; filling fewer takes less time than one more launch

CUDA_PASSES: list[Callable[[Graph], Graph]] = [
    functools.partial(eliminate_fills, min_size=MIN_ELIMINATED_FILL_SIZE),
    expose_library_steps,
    fuse_elementwise,
    fuse_rows,
]
