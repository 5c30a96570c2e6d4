"""Pooling over evenly spaced windows. Arguments have the width first; array axes the height."""

from typing import Self

from optim.runtime import Array, Shape

from ... import kernels
from ..spatial import SpatialModule

__all__ = ["SpatialAveragePooling", "SpatialDilatedMaxPooling", "SpatialMaxPooling"]


class Pooling(SpatialModule):
    """The base of pooling layers.

    A subclass's constructor calls `_configure_windows`. A subclass whose windows are not evenly
    spaced overrides `_create_windows` instead.
    """

    ceil_mode = False

    def _configure_windows(self, **geometry: int) -> None:
        """Set attributes such as kW, dW, padW and dilationW."""
        self._set_geometry(geometry)
        for axis in self.axes:
            padding = getattr(self, f"pad{axis}", 0)
            span = (getattr(self, f"k{axis}") - 1) * getattr(self, f"dilation{axis}", 1) + 1
            if 2 * padding > span:
                raise ValueError(
                    f"{type(self).__name__}: pad{axis} may be at most half the window of {span}, "
                    f"got {padding}"
                )

    def ceil(self) -> Self:
        """Round the output size up, so that the last window may extend past the input."""
        self.ceil_mode = True
        return self

    def floor(self) -> Self:
        """Round the output size down, which is the default."""
        self.ceil_mode = False
        return self

    def _get_average_mode(self) -> str | None:
        """Whether a window's sum is divided by its "padded" or "unpadded" length, or by nothing."""
        return None

    def _create_axis_windows(
        self, size: int, kernel: int, stride: int, padding: tuple[int, int], dilation: int = 1
    ) -> kernels.Windows:
        return kernels.create_pooling_windows(
            size, kernel, stride, padding, dilation, self.ceil_mode, self._get_average_mode()
        )

    def _create_windows(self, size: Shape) -> list[kernels.Windows]:
        """The windows along each spatial axis of an input of this `size`."""
        axes = zip(
            size,
            self._get_per_axis("k"),
            self._get_per_axis("d"),
            self._get_padding(),
            self._get_per_axis("dilation", 1),
            strict=True,
        )
        return [self._create_axis_windows(*axis) for axis in axes]

    def _format_details(self) -> str:
        return f"({self._format_geometry()})"


class MaxPooling(Pooling):
    """The base of max pooling. `_saved` holds the argmax indices and the input's spatial size."""

    replayable = True

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input)
        size = batch.shape[2:]
        output, argmax_indices = kernels.max_pool(batch, self._create_windows(size))
        self._saved = argmax_indices, size
        self.output = self._restore_layout(output, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        argmax_indices, size = self._saved
        gradInput = kernels.scatter_to_argmax(self._as_batch(gradOutput), argmax_indices, size)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput


class AveragePooling(Pooling):
    """The base of average pooling. With `divide` False it outputs each window's sum."""

    replayable = True
    count_include_pad = True
    divide = True

    def setCountIncludePad(self) -> Self:
        """Count the padding in a window's divisor, which is the default."""
        self.count_include_pad = True
        return self

    def setCountExcludePad(self) -> Self:
        """Divide by the number of input elements in a window, without the padding."""
        self.count_include_pad = False
        return self

    def _get_average_mode(self) -> str | None:
        if not self.divide:
            return None
        return "padded" if self.count_include_pad else "unpadded"

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input)
        output = kernels.sum_pool(batch, self._create_windows(batch.shape[2:]))
        self.output = self._restore_layout(output, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        windows = self._create_windows(self._as_batch(input).shape[2:])
        gradInput = kernels.sum_pool_backward(self._as_batch(gradOutput), windows)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput


class SpatialMaxPooling(MaxPooling):
    """2-D max pooling of (C, H, W) or a batch of such.

        y[c, i, j] = maximum of x[c] over the kH x kW window at (i dH - padH, j dW - padW)
        H' = (H + 2 padH - kH) // dH + 1, or rounded up after `ceil()`

    The stride defaults to the window size. In a tie, the first maximum gets the gradient.
    """

    def __init__(
        self,
        kW: int,
        kH: int,
        dW: int | None = None,
        dH: int | None = None,
        padW: int = 0,
        padH: int = 0,
    ) -> None:
        dW = kW if dW is None else dW
        dH = kH if dH is None else dH
        self._configure_windows(kW=kW, kH=kH, dW=dW, dH=dH, padW=padW, padH=padH)


class SpatialDilatedMaxPooling(MaxPooling):
    """2-D max pooling whose window reads every dilationH-th row and dilationW-th column.

    Shapes are as for SpatialMaxPooling, with a window that spans (kH - 1) dilationH + 1 rows.
    """

    def __init__(
        self,
        kW: int,
        kH: int,
        dW: int | None = None,
        dH: int | None = None,
        padW: int = 0,
        padH: int = 0,
        dilationW: int = 1,
        dilationH: int = 1,
    ) -> None:
        dW = kW if dW is None else dW
        dH = kH if dH is None else dH
        dilation = {"dilationW": dilationW, "dilationH": dilationH}
        self._configure_windows(kW=kW, kH=kH, dW=dW, dH=dH, padW=padW, padH=padH, **dilation)

    def _format_details(self) -> str:
        return f"({self._format_geometry()}, {self._format_per_axis('dilation')})"


class SpatialAveragePooling(AveragePooling):
    """2-D average pooling of (C, H, W) or a batch of such.

        y[c, i, j] = mean of x[c] over the kH x kW window at (i dH - padH, j dW - padW)

    Shapes are as for SpatialMaxPooling, but the stride defaults to 1.
    """

    def __init__(
        self, kW: int, kH: int, dW: int = 1, dH: int = 1, padW: int = 0, padH: int = 0
    ) -> None:
        self._configure_windows(kW=kW, kH=kH, dW=dW, dH=dH, padW=padW, padH=padH)
