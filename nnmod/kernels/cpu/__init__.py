"""The primitives, optimized for the CPU. All matrix products use the kernel in microkernel.py."""

from .convolution import (
    accumulate_weight_gradient,
    choose_convolution_order,
    convolve,
    convolve_transposed,
)
from .epilogue import Epilogue
from .integers import convert_indices, copy_integers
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
from .rows import add_rows, take_rows

__all__ = [
    "Epilogue",
    "accumulate_weight_gradient",
    "add_rows",
    "choose_convolution_order",
    "choose_matmul_order",
    "choose_pooling_order",
    "convert_indices",
    "convolve",
    "convolve_transposed",
    "copy_integers",
    "gather_at_argmax",
    "matmul",
    "max_pool",
    "scatter_to_argmax",
    "sum_pool",
    "sum_pool_backward",
    "take_rows",
    "uniform",
]
