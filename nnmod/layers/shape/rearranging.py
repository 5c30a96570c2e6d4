"""Layers that permute, repeat or copy elements."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from optim.runtime import Array, Shape, invalidate_trace

from ... import kernels
from ...core.checks import expect_shape, validate_axis, validate_integer
from ...core.module import Module
from ..axes import (
    SampleRankModule,
    insert_unit_axis,
    replace_axis,
    validate_new_axis,
    validate_optional_integer,
)
from .reshaping import Identity

__all__ = ["Contiguous", "Convert", "Copy", "PixelShuffle", "Replicate", "Transpose"]

_DTYPES_BY_TENSOR_TYPE = {
    "torch.ByteTensor": "uint8",
    "torch.CharTensor": "int8",
    "torch.ShortTensor": "int16",
    "torch.IntTensor": "int32",
    "torch.LongTensor": "int64",
    "torch.FloatTensor": "float32",
    "torch.CudaTensor": "float32",
    "torch.DoubleTensor": "float64",
    "torch.CudaDoubleTensor": "float64",
    "torch.CudaLongTensor": "int64",
}


class Transpose(SampleRankModule):
    """Transpose(*pairs): y is x with the two axes of each pair swapped, one pair after another.

    After `setNumInputDims`, axes count after the batch axes.
    """

    takes = "array"
    integers = "pass"
    replayable = True

    def __init__(self, *pairs: Sequence[int], permutations: Sequence[Sequence[int]] = ()) -> None:
        pairs = (*pairs, *permutations)
        for pair in pairs:
            if np.shape(pair) != (2,):
                raise ValueError(f"Transpose takes pairs of axes such as (0, 1), got {pair!r}")
        # Tuples, because editing a list in place would not invalidate compiled graphs.
        self.permutations = tuple(
            tuple(validate_integer(self, "an axis", axis, None) for axis in pair) for pair in pairs
        )

    def _swap_axes(self, x: Array, pairs: Sequence[Sequence[int]]) -> Array:
        for pair in pairs:
            x = x.swapaxes(*(validate_axis(axis, x.ndim, self.numInputDims) for axis in pair))
        return x

    def updateOutput(self, input: Array) -> Array:
        self.output = self._swap_axes(input, self.permutations)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = self._swap_axes(gradOutput, self.permutations[::-1])
        return self.gradInput


class Replicate(Module):
    """y is `nf` copies of x along a new axis `dim`. The count is stored as `nfeatures`.

    With `ndim`, the number of axes in a sample, `dim` counts after the batch axes.
    """

    takes = "array"
    integers = "pass"
    replayable = True
    ndim: int | None = None

    def __init__(self, nf: int, dim: int = 0, ndim: int | None = None) -> None:
        self.nfeatures = validate_integer(self, "nf", nf)
        self.dim = validate_integer(self, "dim", dim, None)
        self.ndim = validate_optional_integer(self, "ndim", ndim)

    def updateOutput(self, input: Array) -> Array:
        axis = validate_new_axis(self.dim, input.ndim, self.ndim)
        source = insert_unit_axis(input, axis)
        output = kernels.empty(replace_axis(source.shape, axis, self.nfeatures), input)
        self.output = kernels.copy(source, output)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        total = kernels.reduce_sum(gradOutput, validate_new_axis(self.dim, input.ndim, self.ndim))
        self.gradInput = kernels.reshape(total, input.shape)
        return self.gradInput


class PermuteReshapeBase(Module):
    """The base of layers whose output is a strided view of the input, reshaped in C order."""

    takes = "array"
    replayable = True

    def _create_view(self, x: Array) -> tuple[Array, Shape]:
        """The view of `x`, and the output's shape."""
        raise NotImplementedError

    def updateOutput(self, input: Array) -> Array:
        self.output = kernels.reshape(*self._create_view(input))
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        gradInput = kernels.empty(input.shape, gradOutput)
        view, _ = self._create_view(gradInput)
        if view.size < gradInput.size:
            kernels.fill(gradInput, 0.0)
        kernels.copy(kernels.reshape(gradOutput, view.shape), view)
        self.gradInput = gradInput
        return gradInput


