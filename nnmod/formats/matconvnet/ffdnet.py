"""The two layers that FFDNet and SRMD add to simplenn (Zhang, Zuo and Zhang, 2018)."""

import math

from optim.runtime import Array, Shape

from ... import kernels
from ...core.checks import expect_arrays, expect_shape, validate_integer
from ...core.module import Module
from ...layers.broadcasting import sum_to_shape
from ...layers.shape.rearranging import PermuteReshapeBase
from ...trees import Table
from .converters import Channels, Conversion, register_converter
from .records import LayerRecord

SIDE_INPUT_NAME = "sigmas"  # the global variable that FFDNet's `concat` layer reads
_SIDE_INPUT_TYPE = "concat with sigmas"


class SubPixel(PermuteReshapeBase):
    """y[c, r h + i, r w + j] = x[(c r + j) r + i, h, w], for r = `factor`; or the `inverse`.

    From (N, C r², H, W) to (N, C, r H, r W). Unlike in PixelShuffle, the row i varies fastest.
    """

    def __init__(self, factor: int, inverse: bool = False) -> None:
        self.factor = validate_integer(self, "factor", factor)
        self.inverse = bool(inverse)

    def _create_view(self, x: Array) -> tuple[Array, Shape]:
        expect_shape(x, ("N", "C", "H", "W"))
        count, channels, height, width = x.shape
        r = self.factor
        if self.inverse:
            if height % r or width % r:
                raise ValueError(f"the height and width must be multiples of {r}, got {x.shape}")
            blocks = kernels.reshape(x, (count, channels, height // r, r, width // r, r))
            shape = count, channels * r * r, height // r, width // r
            return blocks.transpose(0, 1, 5, 3, 2, 4), shape
        if channels % (r * r):
            raise ValueError(f"expected a multiple of {r * r} channels, got {x.shape}")
        blocks = kernels.reshape(x, (count, channels // (r * r), r, r, height, width))
        shape = count, channels // (r * r), height * r, width * r
        return blocks.transpose(0, 1, 4, 3, 5, 2), shape

    def _format_details(self) -> str:
        return f"(1/{self.factor})" if self.inverse else f"({self.factor})"


class AppendChannels(Module):
    """From [x (N, C, H, W), values] to (N, C + K, H, W), whose last K channels hold `values`.

    `values` is (N, K), for constant channels, or (N, K, H, W). Its N may be 1.
    """

    takes = "table"
    replayable = True

    def _get_maps(self, input: Table) -> Array:
        """`values` with four axes."""
        expect_arrays(input, 2)
        x, values = input
        expect_shape(x, ("N", "C", "H", "W"))
        count = 1 if values.shape[:1] == (1,) else len(x)
        expect_shape(values, (count, "K"), (count, "K", *x.shape[2:]))
        return values if values.ndim == 4 else values[:, :, None, None]

    def updateOutput(self, input: Table) -> Array:
        maps = self._get_maps(input)
        count, channels, *size = input[0].shape
        output = kernels.empty_like(input[0], (count, channels + maps.shape[1], *size))
        kernels.copy(input[0], output[:, :channels])
        kernels.copy(maps, output[:, channels:])
        self.output = output
        return output

    def updateGradInput(self, input: Table, gradOutput: Array) -> Table:
        x, values = input
        channels = x.shape[1]
        grad_maps = gradOutput[:, channels:]
        if grad_maps.shape != (shape := self._get_maps(input).shape):
            grad_maps = sum_to_shape(shape, kernels.add, grad_maps)
        self.gradInput = [gradOutput[:, :channels], kernels.reshape(grad_maps, values.shape)]
        return self.gradInput


@register_converter("subp")
def _convert_subpixel(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    scale = record.get_number("scale", 2)
    ratio = max(scale, 1 / scale) if scale > 0 else math.nan
    if not (math.isfinite(ratio) and math.isclose(ratio, round(ratio), rel_tol=1e-3)):
        raise ValueError(f"scale must be an integer or its reciprocal, got {scale:g}")
    module = SubPixel(round(ratio), inverse=scale < 1)
    count = inputs[0].count
    return [module], Channels(count and round(count / scale**2))


@register_converter(_SIDE_INPUT_TYPE, input_counts=(2, 2))
def _convert_side_input(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    return [AppendChannels()], Channels()


def connect_side_input(records: list[LayerRecord]) -> bool:
    """Give the `concat` layers of a simplenn model with SubP a second input, if it has any."""
    if not any(record.normalized_type == "subp" for record in records):
        return False
    concatenations = [record for record in records if record.normalized_type == "concat"]
    for record in concatenations:
        record.type = _SIDE_INPUT_TYPE
        record.inputs.append(SIDE_INPUT_NAME)
    if concatenations:
        records[0].inputs[0] = "input"
    return bool(concatenations)
