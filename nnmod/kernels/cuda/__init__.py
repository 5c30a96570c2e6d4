"""The primitives on an NVIDIA GPU: cuBLAS, cuDNN, and kernels that NVRTC compiles at first use."""

from .convolution import (
    accumulate_weight_gradient,
    choose_convolution_order,
    convolve,
    convolve_transposed,
)
from .detection import pool_regions, pool_regions_backward, suppress_non_maxima
from .inputs import ArrayCopier, copy_input, create_input_copier
from .matrices import choose_matmul_order, matmul
from .pooling import (
    choose_pooling_order,
    gather_at_argmax,
    max_pool,
    scatter_to_argmax,
    sum_pool,
    sum_pool_backward,
)
from .random import uniform
from .rows import add_rows, convert_indices_deferred, take_rows

__all__ = [
    "ArrayCopier",
    "accumulate_weight_gradient",
    "add_rows",
    "choose_convolution_order",
    "choose_matmul_order",
    "choose_pooling_order",
    "convert_indices_deferred",
    "convolve",
    "convolve_transposed",
    "copy_input",
    "create_input_copier",
    "gather_at_argmax",
    "matmul",
    "max_pool",
    "pool_regions",
    "pool_regions_backward",
    "scatter_to_argmax",
    "sum_pool",
    "sum_pool_backward",
    "suppress_non_maxima",
    "take_rows",
    "uniform",
]