class PixelShuffle(PermuteReshapeBase):
    """y[c, r h + i, r w + j] = x[(c r + i) r + j, h, w], for r = `upscaleFactor`.

    From (C r², H, W) to (C, r H, r W), with or without a batch axis (Shi et al., 2016).
    """

    def __init__(self, upscaleFactor: int) -> None:
        self.upscaleFactor = validate_integer(self, "upscaleFactor", upscaleFactor)

    def _create_view(self, x: Array) -> tuple[Array, Shape]:
        expect_shape(x, ("N", "C", "H", "W"), ("C", "H", "W"))
        factor = self.upscaleFactor
        *batch_shape, channels, height, width = x.shape
        if channels % factor**2:
            raise ValueError(
                f"expected a multiple of {factor**2} channels, got {channels} in {x.shape}"
            )
        leading_shape = (*batch_shape, channels // factor**2)
        blocks = kernels.reshape(x, (*leading_shape, factor, factor, height, width))
        leading_rank = len(leading_shape)
        order = (*range(leading_rank), *(leading_rank + axis for axis in (2, 0, 3, 1)))
        return blocks.transpose(order), (*leading_shape, factor * height, factor * width)


class Convert(PermuteReshapeBase):
    """y is x in the model's float type, with its layout changed from `inputShape` to `outputShape`.

    A layout has a letter for each axis, such as "bchw". The batch axis is b: it comes first if it
    is omitted, and a single sample lacks it. The output may be the same letters in another order,
    "bf" (each sample flattened), "b" (from "bf" with one feature, or the first step of "bt"), or
    "bt" (from "b"). Without arguments, only the dtype changes.
    """

    def __init__(self, inputShape: str = "b*", outputShape: str | None = None) -> None:
        layouts = inputShape, inputShape if outputShape is None else outputShape
        if not all(isinstance(name, str) and len(set(name)) == len(name) for name in layouts):
            raise ValueError(
                f"Convert: inputShape and outputShape need one letter for each axis, got {layouts}"
            )
        source, target = (layout if "b" in layout else f"b{layout}" for layout in layouts)
        is_supported = (
            sorted(source) == sorted(target)
            or (source, target) == ("b", "bt")
            or (target == "bf" and source not in ("b*", "bt"))
            or (target == "b" and source.replace("b", "") in ("f", "t"))
        )
        if not is_supported:
            raise ValueError(f"Convert: there is no conversion from {source!r} to {target!r}")
        self.inputShape = source
        self.outputShape = target

    def _create_view(self, x: Array) -> tuple[Array, Shape]:
        source = self.inputShape
        target = self.outputShape
        if source == "b*":
            return x, x.shape
        expect_shape(x, tuple(source), tuple(source.replace("b", "")))
        is_sample = x.ndim < len(source)
        batch_axis = source.index("b")
        batch = insert_unit_axis(x, batch_axis) if is_sample else x
        if sorted(source) == sorted(target):
            view = batch.transpose([source.index(letter) for letter in target])
            shape = view.shape
        elif target == "b":
            view = batch.swapaxes(0, batch_axis)
            if "f" in source and view.shape[1] != 1:
                raise ValueError(f"only one feature can become 'b', got {view.shape[1]}")
            view = view[:, 0]
            shape = view.shape
        else:
            view = batch.swapaxes(0, batch_axis)
            shape = view.shape[0], math.prod(view.shape[1:])
        return view, replace_axis(shape, target.index("b")) if is_sample else shape


class Contiguous(Identity):
    """y = x, in C order. No layer requires it, but the next one may run faster."""

    takes = "array"
    replayable = True

    def updateOutput(self, input: Array) -> Array:
        self.output = kernels.contiguous(input)
        return self.output


class Copy(Identity):
    """y = x, in the type `outtype`: a NumPy dtype, or a name such as "torch.FloatTensor".

    `float()` and `double()` override a float `outtype`, unless `dontCast` is set. A type never
    selects the device: `cuda()` moves a model, and the model moves its input. The gradient has the
    input's dtype, so `intype` is only a hint. So is `forceCopy`, as no layer modifies its input.
    """

    takes = "array"
    replayable = True
    outtype: str | None = None
    dontCast = False

    def __init__(
        self,
        intype: DTypeLike | None = None,
        outtype: DTypeLike | None = None,
        forceCopy: bool = False,
        dontCast: bool = False,
    ) -> None:
        self.intype = _validate_dtype_name("intype", intype)
        self.outtype = _validate_dtype_name("outtype", outtype)
        self.forceCopy = forceCopy
        self.dontCast = dontCast

    def updateOutput(self, input: Array) -> Array:
        dtype = np.dtype(self.outtype or input.dtype)
        if self.outtype and dtype.kind == "f" and not self.dontCast:
            dtype = np.dtype(self._dtype or dtype)
        if dtype == input.dtype:
            self.output = input
        else:
            invalidate_trace()
            self.output = input.astype(dtype)
        return self.output


def _validate_dtype_name(parameter: str, value: DTypeLike | None) -> str | None:
    if value is None:
        return None
    if isinstance(value, str) and value in _DTYPES_BY_TENSOR_TYPE:
        return _DTYPES_BY_TENSOR_TYPE[value]
    for name in _DTYPES_BY_TENSOR_TYPE.values():
        if np.dtype(name) == value:
            return name
    raise ValueError(
        f"Copy: {parameter} must be one of {', '.join(_DTYPES_BY_TENSOR_TYPE)} or its NumPy dtype, "
        f"got {value!r}"
    )
