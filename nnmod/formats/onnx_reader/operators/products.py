"""The matrix product."""

import math

import numpy as np

from optim.runtime import Array

from .... import kernels
from .base import Gradients, Operator, register_operator, validate_size
from .elementwise import sum_broadcast_axes


def _multiply_stacks(a: Array, b: Array) -> Array:
    """`a @ b` for arrays of at least two axes, whose leading axes broadcast."""
    leading_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    validate_size(shape := (*leading_shape, a.shape[-2], b.shape[-1]))
    if b.ndim == 2:
        rows = kernels.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return kernels.reshape(kernels.matmul(rows, b), shape)
    stacks = (
        kernels.reshape(
            np.broadcast_to(x, leading_shape + x.shape[-2:]),
            (math.prod(leading_shape), *x.shape[-2:]),
        )
        for x in (a, b)
    )
    return kernels.reshape(kernels.matmul(*stacks), shape)


def _promote_vectors(a: Array, b: Array) -> tuple[Array, Array]:
    if not a.ndim or not b.ndim:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


@register_operator
class MatMul(Operator):
    is_host_evaluable = False

    def compute(self, a: Array, b: Array) -> Array:
        product = _multiply_stacks(*_promote_vectors(a, b))
        return product.squeeze(tuple(axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1))

    def backpropagate(self, gradient: Array, output: Array, a: Array, b: Array) -> Gradients:
        left, right = _promote_vectors(a, b)
        gradient = gradient[..., None] if b.ndim == 1 else gradient
        gradient = gradient[..., None, :] if a.ndim == 1 else gradient
        left_gradient = sum_broadcast_axes(_multiply_stacks(gradient, right.mT), left.shape)
        right_gradient = sum_broadcast_axes(_multiply_stacks(left.mT, gradient), right.shape)
        return kernels.reshape(left_gradient, a.shape), kernels.reshape(right_gradient, b.shape)
