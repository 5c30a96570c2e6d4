"""Fully connected layers for sparse samples, which list their nonzero features."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, namespace, to_host
from optim.runtime.context import TRACER

from ... import kernels
from ...core.arrays import as_array, zeros_like
from ...core.checks import expect_array, expect_shape, expect_table, validate_integer
from ...core.joint import JointModule
from ...core.multipliers import get_frozen_names
from ...trees import ArrayTree, Table, get_shapes, is_table, iter_leaves, map_arrays
from ..rows import accumulate_bias_gradient, as_rows, checked_indices, sum_by_index

__all__ = ["IndexLinear", "SparseLinear"]

# The columns that a normalizing IndexLinear stores before its weights.
_MAXIMUM_COLUMN = 0
_INVERSE_COLUMN = 1
_SEEN_COLUMN = 2
_SHIFT_COLUMN = 3
_NORMALIZATION_COLUMN_COUNT = 4


class _Entries(NamedTuple):
    """The nonzero features of all samples of a batch, concatenated."""

    keys: Array
    values: Array
    sample_indices: Array
    weight_rows: Array


def _flatten_tree(tree: ArrayTree) -> Array:
    """All elements of the tree's arrays in one vector."""
    arrays = [kernels.reshape(array, (array.size,)) for array in iter_leaves(tree)]
    if TRACER.get() is None:  # faster for many short samples
        return namespace(arrays[0]).concatenate(arrays)
    return kernels.concatenate(arrays, 0)


def _unflatten_tree(vector: Array, like: ArrayTree) -> ArrayTree:
    """The inverse of `_flatten_tree(like)`."""
    offsets = itertools.accumulate((array.size for array in iter_leaves(like)), initial=0)
    parts = (vector[start:stop] for start, stop in itertools.pairwise(offsets))
    return map_arrays(lambda array: next(parts).reshape(array.shape), like)


class SparseLinearBase(JointModule):
    """The base of layers that compute y = bias + the sum of value * weights[key] over entries."""

    integers = "index"
    weight: Array
    gradWeight: Array
    bias: Array
    gradBias: Array

    def _configure_input_gradient(self, doGradInput: bool) -> None:
        self.doGradInput = doGradInput
        if not doGradInput:
            self.gradInput = None

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.weight.shape[1], self.weight, self.bias)
        self.bias *= 1e-6
        return self

    def _view_rows_by_key(self, weight: Array) -> Array:
        """A view of the weight, or its gradient, with one row for each key."""
        raise NotImplementedError

    def _gather_entries(self, keys: Array, values: Array, sizes: Sequence[int]) -> _Entries:
        """`sizes` has the number of entries of each sample."""
        sample_indices = namespace(keys).asarray(np.repeat(np.arange(len(sizes)), sizes))
        weight_rows = kernels.take_rows(self._view_rows_by_key(self.weight), keys)
        return _Entries(keys, values, sample_indices, weight_rows)

    def _sum_entries(self, entries: _Entries, sample_count: int) -> Array:
        terms = kernels.multiply(entries.weight_rows, entries.values[:, None])
        output = sum_by_index(terms, entries.sample_indices, sample_count)
        kernels.add_scaled(output, self.bias)
        return output

    def _backpropagate_entries(
        self, entries: _Entries, gradOutput: Array, scale: float | None, needs_value_gradient: bool
    ) -> Array | None:
        """Accumulate the parameters' gradients, and return that of the entries' values."""
        grad_samples = as_rows(gradOutput)
        grad = kernels.take_rows(grad_samples, entries.sample_indices)
        if scale is not None:
            terms = kernels.multiply(grad, entries.values[:, None])
            kernels.add_rows(self._view_rows_by_key(self.gradWeight), entries.keys, terms, scale)
            accumulate_bias_gradient(self.gradBias, grad_samples, scale)
        if not needs_value_gradient:
            return None
        return kernels.multiply.sum(grad, entries.weight_rows, axis=1)[:, 0]


