"""The reference implementation of each primitive, in operations common to NumPy and CuPy."""

from .pooling import (
    choose_pooling_order,
    gather_at_argmax,
    max_pool,
    scatter_to_argmax,
    sum_pool,
    sum_pool_backward,
)
from .products import (
    accumulate_weight_gradient,
    choose_convolution_order,
    choose_matmul_order,
    convolve,
    convolve_transposed,
    matmul,
)
from .random import uniform
from .rows import add_rows, take_rows

__all__ = [
    "accumulate_weight_gradient",
    "add_rows",
    "choose_convolution_order",
    "choose_matmul_order",
    "choose_pooling_order",
    "convolve",
    "convolve_transposed",
    "gather_at_argmax",
    "matmul",
    "max_pool",
    "scatter_to_argmax",
    "sum_pool",
    "sum_pool_backward",
    "take_rows",
    "uniform",
]
