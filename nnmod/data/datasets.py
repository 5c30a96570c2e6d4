"""The dataset protocol, in-memory datasets, and validation of batches and indices."""

from collections.abc import Callable, Sized
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from optim.array_like import convert_array_like, is_array_like
from optim.validation import prefix_errors, require_integer

from ..trees import ArrayTree, is_table, iter_leaves, map_arrays

type Batch = tuple[ArrayTree, ArrayTree | None]
type TreeLike = ArrayTree | ArrayLike

_MAX_REPORTED_SHAPES = 4


class Dataset(Protocol):
    """`len()` samples, of which `getBatch(indices)` returns `(inputs, targets)`.

    Each of the two is an array with one row per index, or a list of such arrays. A dataset may
    also have `setEpoch(epoch)`, which `batches` calls before each epoch, and `readAhead`, the
    preferred number of samples per `getBatch` call.
    """

    def __len__(self) -> int: ...

    def getBatch(self, indices: np.ndarray, /) -> Batch: ...


class ArrayDataset:
    """Sample i is (inputs[i], targets[i]). Either may be a list of arrays; arrays are not copied.

    A DataFrame or Series is converted to an array, so its rows are selected by position.
    """

    def __init__(self, inputs: TreeLike, targets: TreeLike | None = None) -> None:
        with prefix_errors("ArrayDataset: "):
            self.inputs, self.targets = convert_batch(inputs, targets)

    def __len__(self) -> int:
        return len(next(iter_leaves(self.inputs)))

    def __repr__(self) -> str:
        inputs, targets = (
            ", ".join(f"{array.dtype} {array.shape}" for array in iter_leaves(tree)) or "none"
            for tree in (self.inputs, self.targets)
        )
        return format_dataset(self, f"with inputs {inputs} and targets {targets}")

    def getBatch(self, indices: ArrayLike) -> Batch:
        return select_rows((self.inputs, self.targets), validate_indices(indices, len(self)))


class FunctionDataset:
    """`length` samples, of which `function(indices)` returns `(inputs, targets)`."""

    def __init__(self, function: Callable[[np.ndarray], Batch], length: int) -> None:
        self.function = function
        self.length = require_integer("length", length, minimum=0)

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return format_dataset(self, f"from {getattr(self.function, '__name__', 'a function')}")

    def getBatch(self, indices: ArrayLike) -> Batch:
        return self.function(validate_indices(indices, self.length))


def format_dataset(dataset: Sized, details: str) -> str:
    """The printed form of a dataset. No samples are read."""
    return f"<{type(dataset).__name__} of {len(dataset)} samples {details}>"


def set_epoch(dataset: Dataset, epoch: int) -> None:
    """Call the optional `setEpoch` method."""
    if hasattr(dataset, "setEpoch"):
        dataset.setEpoch(epoch)


def require_samples(dataset: Dataset) -> int:
    """The length of `dataset`, which must be positive."""
    if not len(dataset):
        raise ValueError(f"the dataset has no samples: len({type(dataset).__name__}) is 0")
    return len(dataset)


def read_batch(dataset: Dataset, indices: np.ndarray) -> Batch:
    """`dataset.getBatch(indices)`, converted and validated because it may be user-defined."""
    method_name = f"{type(dataset).__name__}.getBatch"
    result = dataset.getBatch(indices)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{method_name} must return (inputs, targets), got {type(result).__name__}")
    with prefix_errors(f"{method_name}: "):
        batch = convert_batch(*result)
    sample_count = len(next(iter_leaves(batch)))
    if sample_count != len(indices):
        raise ValueError(
            f"{method_name} returned {sample_count} samples for {len(indices)} indices; "
            "the first axis must be the sample axis"
        )
    return batch


def select_rows(batch: Batch, rows: np.ndarray | slice) -> Batch:
    inputs, targets = map_arrays(lambda array: array[rows], batch)
    return inputs, targets


def validate_indices(indices: ArrayLike, length: int) -> np.ndarray:
    """`indices` as an int64 vector with values in range(length)."""
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be a list of integers, got {rows.dtype} of shape {rows.shape}; "
            "pass [i] for one sample, and np.flatnonzero(mask) for a mask"
        )
    if rows.size and (rows.min() < 0 or rows.max() >= length):
        index = rows[(rows < 0) | (rows >= length)][0]
        raise IndexError(f"index {index} is outside a dataset of {length} samples, counted from 0")
    return rows.astype(np.int64, copy=False)


def convert_batch(inputs: object, targets: object) -> Batch:
    """Convert both to array trees, and require the same number of samples in every array."""
    input_tree = _convert_tree(inputs, "inputs")
    target_tree = _convert_tree(targets, "targets")
    if input_tree is None:
        raise ValueError("inputs must be an array or a list of arrays, got None")
    batch = input_tree, target_tree
    if len({len(array) for array in iter_leaves(batch)}) == 1:
        return batch
    shapes = [[str(array.shape) for array in iter_leaves(tree)] for tree in batch]
    input_shapes, target_shapes = (
        ", ".join(tree_shapes[:_MAX_REPORTED_SHAPES]) or "none" for tree_shapes in shapes
    )
    hint = "the first axis must be the sample axis"
    if max(map(len, shapes)) > 1:
        hint += ", and a list of arrays is a table: join single samples with np.stack"
    raise ValueError(
        f"the numbers of samples differ between inputs {input_shapes} "
        f"and targets {target_shapes}; {hint}"
    )


def _convert_tree(value: object, name: str) -> ArrayTree | None:
    """A list that contains arrays stays a list; any other value becomes one numeric array."""
    if value is None:
        return None
    if is_table(value) and contains_arrays(value):
        return [_convert_tree(item, name) for item in value]
    try:
        array = convert_array_like(value)
    except ValueError as error:
        raise ValueError(f"{name} must have samples of one shape ({error})") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, got dtype {array.dtype}; convert them first")
    if array.ndim == 0:
        raise ValueError(f"{name} must have a sample axis, got the scalar {array}")
    return array


def contains_arrays(value: object) -> bool:
    return any(map(is_array_like, iter_leaves(value)))