class SparseLinear(SparseLinearBase):
    """A fully connected layer whose samples list their nonzero features as rows of (key, value).

        y = weight @ x + bias

    One sample is (K, 2). A batch is (N, K, 2), or a list of samples whose K may differ; `closure`
    takes the first format, so pad with rows of zeros. Keys count from 0 and may repeat. `weight` is
    (outputSize, inputSize). The input's gradient has the input's shape, with zeros for the keys.
    Without `doGradInput`, a model that begins with this layer skips it, and backward returns None.
    """

    def __init__(self, inputSize: int, outputSize: int, doGradInput: bool = False) -> None:
        outputSize = validate_integer(self, "outputSize", outputSize)
        inputSize = validate_integer(self, "inputSize", inputSize)
        self.addParameter("weight", (outputSize, inputSize))
        self.addParameter("bias", (outputSize,))
        self._configure_input_gradient(doGradInput)
        self.reset()

    def _view_rows_by_key(self, weight: Array) -> Array:
        return weight.T

    def _read_sample_sizes(self, input: ArrayTree) -> list[int]:
        """Validate the input, and return the number of entries of each sample."""
        hint = "each row is a key and its value"
        if not is_table(input):
            expect_shape(input, ("K", 2), ("N", "K", 2), hint=hint)
            return [input.shape[-2]] * (1 if input.ndim == 2 else len(input))
        expect_table(input)
        for sample in input:
            expect_array(sample)
            expect_shape(sample, ("K", 2), hint=hint)
        return [len(sample) for sample in input]

    def updateOutput(self, input: ArrayTree) -> Array:
        sizes = self._read_sample_sizes(input)
        keys, values = _flatten_tree(input).reshape(-1, 2).T
        keys = checked_indices(keys, self.weight.shape[1], what="key")
        self._saved = self._gather_entries(keys, kernels.convert_like(values, self.weight), sizes)
        output = self._sum_entries(self._saved, len(sizes))
        is_single = not is_table(input) and input.ndim == 2
        self.output = output[0] if is_single else output
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: Array, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        grad_values = self._backpropagate_entries(self._saved, gradOutput, scale, needed)
        if grad_values is None:
            return None
        grad_pairs = kernels.zeros((len(grad_values), 2), grad_values)
        kernels.copy(grad_values, grad_pairs[:, 1])
        return _unflatten_tree(grad_pairs.reshape(-1), input)


