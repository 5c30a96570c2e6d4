"""Convolutions with a connection table, which lists the input channels of each output channel."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, Shape, namespace, to_host

from ... import kernels
from .standard import Convolution
from .transposed import FullConvolution

__all__ = ["SpatialConvolutionMap", "SpatialFullConvolutionMap"]


def _group_by_kernel_position(filters: Array) -> Array:
    """(..., kH, kW) as (1, kH kW, number of 2-D filters)."""
    return kernels.reshape(filters, (-1, filters.shape[-2] * filters.shape[-1])).T[None]


class MapConvolution(Convolution):
    """The base of convolutions with a connection table.

    They run on dense filters with zeros for the missing connections, which is faster than
    convolving a few channels at a time.
    """

    replayable = True

    def __init__(self, conMatrix: ArrayLike, kW: int, kH: int, dW: int = 1, dH: int = 1) -> None:
        table = np.asarray(to_host(conMatrix))
        if table.ndim != 2 or table.shape[1] != 2 or not len(table):
            raise ValueError(
                f"{type(self).__name__}: conMatrix must have one row (input channel, output "
                f"channel) for each connection, as nn.tables.full(3, 8) does, got {table.shape}"
            )
        invalid = table[(table < 0) | (table % 1 != 0)] if table.dtype.kind in "iuf" else table
        if invalid.size:
            raise ValueError(
                f"{type(self).__name__}: conMatrix must hold integer channel indices, counted "
                f"from 0, got {invalid.flat[0]}"
            )
        self.connTable: Array = table.astype(np.int64)
        input_count, output_count = (self.connTable.max(axis=0) + 1).tolist()
        is_one_to_one = (table[:, 0] == table[:, 1]).all()
        groups = input_count if is_one_to_one else 1
        self._configure_convolution(input_count, output_count, groups, kW=kW, kH=kH, dW=dW, dH=dH)

    def _get_weight_shape(self) -> Shape:
        return len(self.connTable), self.kH, self.kW

    def reset(self, stdv: float | None = None) -> Self:
        """Uniform within 1 / sqrt(kH kW n), where the output channel has n connections."""
        self._initialize_uniform(stdv, self.kH * self.kW, self.weight, self.bias)
        if stdv is None:
            targets = to_host(self.connTable)[:, 1]
            scales = np.maximum(np.bincount(targets, minlength=self.nOutputPlane), 1) ** -0.5
            self.weight[...] *= kernels.constant(scales[targets, None, None], self.weight)
            if self.bias is not None:
                self.bias[...] *= kernels.constant(scales, self.bias)
        return self

    def _compute_filter_indices(self) -> Array:
        """Each connection's index among the dense filters' channel pairs, as (1, kH kW, K)."""
        source, target = to_host(self.connTable).T
        outer, inner = (source, target) if isinstance(self, FullConvolution) else (target, source)
        inner_count = self._get_filter_shape()[1]
        indices = np.tile(outer * inner_count + inner % inner_count, (1, self.kH * self.kW, 1))
        return namespace(self.weight).asarray(indices, np.int32)

    def _as_filters(self, weight: Array) -> Array:
        """The dense filters, in a new array."""
        shape = self._get_filter_shape()
        dense = kernels.scatter_to_argmax(
            _group_by_kernel_position(weight),
            self._compute_filter_indices(),
            (shape[0] * shape[1],),
        )
        return kernels.reshape(dense[0].T, shape)

    def accGradParameters(self, input: Any, gradOutput: Array, scale: float = 1.0) -> None:
        batch = self._as_batch(input)
        grad = self._as_batch(gradOutput)
        operands = (grad, batch) if isinstance(self, FullConvolution) else (batch, grad)
        grad_dense = kernels.zeros(self._get_filter_shape(), self.gradWeight)
        kernels.accumulate_weight_gradient(grad_dense, *operands, self._get_geometry())
        grad_connected = kernels.gather_at_argmax(
            _group_by_kernel_position(grad_dense), self._compute_filter_indices()
        )
        kernels.add_scaled(_group_by_kernel_position(self.gradWeight), grad_connected, scale)
        self._accumulate_bias_gradient(grad, scale)

    def _format_details(self) -> str:
        channels = f"{self.nInputPlane} -> {self.nOutputPlane}"
        return f"({channels}, {len(self.connTable)} connections, {self._format_geometry()})"


class SpatialConvolutionMap(MapConvolution):
    """2-D convolution in which a table lists the connected pairs of input and output channels.

        y[f] = bias[f] + sum of x[c] filtered by weight[k], over the rows k = (c, f) of the table

    `conMatrix` comes from `nn.tables`, or is any such (K, 2) array, and `weight` is (K, kH, kW).
    Shapes are as for SpatialConvolution. Unless the table is one to one, a NaN or infinity in an
    input channel also reaches the output channels that it is not connected to.
    """


class SpatialFullConvolutionMap(MapConvolution, FullConvolution):
    """Transposed 2-D convolution in which a table lists the connected pairs of channels.

    Shapes are as for SpatialFullConvolution; the table and `weight` as for SpatialConvolutionMap.
    """

    takes = "array"
