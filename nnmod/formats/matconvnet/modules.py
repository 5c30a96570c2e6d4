"""MatConvNet's variants of pooling, batch normalization, cropping and arithmetic."""

from types import EllipsisType

import numpy as np

from optim.runtime import Array

from ... import kernels
from ...core.checks import expect_shape, expect_table, validate_integer
from ...core.module import Module
from ...layers import SpatialBatchNormalization
from ...layers.broadcasting import BroadcastArithmetic
from ...layers.pooling.standard import AveragePooling, MaxPooling, Pooling
from ...trees import Table


class UnevenPooling(Pooling):
    """The base of pooling with a separate padding for each side, smaller than the window."""

    def __init__(
        self, kW: int, kH: int, dW: int, dH: int, left: int, right: int, top: int, bottom: int
    ) -> None:
        self._configure_windows(kW=kW, kH=kH, dW=dW, dH=dH)
        self.padW = validate_integer(self, "the left padding", left, 0)
        self.padRight = validate_integer(self, "the right padding", right, 0)
        self.padH = validate_integer(self, "the top padding", top, 0)
        self.padBottom = validate_integer(self, "the bottom padding", bottom, 0)
        if max(left, right) >= kW or max(top, bottom) >= kH:
            raise ValueError(
                f"the padding must be smaller than the window, got {self._format_padding()} "
                f"for kW={kW} and kH={kH}"
            )

    def _get_padding(self) -> tuple[tuple[int, int], ...]:
        return (self.padH, self.padBottom), (self.padW, self.padRight)

    def _format_padding(self) -> str:
        return f"l={self.padW}, r={self.padRight}, t={self.padH}, b={self.padBottom}"

    def _format_details(self) -> str:
        return f"({self.kW}x{self.kH}, {self.dW},{self.dH}, {self._format_padding()})"


class UnevenMaxPooling(UnevenPooling, MaxPooling):
    """Max pooling of (N, C, H, W) with a separate padding for each side."""


class UnevenAveragePooling(UnevenPooling, AveragePooling):
    """Average pooling of (N, C, H, W) with a separate padding for each side."""


class BatchOnlyNormalization(SpatialBatchNormalization):
    """Batch normalization of (N, C, H, W) that always uses the batch's statistics.

    It is loaded from files that store no moments. As it has no running statistics, evaluation mode
    and `nn.freeze` do not change its output.
    """

    def _as_batch(self, x: Array) -> Array:
        expect_shape(x, ("N", len(self.running_mean), "H", "W"))
        return x

    def _uses_batch_statistics(self, batch: Array) -> bool:
        return batch.size > 0

    def _update_running_statistics(self, mean: Array, variance: Array, count: int) -> None:
        pass


class CropLike(Module):
    """Crops x to the height and width of `other`, from the input [x, other].

    The crop starts at row `top` and column `left`, moved back as far as needed to fit.
    """

    takes = "table"
    replayable = True

    def __init__(self, top: int = 0, left: int = 0) -> None:
        self.top = validate_integer(self, "top", top, 0)
        self.left = validate_integer(self, "left", left, 0)

    def _get_crop_index(self, input: Table) -> tuple[EllipsisType, slice, slice]:
        expect_table(input, 2)
        for entry in input:
            expect_shape(entry, (..., "H", "W"))
        height, width = input[0].shape[-2:]
        crop_height, crop_width = input[1].shape[-2:]
        if crop_height > height or crop_width > width:
            raise ValueError(f"cannot crop {height} x {width} to {crop_height} x {crop_width}")
        top = min(self.top, height - crop_height)
        left = min(self.left, width - crop_width)
        return ..., slice(top, top + crop_height), slice(left, left + crop_width)

    def updateOutput(self, input: Table) -> Array:
        self.output = input[0][self._get_crop_index(input)]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        self.gradInput = [kernels.zeros_like(entry) for entry in input]
        kernels.copy(gradOutput, self.gradInput[0][self._get_crop_index(input)])
        return self.gradInput


class EqualRankArithmetic(BroadcastArithmetic):
    """The base of arithmetic on two arrays of equal rank, whose axes of size 1 broadcast."""

    def _align_operands(self, input: Table) -> tuple[Array, Array]:
        expect_table(input, 2)
        a, b = input
        if a.ndim != b.ndim:
            raise ValueError(f"expected arrays of equal rank, got {a.shape} and {b.shape}")
        np.broadcast_shapes(a.shape, b.shape)  # raises if they are incompatible
        return a, b


class BroadcastAdd(EqualRankArithmetic):
    """The sum a + b of the input [a, b], with broadcasting."""

    multiplies = False


class BroadcastMultiply(EqualRankArithmetic):
    """The elementwise product a * b of the input [a, b], with broadcasting."""

    multiplies = True
