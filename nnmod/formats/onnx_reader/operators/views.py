"""Operators that rearrange elements. Most return a view, and keep integers exact."""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from optim.runtime import Array

from .... import kernels
from ....layers.axes import select_along_axis
from .base import Gradients, Operator, register_operator, to_integers, validate_size
from .elementwise import sum_broadcast_axes

# By their number in TensorProto.DataType.
ELEMENT_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    11: "float64",
    12: "uint32",
    13: "uint64",
}


def get_dtype(element_type: int) -> np.dtype:
    if element_type not in ELEMENT_TYPES:
        raise ValueError(
            f"the element type {element_type} is not float32, float64, an integer type or bool"
        )
    return np.dtype(ELEMENT_TYPES[element_type])


def get_element_type(dtype: np.dtype) -> int:
    return next(number for number, name in ELEMENT_TYPES.items() if name == dtype.name)


class Reshaping(Operator):
    """The base of operators that keep the order of the elements."""

    host_inputs = (1,)
    integer_inputs: ClassVar[tuple[int, ...]] = (0,)

    def backpropagate(self, gradient: Array, output: Array, x: Array, *_: Array) -> Gradients:
        return [kernels.reshape(gradient, x.shape)]


@register_operator
class Identity(Reshaping):
    """A value in an array of its own, with the element type that the file declares."""

    def compute(self, x: Array) -> Array:
        return kernels.copy(x, kernels.empty(x.shape, x))


@register_operator
class Cast(Reshaping):
    to: int
    integer_inputs = ()
    needs_truncation = True

    def compute(self, x: Array) -> Array:
        return x

    def infer_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        return get_dtype(self.to)


@register_operator
class Reshape(Reshaping):
    allowzero: int = 0

    def compute(self, x: Array, shape: Array) -> Array:
        sizes = to_integers(shape)
        if not self.allowzero:
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        return kernels.reshape(x, sizes)


@register_operator
class Flatten(Reshaping):
    axis: int = 1

    def compute(self, x: Array) -> Array:
        axis = self.axis if self.axis == x.ndim else normalize_axis_index(self.axis, x.ndim)
        return kernels.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@register_operator
class Squeeze(Reshaping):
    def compute(self, x: Array, axes: Array | None = None) -> Array:
        return x.squeeze(None if axes is None else tuple(to_integers(axes)))


@register_operator
class Unsqueeze(Reshaping):
    def compute(self, x: Array, axes: Array) -> Array:
        return np.expand_dims(x, tuple(to_integers(axes)))


@register_operator
class Transpose(Operator):
    perm: Sequence[int] | None = None
    integer_inputs = (0,)

    def compute(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def backpropagate(self, gradient: Array, output: Array, x: Array) -> Gradients:
        return [gradient.transpose(None if self.perm is None else np.argsort(self.perm).tolist())]


@register_operator
class Expand(Operator):
    host_inputs = (1,)
    integer_inputs = (0,)

    def compute(self, x: Array, shape: Array) -> Array:
        validate_size(output_shape := np.broadcast_shapes(x.shape, tuple(to_integers(shape))))
        return np.broadcast_to(x, output_shape)

    def backpropagate(self, gradient: Array, output: Array, x: Array, shape: Array) -> Gradients:
        return [sum_broadcast_axes(gradient, x.shape)]


@register_operator
class Tile(Operator):
    host_inputs = (1,)
    integer_inputs = (0,)

    def _get_block_shape(self, x: Array, repeats: Array) -> list[int]:
        """Each axis of `x`, preceded by an axis for its repetitions."""
        return list(itertools.chain(*zip(to_integers(repeats), x.shape, strict=True)))

    def compute(self, x: Array, repeats: Array) -> Array:
        validate_size(shape := self._get_block_shape(x, repeats))
        blocks = np.broadcast_to(np.expand_dims(x, tuple(range(0, len(shape), 2))), shape)
        sizes = list(map(math.prod, itertools.batched(shape, 2)))  # noqa: B911
        return kernels.contiguous(blocks).reshape(sizes)

    def backpropagate(self, gradient: Array, output: Array, x: Array, repeats: Array) -> Gradients:
        blocks = kernels.reshape(gradient, self._get_block_shape(x, repeats))
        total = kernels.reduce_sum(blocks, tuple(range(0, blocks.ndim, 2)))
        return [kernels.reshape(total, x.shape)]


@register_operator
class Slice(Operator):
    host_inputs = (1, 2, 3, 4)
    integer_inputs = (0,)

    def compute(
        self,
        x: Array,
        starts: Array,
        ends: Array,
        axes: Array | None = None,
        steps: Array | None = None,
    ) -> Array:
        entries = zip(
            to_integers(starts),
            to_integers(ends),
            range(starts.size) if axes is None else to_integers(axes),
            [1] * starts.size if steps is None else to_integers(steps),
            strict=True,
        )
        for start, end, axis, step in entries:
            axis = normalize_axis_index(axis, x.ndim)
            # Unlike Python, ONNX clamps a start before the first element also for a negative step.
            x = select_along_axis(x, axis, slice(max(start, -x.shape[axis]), end, step))
        return x

    def backpropagate(self, gradient: Array, output: Array, x: Array, *bounds: Array) -> Gradients:
        result = kernels.zeros(x.shape, gradient)
        kernels.copy(gradient, self.compute(result, *bounds))
        return [result]


@register_operator
class Concat(Operator):
    axis: int

    def compute(self, *parts: Array) -> Array:
        validate_size([sum(part.size for part in parts)])
        return kernels.concatenate(parts, self.axis)

    def evaluate(self, *parts: Array) -> Array:
        validate_size([sum(part.size for part in parts)])
        return np.concatenate(parts, self.axis)

    def backpropagate(self, gradient: Array, output: Array, *parts: Array) -> Gradients:
        axis = normalize_axis_index(self.axis, gradient.ndim)
        offsets = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
        return [select_along_axis(gradient, axis, slice(*b)) for b in itertools.pairwise(offsets)]


@register_operator
class Shape(Operator):
    """The shape of a host value. That of a device value comes from a ShapeOf."""

    def compute(self, x: Array) -> Array:
        return np.array(x.shape, np.int64)

    def infer_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        return np.dtype(np.int64)


@register_operator
class Range(Operator):
    host_inputs = (0, 1, 2)

    def compute(self, start: Array, limit: Array, delta: Array) -> Array:
        if delta.item() == 0:
            raise ValueError("delta must not be 0")
        count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
        validate_size([count])
        return start.item() + np.arange(count) * delta.item()

    def backpropagate(self, gradient: Array, output: Array, *bounds: Array) -> Gradients:
        return []
