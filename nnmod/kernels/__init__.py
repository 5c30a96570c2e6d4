"""The primitives that layers are made of.

Each function validates its shapes, allocates its outputs and calls a `Primitive`. That runs on a
backend: `reference` defines it in plain NumPy or CuPy, and `cpu` and `cuda` are tuned. During
tracing it is added to a graph instead. Inputs may have any strides, and outputs any memory order.
"""

from optim.runtime import empty, empty_like, formula

from .arrays import (
    add,
    add_scaled,
    as_strided,
    concatenate,
    constant,
    contiguous,
    convert_like,
    copy,
    divide,
    fill,
    multiply,
    pad,
    read_values,
    reduce_max,
    reduce_sum,
    reshape,
    subtract,
    zeros,
    zeros_like,
)
from .convolution import accumulate_weight_gradient, convolve, convolve_transposed
from .geometry import ConvolutionGeometry, Windows, create_pooling_windows
from .matrices import matmul
from .monotonic import ClampFormula, MonotonicFormula
from .pooling import gather_at_argmax, max_pool, scatter_to_argmax, sum_pool, sum_pool_backward
from .random import uniform
from .regions import RegionBins, pool_regions, pool_regions_backward
from .rows import add_rows, as_indices, take_rows

__all__ = [
    "ClampFormula",
    "ConvolutionGeometry",
    "MonotonicFormula",
    "RegionBins",
    "Windows",
    "accumulate_weight_gradient",
    "add",
    "add_rows",
    "add_scaled",
    "as_indices",
    "as_strided",
    "concatenate",
    "constant",
    "contiguous",
    "convert_like",
    "convolve",
    "convolve_transposed",
    "copy",
    "create_pooling_windows",
    "divide",
    "empty",
    "empty_like",
    "fill",
    "formula",
    "gather_at_argmax",
    "matmul",
    "max_pool",
    "multiply",
    "pad",
    "pool_regions",
    "pool_regions_backward",
    "read_values",
    "reduce_max",
    "reduce_sum",
    "reshape",
    "scatter_to_argmax",
    "subtract",
    "sum_pool",
    "sum_pool_backward",
    "take_rows",
    "uniform",
    "zeros",
    "zeros_like",
]
