"""The locally connected layer: a convolution without weight sharing."""

import math

import numpy as np

from optim.runtime import Array, Shape

from ... import kernels
from ...core.checks import expect_shape, validate_integer
from ..rows import accumulate_bias_gradient
from ..windows import create_window_view
from .standard import Convolution

__all__ = ["SpatialConvolutionLocal"]


class SpatialConvolutionLocal(Convolution):
    """A locally connected layer: a 2-D convolution with separate filters at each output position.

        y[f, i, j] = bias[f, i, j] + sum of weight[i, j, f, c, u, v] * x[c, i dH + u, j dW + v]

    Takes (nInputPlane, iH, iW) or a batch of such, padded as in SpatialConvolution, and gives
    (nOutputPlane, oH, oW).
    """

    replayable = True

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        iW: int,
        iH: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
    ) -> None:
        self.iW = validate_integer(self, "iW", iW)
        self.iH = validate_integer(self, "iH", iH)
        padH = padW if padH is None else padH
        self._configure_convolution(
            nInputPlane, nOutputPlane, kW=kW, kH=kH, dW=dW, dH=dH, padW=padW, padH=padH
        )
        self.oH, self.oW = self.weight.shape[:2]
        self.addParameter("bias", (self.nOutputPlane, self.oH, self.oW))
        self.reset()

    def _get_weight_shape(self) -> Shape:
        output_size = self._get_geometry().get_output_size((self.iH, self.iW), (self.kH, self.kW))
        return (*output_size, *self._get_filter_shape())

    def _as_filters(self, weight: Array) -> Array:
        """One matrix for each output position: (oH oW, F, C kH kW)."""
        return kernels.reshape(weight, (self.oH * self.oW, self.nOutputPlane, -1))

    def _group_by_position(self, array: Array) -> Array:
        """(N, C, oH, oW, ...) as (oH oW, N, C ...)."""
        transposed = array.transpose(2, 3, 0, 1, *range(4, array.ndim))
        shape = self.oH * self.oW, len(array), math.prod(transposed.shape[3:])
        return kernels.reshape(transposed, shape)

    def updateOutput(self, input: Array) -> Array:
        sample = (self.nInputPlane, self.iH, self.iW)
        expect_shape(input, ("N", *sample), sample)
        padded = kernels.pad(self._as_batch(input), self._get_padding())
        windows = create_window_view(padded, (self.kH, self.kW), (self.dH, self.dW))
        patches = self._group_by_position(windows)
        products = kernels.matmul(patches, self._as_filters(self.weight).swapaxes(1, 2))
        output = kernels.reshape(products, (self.oH, self.oW, *products.shape[1:]))
        output = output.transpose(2, 3, 0, 1)
        if self.bias is not None:
            kernels.add(output, self.bias, out=output)
        self._saved = patches
        self.output = self._restore_layout(output, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        grad = self._as_batch(gradOutput)
        geometry = self._get_geometry()
        input_size = self.iH, self.iW
        output_size = self.oH, self.oW
        leading_shape = len(grad), self.nInputPlane
        products = kernels.matmul(self._group_by_position(grad), self._as_filters(self.weight))
        grad_patches = kernels.reshape(products, (*output_size, *leading_shape, self.kH, self.kW))
        padded_shape = (*leading_shape, *geometry.get_padded_size(input_size))
        grad_padded = kernels.zeros(padded_shape, grad, (2, 3, 0, 1))
        for row, column in np.ndindex(self.kH, self.kW):
            target = grad_padded[geometry.get_tap_index((row, column), output_size)]
            kernels.add(target, grad_patches[..., row, column].transpose(2, 3, 0, 1), out=target)
        self.gradInput = self._restore_layout(
            grad_padded[geometry.get_interior_index(input_size)], input
        )
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        grad = self._as_batch(gradOutput)
        grad_rows = self._group_by_position(grad).swapaxes(1, 2)
        grad_filters = self._as_filters(self.gradWeight)
        kernels.matmul(grad_rows, self._saved, grad_filters, scale=scale, accumulate=True)
        accumulate_bias_gradient(self.gradBias, grad, scale)

    def _format_arguments(self) -> list[str]:
        return [f"{self.iW}x{self.iH}", *super()._format_arguments()]
