"""Convolutions over sequences of frames, which are (T, features) or a batch of such."""

from typing import Self

from optim.runtime import Array, Shape

from ... import kernels
from ...core.checks import validate_integer
from .standard import Convolution

__all__ = ["TemporalConvolution", "TemporalRowConvolution"]


class TemporalConvolution(Convolution):
    """1-D convolution of (T, inputFrameSize) or a batch of such, to (T', outputFrameSize).

        y[t] = bias + weight @ concatenate(x[t dW], ..., x[t dW + kW - 1])
        T' = (T - kW) // dW + 1

    `weight` is (outputFrameSize, kW * inputFrameSize).
    """

    axes = "W"
    channels_last = True

    def __init__(self, inputFrameSize: int, outputFrameSize: int, kW: int, dW: int = 1) -> None:
        self.inputFrameSize = validate_integer(self, "inputFrameSize", inputFrameSize)
        self.outputFrameSize = validate_integer(self, "outputFrameSize", outputFrameSize)
        self._configure_convolution(inputFrameSize, outputFrameSize, kW=kW, dW=dW)

    def _get_weight_shape(self) -> Shape:
        return self.nOutputPlane, self.kW * self.nInputPlane

    def _as_filters(self, weight: Array) -> Array:
        return kernels.reshape(weight, (len(weight), -1, self.nInputPlane)).swapaxes(1, 2)


class TemporalRowConvolution(Convolution):
    """1-D convolution of each feature of a sequence separately.

        y[t, c] = bias[c] + sum of weight[c, 0, k] * x[t dW + k, c]

    Takes (T, inputFrameSize), or (inputFrameSize, T) with `featFirst`, or a batch of such.
    """

    axes = "W"

    def __init__(self, inputFrameSize: int, kW: int, dW: int = 1, featFirst: bool = False) -> None:
        size = validate_integer(self, "inputFrameSize", inputFrameSize)
        self.inputFrameSize = size
        self.featFirst = bool(featFirst)
        self._configure_convolution(size, size, groups=size, kW=kW, dW=dW)

    @property
    def channels_last(self) -> bool:  # type: ignore[override]
        return not self.featFirst

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.weight.size, self.weight, self.bias)
        return self

    def _format_details(self) -> str:
        stride = f", {self.dW}" if self.dW != 1 else ""
        suffix = " without bias" if self.bias is None else ""
        return f"({self.inputFrameSize}, {self.kW}{stride}){suffix}"
