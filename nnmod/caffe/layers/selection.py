"""Layers that select samples or elements by value: Filter, ArgMax and BatchReindex."""

import math

from optim.runtime import Array, Shape, namespace

from ... import kernels
from ... import layers as nn
from ...core.module import Module
from ...layers.axes import replace_axis
from ...trees import ArrayTree, Table, iter_leaves
from ..registry import UNLIMITED, BuildResult, Layer, register


class Filter(Module):
    """Takes [x, ..., selector], and returns the samples of each x whose selector is not 0."""

    takes = "table"

    def updateOutput(self, input: Table) -> ArrayTree:
        *arrays, selector = input
        mask = selector.reshape(-1) != 0
        if any(len(array) != len(mask) for array in input):
            raise ValueError(
                "the last bottom must have one value per sample of the others, "
                f"got the shapes {[array.shape for array in input]}"
            )
        self._saved = mask
        self.output = [array[mask] for array in arrays] if len(arrays) > 1 else arrays[0][mask]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: ArrayTree) -> list[Array]:
        gradients = [namespace(array).zeros_like(array) for array in input]
        for gradient, selected in zip(gradients, iter_leaves(gradOutput), strict=False):
            gradient[self._saved] = selected
        self.gradInput = gradients
        return gradients


class ArgMax(Module):
    """The indices of the `top_k` largest values along `axis`; with `returns_values`, the values.

    If `axis` is None, each flattened sample is searched. The output is then (N, 1, top_k), or
    (N, 2, top_k) for indices and values. A tie resolves to the last index. The gradient is zero.
    """

    takes = "array"

    def __init__(self, top_k: int, returns_values: bool, axis: int | None) -> None:
        self.top_k = top_k
        self.returns_values = returns_values
        self.axis = axis

    def infer_shape(self, input_shape: Shape) -> Shape:
        count = math.prod(input_shape[1:]) if self.axis is None else input_shape[self.axis]
        if not 1 <= self.top_k <= count:
            raise ValueError(f"top_k must be from 1 to {count}, got {self.top_k}")
        if self.axis is not None:
            return replace_axis(input_shape, self.axis, self.top_k)
        trailing_axes = (1,) * (len(input_shape) - 3)
        return (input_shape[0], 2 if self.returns_values else 1, self.top_k, *trailing_axes)

    def updateOutput(self, input: Array) -> Array:
        xp = namespace(input)
        shape = self.infer_shape(input.shape)
        if self.axis is None:
            rows = input.reshape(len(input), -1)
        else:
            rows = xp.moveaxis(input, self.axis, -1)
        order = xp.argsort(rows, axis=-1, kind="stable")[..., ::-1][..., : self.top_k]
        results = [order.astype(rows.dtype)]
        if self.returns_values:
            results.append(xp.take_along_axis(rows, order, -1))
        if self.axis is None:
            self.output = xp.stack(results, 1).reshape(shape)
        else:
            self.output = xp.moveaxis(results[-1], -1, self.axis)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = kernels.zeros_like(input)
        return self.gradInput


@register("ArgMax")
def build_argmax(layer: Layer) -> BuildResult:
    options = layer.spec.argmax_param
    axis = layer.axis(options.axis) if options.HasField("axis") else None
    module = ArgMax(options.top_k, options.out_max_val, axis)
    return module, [module.infer_shape(layer.shape or (1,))]


@register("BatchReindex", bottoms=2)
def build_batch_reindex(layer: Layer) -> BuildResult:
    shape, index_shape = layer.shapes
    if len(index_shape) != 1:
        raise ValueError(f"the second bottom must be a vector of indices, got {index_shape}")
    return nn.Index(0), [(*index_shape, *shape[1:])]


@register("Filter", bottoms=(2, UNLIMITED), tops=(1, UNLIMITED))
def build_filter(layer: Layer) -> BuildResult:
    top_shapes = layer.shapes[:-1]
    if len(layer.spec.top) != len(top_shapes):
        raise ValueError(
            f"expected {len(top_shapes)} tops, one for each bottom except the selector, "
            f"got {len(layer.spec.top)}"
        )
    return Filter(), top_shapes
