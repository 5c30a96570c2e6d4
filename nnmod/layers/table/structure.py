"""Layers that rearrange tables, or convert between an array and a table."""

from collections.abc import Sequence

from optim.runtime import Array, invalidate_trace

from ... import kernels
from ...core.arrays import convert_arrays, zeros_like
from ...core.checks import expect_array, expect_table, validate_axis, validate_integer
from ...core.devices import get_device
from ...core.module import Module
from ...trees import ArrayTree, Table, iter_leaves, map_arrays
from ..axes import insert_unit_axis, select_along_axis, validate_optional_integer
from .arithmetic import sum_in_groups

__all__ = [
    "FlattenTable",
    "JoinTable",
    "NarrowTable",
    "SelectTable",
    "SplitTable",
    "ZipTable",
    "ZipTableOneToMany",
]


def unify_dtypes(parts: Sequence[Array]) -> list[Array]:
    """`parts` in one dtype. If they differ, it is their first float dtype, or else int64."""
    for part in parts:
        expect_array(part)
    if not parts:
        raise ValueError("there are no arrays to concatenate; add a module")
    if all(part.dtype == parts[0].dtype for part in parts):
        return list(parts)
    invalidate_trace()
    dtype = next((part.dtype for part in parts if part.dtype.kind == "f"), "int64")
    return list(convert_arrays(list(parts), dtype, get_device(parts[0])))


def split_like(joined: Array, parts: Sequence[Array], axis: int) -> list[Array]:
    """Consecutive views of `joined` along `axis`, with the sizes that `parts` have on that axis."""
    views = []
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        views.append(select_along_axis(joined, axis, slice(start, stop)))
        start = stop
    return views


def stack_arrays(arrays: Sequence[Array], axis: int) -> Array:
    return kernels.concatenate([insert_unit_axis(array, axis) for array in arrays], axis)


class TableStructureModule(Module):
    """The base of layers that pass on their input's elements unchanged."""

    takes = "table"
    integers = "pass"


class TableAxisModule(TableStructureModule):
    """The base of layers that convert between a table and one axis of an array."""

    nInputDims: int | None = None

    def __init__(self, dimension: int, nInputDims: int | None = None) -> None:
        self.dimension = validate_integer(self, "dimension", dimension, None)
        self.nInputDims = validate_optional_integer(self, "nInputDims", nInputDims)

    def _get_axis(self, array: Array) -> int:
        return validate_axis(self.dimension, array.ndim, self.nInputDims)


class JoinTable(TableAxisModule):
    """y = np.concatenate(x, dimension), for a list of arrays.

    If a sample has `nInputDims` axes and x[0] has more, `dimension` counts after the batch axes.
    """

    replayable = True

    def updateOutput(self, input: list[Array]) -> Array:
        self.output = kernels.concatenate(unify_dtypes(input), self._get_axis(input[0]))
        return self.output

    def updateGradInput(self, input: list[Array], gradOutput: Array) -> list[Array]:
        self.gradInput = split_like(gradOutput, input, self._get_axis(input[0]))
        return self.gradInput


class SplitTable(TableAxisModule):
    """The list of an array's slices along axis `dimension`, each without that axis.

    If a sample has `nInputDims` axes and x has more, `dimension` counts after the batch axes.
    """

    takes = "array"  # type: ignore[assignment]
    replayable = True

    def updateOutput(self, input: Array) -> list[Array]:
        axis = self._get_axis(input)
        self.output = [select_along_axis(input, axis, i) for i in range(input.shape[axis])]
        return self.output

    def updateGradInput(self, input: Array, gradOutput: list[Array]) -> Array:
        axis = self._get_axis(input)
        self.gradInput = stack_arrays(gradOutput, axis) if gradOutput else zeros_like(input)
        return self.gradInput


def _validate_range(table: Table, offset: int, length: int) -> slice:
    start = offset + len(table) if offset < 0 else offset
    if start < 0 or start + length > len(table):
        requested = f"entry {offset}" if length == 1 else f"{length} entries from index {offset} on"
        raise ValueError(f"a list of {len(table)}, counted from 0, has no {requested}")
    return slice(start, start + length)


def _pad_with_zeros(table: Table, selection: slice, gradients: Table) -> Table:
    """The gradient of `table`, from that of `table[selection]`."""
    before = zeros_like(table[: selection.start])
    after = zeros_like(table[selection.stop :])
    return [*before, *gradients, *after]


class SelectTable(TableStructureModule):
    """y = x[index], for a list. A negative index counts from the end."""

    replayable = True

    def __init__(self, index: int) -> None:
        self.index = validate_integer(self, "index", index, None)

    def updateOutput(self, input: Table) -> ArrayTree:
        self.output = input[_validate_range(input, self.index, 1).start]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: ArrayTree) -> Table:
        self.gradInput = _pad_with_zeros(input, _validate_range(input, self.index, 1), [gradOutput])
        return self.gradInput

    def _format_details(self) -> str:
        return f"({self.index})"


class NarrowTable(TableStructureModule):
    """The list of `length` entries from x[offset] on. A negative offset counts from the end."""

    replayable = True

    def __init__(self, offset: int, length: int = 1) -> None:
        self.offset = validate_integer(self, "offset", offset, None)
        self.length = validate_integer(self, "length", length)

    def updateOutput(self, input: Table) -> Table:
        self.output = list(input[_validate_range(input, self.offset, self.length)])
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Table) -> Table:
        selection = _validate_range(input, self.offset, self.length)
        self.gradInput = _pad_with_zeros(input, selection, gradOutput)
        return self.gradInput


class FlattenTable(TableStructureModule):
    """The arrays of a nested list as one list, in order: [a, [b, [c]]] gives [a, b, c]."""

    replayable = True

    def updateOutput(self, input: Table) -> list[Array]:
        self.output = list(iter_leaves(input))
        return self.output

    def updateGradInput(self, input: Table, gradOutput: list[Array]) -> Table:
        gradients = iter(gradOutput)
        self.gradInput = map_arrays(lambda _: next(gradients), input)
        return self.gradInput


def _transpose_table(rows: Table) -> list[list[ArrayTree]]:
    return [list(column) for column in zip(*rows, strict=True)]


class ZipTable(TableStructureModule):
    """From [[a0, a1, ...], [b0, b1, ...], ...] to [[a0, b0, ...], [a1, b1, ...], ...]."""

    replayable = True

    def updateOutput(self, input: Table) -> Table:
        expect_table(input[0])
        for row in input:
            expect_table(row, len(input[0]))
        self.output = _transpose_table(input)
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Table) -> Table:
        self.gradInput = _transpose_table(gradOutput)
        return self.gradInput


class ZipTableOneToMany(TableStructureModule):
    """From [a, [b0, b1, ...]] to [[a, b0], [a, b1], ...]."""

    replayable = True

    def updateOutput(self, input: Table) -> Table:
        expect_table(input, 2)
        expect_table(input[1])
        self.output = [[input[0], entry] for entry in input[1]]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Table) -> Table:
        shared_terms, entry_gradients = _transpose_table(gradOutput)
        self.gradInput = [sum_in_groups(shared_terms), entry_gradients]
        return self.gradInput