def _compute_running_maxima(keys: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """For each entry, the largest magnitude so far among those with its key. NaN counts as 0."""
    levels, ranks = np.unique(np.fmax(magnitudes, 0), return_inverse=True)
    order = np.argsort(keys, kind="stable")
    # Each key's ranks are offset above those of smaller keys, so one scan handles all keys.
    offset_maxima = np.maximum.accumulate((keys * len(levels) + ranks)[order])
    maxima = np.empty_like(magnitudes)
    maxima[order] = levels[offset_maxima % len(levels)]
    return maxima


@kernels.formula
def _normalize_value(x: Array, maximum: Array, inverse: Array, shift: Array) -> Array:
    return np.where(abs(x) > maximum, np.sign(x), x * inverse) + shift


class IndexLinear(SparseLinearBase):
    """A fully connected layer for sparse samples that are given as [keys, values].

        y = bias + sum of values[k] * weight[keys[k] + keysOffset]

    For one sample both are (K,). For a batch both are (N, K), or lists of vectors whose K may
    differ, or the concatenated entries of all samples as [keys, values, sizes]; `closure` takes the
    first format. `weight` is (inputSize, outputSize). It and `bias` default to zeros.
    Without `doGradInput`, a model that begins with this layer skips the values' gradient.

    With `normalize`, each value is divided by the largest magnitude that its key has had in
    training, clipped to [-1, 1], and given a learned shift. `weight` then has four more leading
    columns: that magnitude, its inverse, whether the key was seen, and the shift. A frozen `weight`
    keeps these too.
    """

    takes = "table"

    def __init__(
        self,
        inputSize: int,
        outputSize: int,
        doGradInput: bool = False,
        keysOffset: int = 0,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        normalize: bool = False,
    ) -> None:
        self.inputSize = validate_integer(self, "inputSize", inputSize)
        self.outputSize = validate_integer(self, "outputSize", outputSize)
        self.offset = validate_integer(self, "keysOffset", keysOffset, None)
        self.normalize = _NORMALIZATION_COLUMN_COUNT if normalize else 0
        self.addParameter("weight", (self.inputSize, self.normalize + self.outputSize))
        self.addParameter("bias", (self.outputSize,))
        if weight is not None:
            self._replace_parameter("weight", as_array(weight))
        if bias is not None:
            self._replace_parameter("bias", as_array(bias))
        self._configure_input_gradient(doGradInput)

    def _replace_parameter(self, name: str, values: Array) -> None:
        current = getattr(self, name)
        if values.shape != current.shape:
            raise ValueError(f"IndexLinear: {name} must be {current.shape}, got {values.shape}")
        setattr(self, name, kernels.convert_like(values, current))

    def reset(self, stdv: float | None = None) -> Self:
        super().reset(stdv)
        self.weight[:, : self.normalize] = 0
        return self

    def _view_rows_by_key(self, weight: Array) -> Array:
        return weight[:, self.normalize :]

    def _read_sample_sizes(self, input: Table) -> list[int]:
        """Validate the input, and return the number of entries of each sample."""
        if len(input) not in (2, 3) or get_shapes(input[0]) != get_shapes(input[1]):
            raise ValueError(
                "expected [keys, values] or [keys, values, sizes], with a value for each key; "
                f"got shapes {get_shapes(input)}"
            )
        keys = input[0]
        if len(input) == 2 and not is_table(keys):
            expect_shape(keys, ("K",), ("N", "K"))
            return [keys.shape[-1]] * (len(keys) if keys.ndim == 2 else 1)
        vectors = keys if len(input) == 2 else [keys, input[2]]
        expect_table(vectors)
        for vector in vectors:
            expect_array(vector)
            expect_shape(vector, ("K",))
        if len(input) == 2:
            return [len(vector) for vector in vectors]
        sizes = checked_indices(to_host(kernels.read_values(input[2])), len(keys) + 1, what="size")
        if sizes.sum() != len(keys):
            raise ValueError(f"the sizes add up to {sizes.sum()}, but there are {len(keys)} keys")
        return sizes.tolist()

    def _normalize_values(self, keys: Array, values: Array) -> tuple[Array, Array]:
        """The normalized values, and their derivatives with respect to `values`."""
        xp = namespace(values)
        magnitudes = abs(kernels.read_values(values))
        maxima = self.weight[keys, _MAXIMUM_COLUMN]
        inverses = self.weight[keys, _INVERSE_COLUMN]
        is_updating = self.train and TRACER.get() is None and "weight" not in get_frozen_names(self)
        if is_updating and keys.size:
            batch_maxima = xp.asarray(_compute_running_maxima(to_host(keys), to_host(magnitudes)))
            has_grown = batch_maxima > maxima
            maxima = xp.where(has_grown, batch_maxima, maxima)
            inverses[has_grown] = 1 / batch_maxima[has_grown]
            # Each key's last entry has its overall maximum.
            unique_keys, reversed_indices = xp.unique(keys[::-1], return_index=True)
            self.weight[unique_keys, _MAXIMUM_COLUMN] = maxima[::-1][reversed_indices]
            self.weight[unique_keys, _INVERSE_COLUMN] = inverses[::-1][reversed_indices]
            self.weight[unique_keys, _SEEN_COLUMN] = 1
        shifts = kernels.take_rows(self.weight[:, _SHIFT_COLUMN, None], keys)[:, 0]
        normalized = _normalize_value(values, maxima, inverses, shifts)
        return normalized, xp.where(magnitudes > maxima, 0, inverses)

    def updateOutput(self, input: Table) -> Array:
        sizes = self._read_sample_sizes(input)
        keys = checked_indices(_flatten_tree(input[0]), self.inputSize, -self.offset, "key")
        keys = keys + self.offset
        values = kernels.convert_like(_flatten_tree(input[1]), self.weight)
        derivatives = None
        if self.normalize:
            values, derivatives = self._normalize_values(keys, values)
        entries = self._gather_entries(keys, values, sizes)
        output = self._sum_entries(entries, len(sizes))
        is_single = len(input) == 2 and not is_table(input[0]) and input[0].ndim == 1
        self._saved = entries, derivatives
        self.output = output[0] if is_single else output
        return self.output

    def backpropagate(
        self, input: Table, gradOutput: Array, scale: float | None, needed: bool
    ) -> Table | None:
        entries, derivatives = self._saved
        grad_values = self._backpropagate_entries(
            entries, gradOutput, scale, needed or bool(self.normalize)
        )
        if grad_values is None:
            return None
        if self.normalize:
            if scale is not None:
                grad_shift = self.gradWeight[:, _SHIFT_COLUMN, None]
                kernels.add_rows(grad_shift, entries.keys, grad_values[:, None], scale)
            grad_values = kernels.multiply(grad_values, derivatives)
        if not needed:
            return None
        return [
            zeros_like(input[0]),
            _unflatten_tree(grad_values, input[1]),
            *zeros_like(input[2:]),
        ]
