"""The depthwise convolution, which filters each input channel separately."""

from optim.runtime import Array

from ... import kernels
from ..spatial import sum_per_channel
from .standard import Convolution

__all__ = ["SpatialDepthWiseConvolution"]


class SpatialDepthWiseConvolution(Convolution):
    """Depthwise 2-D convolution: each input channel gives `nOutputPlane` output channels.

        y[c * nOutputPlane + m] = bias[m, c] + x[c] filtered by weight[m, c]

    `weight` is (nOutputPlane, nInputPlane, kH, kW) and `bias` is (nOutputPlane, nInputPlane).
    Spatial sizes are as for SpatialConvolution.
    """

    replayable = True

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
    ) -> None:
        padH = padW if padH is None else padH
        self._configure_convolution(
            nInputPlane, nOutputPlane, kW=kW, kH=kH, dW=dW, dH=dH, padW=padW, padH=padH
        )
        self.addParameter("bias", self.weight.shape[:2])
        self.reset()

    def _get_geometry(self) -> kernels.ConvolutionGeometry:
        return super()._get_geometry()._replace(groups=self.nInputPlane)

    def _as_filters(self, weight: Array) -> Array:
        """The filters in the order of the output channels, which may take a copy."""
        return kernels.reshape(weight.swapaxes(0, 1), (-1, 1, self.kH, self.kW))

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input, self.nInputPlane)
        bias = None if self.bias is None else kernels.reshape(self.bias.T, (-1,))
        output = kernels.convolve(batch, self._as_filters(self.weight), bias, self._get_geometry())
        self.output = self._restore_layout(output, input)
        return self.output

    def accGradParameters(self, input: Array, gradOutput: Array, scale: float = 1.0) -> None:
        batch = self._as_batch(input)
        grad = self._as_batch(gradOutput)
        grad_weight = self.gradWeight.swapaxes(0, 1)
        grad_filters = kernels.zeros((grad.shape[1], 1, self.kH, self.kW), grad_weight)
        kernels.accumulate_weight_gradient(grad_filters, batch, grad, self._get_geometry())
        kernels.add_scaled(grad_weight, grad_filters.reshape(grad_weight.shape), scale)
        if self.gradBias is not None:
            grad_bias = self.gradBias.T
            kernels.add_scaled(grad_bias, sum_per_channel(grad).reshape(grad_bias.shape), scale)
