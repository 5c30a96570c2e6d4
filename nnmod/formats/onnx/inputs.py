"""Turns `inputShape` into the example inputs from which the exporter infers shapes.

A free axis has a different size in each example, and so has every size that depends on it.
"""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from optim.runtime import Array, is_array, to_host

from ...core.module import Module
from ...layers import PositionalEmbedding
from ...trees import is_table
from .graph import Tensor, TensorTree
from .names import get_input_names

type InputShape = Array | Sequence[int | None] | Sequence[InputShape]
type SizePair = tuple[int, int]

# Not 1, at which View and Squeeze drop the batch axis. With other free axes, the smaller batch has
# the larger images, which saves time and keeps the batch's sizes distinct from all others.
_BATCH_SIZES = (2, 4)
_BATCH_SIZES_WITH_FREE_AXES = (3, 2)

# The sizes of the first, second, ... free axis, in the order in which they are tried. A network may
# need a minimum size, or a multiple of its total stride.
_SEQUENCE_SIZES = [[(64, 160)], [(1024, 3072)]]
_IMAGE_SIZES = [[(64, 160), (96, 224)], [(256, 384), (256, 448)], [(256, 512), (256, 768)]]
_VOLUME_SIZES = [[(16, 48), (32, 64), (16, 80)], [(64, 128), (64, 96), (64, 160)]]


@dataclass(frozen=True)
class _Specification:
    """One input. `example` has size 1 along each axis in `free_axes`."""

    example: np.ndarray
    free_axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class ExampleInputs:
    """The inputs for one attempt. `batch_sizes` is empty if there is no dynamic batch axis."""

    tree: TensorTree
    batch_sizes: tuple[int, ...]
    has_free_axes: bool  # other than the batch axis


def iter_example_inputs(
    model: Module, inputShape: InputShape, dynamic_batch: bool
) -> Iterator[ExampleInputs]:
    """The alternative inputs to try, until the model accepts one of them."""
    specifications: list[_Specification] = []
    layout = _parse_shape(inputShape, specifications)
    names = get_input_names(model, len(specifications))
    free_axes = [
        [axis for axis in specification.free_axes if axis or not dynamic_batch]
        for specification in specifications
    ]
    free_count = max(map(len, free_axes))
    batch_sizes = _BATCH_SIZES_WITH_FREE_AXES if free_count else _BATCH_SIZES
    for sizes in _get_candidate_sizes(model, free_count):
        tensors = []
        for name, specification, axes in zip(names, specifications, free_axes, strict=True):
            pairs = {axis: sizes[index % len(sizes)] for index, axis in enumerate(axes)}
            if dynamic_batch and _has_batch_axis(specification, specifications[0]):
                pairs[0] = batch_sizes
            example_count = 2 if dynamic_batch or free_count else 1
            examples = (_resize_axes(specification.example, pairs, i) for i in range(example_count))
            tensors.append(Tensor.create(name, *examples))
        tree = _arrange_tensors(layout, tensors)
        yield ExampleInputs(tree, batch_sizes if dynamic_batch else (), free_count > 0)


def _get_candidate_sizes(model: Module, free_count: int) -> list[list[SizePair]]:
    if not free_count:
        return [[]]
    if free_count > 1:
        return _IMAGE_SIZES if free_count == 2 else _VOLUME_SIZES
    embeddings = [m for m in model.listModules() if isinstance(m, PositionalEmbedding)]
    limit = min((m.maxLength for m in embeddings if m.maxLength), default=0)
    # Short examples come last, as a strided layer could reduce both to the same length.
    return [*_SEQUENCE_SIZES, [(limit // 2, limit)]] if limit > 1 else _SEQUENCE_SIZES


type _Layout = int | list[_Layout]


def _parse_shape(shape: object, specifications: list[_Specification]) -> _Layout:
    """Append each input to `specifications`, and return their indices in the table's structure."""
    if is_array(shape):
        example = to_host(shape)
        is_float = example.dtype.kind == "f"
        specifications.append(_Specification(example.astype(np.float32) if is_float else example))
    elif is_table(shape) and shape and all(is_table(entry) or is_array(entry) for entry in shape):
        return [_parse_shape(entry, specifications) for entry in shape]
    elif is_table(shape) and shape and all(map(_is_valid_size, shape)):
        # 1 is also a valid index and sequence length.
        example = np.broadcast_to(np.float32(1), [size or 1 for size in shape])
        free_axes = tuple(axis for axis, size in enumerate(shape) if size is None)
        specifications.append(_Specification(example, free_axes))
    else:
        raise ValueError(
            "inputShape must be positive sizes such as (1, 3, 224, 224), with None for a free "
            f"axis, an example array, or a list of these; got {shape!r}"
        )
    return len(specifications) - 1


def _is_valid_size(size: object) -> bool:
    return size is None or (isinstance(size, numbers.Integral) and int(size) > 0)


def _has_batch_axis(specification: _Specification, first: _Specification) -> bool:
    """The batch axis is axis 0 of the first input, and of every input where that has its length."""
    shape = specification.example.shape
    return 0 in specification.free_axes or (bool(shape) and shape[:1] == first.example.shape[:1])


def _resize_axes(array: np.ndarray, pairs: dict[int, SizePair], example_index: int) -> np.ndarray:
    """A copy of `array`, repeated cyclically to the example's size along each axis in `pairs`."""
    for axis, sizes in pairs.items():
        array = array.take(np.arange(sizes[example_index]), axis, mode="wrap")
    return array.copy()


def _arrange_tensors(layout: _Layout, tensors: list[Tensor]) -> TensorTree:
    if isinstance(layout, int):
        return tensors[layout]
    return [_arrange_tensors(entry, tensors) for entry in layout]
