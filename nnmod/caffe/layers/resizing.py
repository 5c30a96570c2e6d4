"""Interp of DeepLab and PSPNet, and Upsample of SegNet."""

import math

from optim.runtime import Array, Shape, namespace

from ... import kernels
from ... import layers as nn
from ...core.checks import expect_arrays, expect_shape, validate_integer
from ...core.module import Module
from ...trees import Table
from ..registry import BuildResult, Layer, chain_modules, register
from .pooling import expect_images


class Interp(nn.SpatialUpSamplingBilinear):
    """Bilinear resizing with aligned corners, from n to (n - 1) // shrink * zoom + 1 pixels."""

    def __init__(self, zoom: int, shrink: int) -> None:
        self.zoom = validate_integer(self, "zoom_factor", zoom)
        self.shrink = validate_integer(self, "shrink_factor", shrink)

    def _compute_output_size(self, size: Shape) -> Shape:
        return tuple((extent - 1) // self.shrink * self.zoom + 1 for extent in size)

    def _format_details(self) -> str:
        return f"(zoom {self.zoom}, shrink {self.shrink})"


def _create_resizing(size: Shape) -> Module:
    return nn.SpatialUpSamplingBilinear({"oheight": size[0], "owidth": size[1]})


class InterpLike(Module):
    """Takes [x, reference], and resizes x bilinearly to the reference's height and width."""

    takes = "table"
    replayable = True

    def updateOutput(self, input: Table) -> Array:
        expect_arrays(input, 2)
        expect_shape(input[1], ("N", "C", "H", "W"))
        self.output = _create_resizing(input[1].shape[2:]).updateOutput(input[0])
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        gradient = _create_resizing(input[1].shape[2:]).updateGradInput(input[0], gradOutput)
        self.gradInput = [gradient, kernels.zeros_like(input[1])]
        return self.gradInput


class Unpooling(Module):
    """Takes [x, mask] of (N, C, H, W), and writes each x to the index i * W' + j in its mask.

    The rest of the output is 0. Its height and width are `factors` times x's, plus `offsets`.
    """

    takes = "table"

    def __init__(self, factors: Shape, offsets: Shape) -> None:
        self.factors = factors
        self.offsets = offsets

    def infer_shape(self, input_shape: Shape) -> Shape:
        axes = zip(input_shape[2:], self.factors, self.offsets, strict=True)
        return (*input_shape[:2], *(size * factor + offset for size, factor, offset in axes))

    def updateOutput(self, input: Table) -> Array:
        expect_arrays(input, 2)
        x, mask = input
        expect_shape(x, ("N", "C", "H", "W"))
        expect_shape(mask, x.shape)
        xp = namespace(x)
        shape = self.infer_shape(x.shape)
        pixel_count = math.prod(shape[2:])
        if mask.size and not 0 <= mask.min() <= mask.max() < pixel_count:
            raise ValueError(
                f"the mask has indices from {mask.min()} to {mask.max()}, but the output has "
                f"{shape[2:]} pixels; its size must be that of the pooling's input"
            )
        channel_starts = pixel_count * xp.arange(math.prod(shape[:2])).reshape(*shape[:2], 1, 1)
        self._saved = indices = channel_starts + mask.astype("int64")
        output = xp.zeros(math.prod(shape), x.dtype)
        output[indices] = x
        self.output = output.reshape(shape)
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> list[Array]:
        self.gradInput = [gradOutput.reshape(-1)[self._saved], kernels.zeros_like(input[1])]
        return self.gradInput


@register("Interp", bottoms=(1, 2))
def build_interp(layer: Layer) -> BuildResult:
    expect_images(layer)
    options = layer.spec.interp_param
    before = options.pad_beg
    after = options.pad_end
    size = tuple(extent + before + after for extent in layer.shape[2:])
    if max(before, after) > 0 or min(size) < 1:
        raise ValueError(
            "pad_beg and pad_end must not be positive, and must leave a pixel of "
            f"{layer.shape}; got {before} and {after}"
        )
    crop = nn.SpatialZeroPadding(before, after, before, after) if before or after else None
    factor_count = options.HasField("zoom_factor") + options.HasField("shrink_factor")
    module: Module
    if options.HasField("height") and options.HasField("width") and factor_count != 1:
        size = options.height, options.width
        module = _create_resizing(size)
    elif factor_count:
        module = Interp(options.zoom_factor, options.shrink_factor)
        size = module._compute_output_size(size)
    elif len(layer.shapes) == 2:
        crop_first = None if crop is None else nn.ParallelTable(crop, nn.Identity())
        return chain_modules(crop_first, InterpLike()), [(*layer.shape[:2], *layer.shapes[1][2:])]
    else:
        raise ValueError(
            "expected zoom_factor, shrink_factor, height and width, or a second bottom"
        )
    select = nn.SelectTable(0) if len(layer.shapes) == 2 else None
    return chain_modules(select, crop, module), [(*layer.shape[:2], *size)]


@register("Upsample", bottoms=(1, 2))
def build_upsample(layer: Layer) -> BuildResult:
    expect_images(layer)
    options = layer.spec.upsample_param
    fields = {field.name for field, _ in options.ListFields()}
    if len(layer.shapes) == 1:  # nearest-neighbour upsampling, in nets converted from Darknet
        if fields - {"scale"}:
            raise ValueError(f"without a mask, only scale may be set, got {sorted(fields)}")
        size = (options.scale * extent for extent in layer.shape[2:])
        return nn.SpatialUpSamplingNearest(options.scale), [(*layer.shape[:2], *size)]
    if layer.shapes[1] != layer.shape:
        raise ValueError(f"the mask must have the shape of the first bottom, got {layer.shapes}")
    if fields >= {"upsample_h", "upsample_w"}:
        module = Unpooling((0, 0), (options.upsample_h, options.upsample_w))
    else:
        has_pair = not fields.isdisjoint({"scale_h", "scale_w"})
        factors = (options.scale_h, options.scale_w) if has_pair else (options.scale,) * 2
        module = Unpooling(factors, (-options.pad_out_h, -options.pad_out_w))
    return module, [module.infer_shape(layer.shape)]
