"""Containers whose modules are parallel branches."""

from collections.abc import Sequence
from typing import Self

from optim.runtime import Array

from ... import kernels
from ...core.arrays import zeros_like
from ...core.axes import get_array_roles, set_array_roles
from ...core.call import Call
from ...core.checks import expect_table, validate_axis, validate_integer
from ...core.container import Container
from ...core.module import Module, get_gradient_name
from ...trees import ArrayTree, Table, get_shapes
from ..axes import select_along_axis, track_concatenation
from ..table.arithmetic import sum_in_groups
from ..table.structure import split_like, stack_arrays, unify_dtypes

__all__ = ["Concat", "ConcatTable", "DepthConcat", "MapTable", "Parallel", "ParallelTable"]


class BranchContainer(Container):
    """The base of containers that store one call for each branch in `_saved`."""

    def _get_branch_outputs(self) -> list[Array]:
        return [call.output for call in self._saved]

    def _concatenate_outputs(self, dimension: int) -> Array:
        outputs = self._get_branch_outputs()
        parts = unify_dtypes(outputs)
        axis = validate_axis(dimension, parts[0].ndim)
        result = self._join_parts(parts, axis)
        track_concatenation(outputs, result, axis)
        return result

    def _join_parts(self, parts: list[Array], axis: int) -> Array:
        return kernels.concatenate(parts, axis)

    def _split_parts(self, joined: Array, parts: list[Array], axis: int) -> list[Array]:
        """The views of `joined` that `_join_parts` fills with `parts`."""
        return split_like(joined, parts, axis)

    def _backpropagate_branches(
        self, gradOutputs: Table, scale: float | None, needed: bool
    ) -> list[Array]:
        pairs = zip(self._saved, gradOutputs, strict=True)
        return [call.backward(gradient, scale, needed) for call, gradient in pairs]

    def _format_diagram(self) -> list[str]:
        return self._format_branches()


class ConcatTable(BranchContainer):
    """Gives every module the same input, and returns the list of outputs: y[i] = f_i(x)."""

    replayable = True

    def updateOutput(self, input: ArrayTree) -> Table:
        self._saved = [self.run(index, input) for index in range(len(self))]
        self.output = self._get_branch_outputs()
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: Table, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        gradients = self._backpropagate_branches(gradOutput, scale, needed)
        if not needed:
            return None
        return sum_in_groups(gradients) if gradients else zeros_like(input)


class Concat(BranchContainer):
    """Gives every module the same input, and concatenates their outputs along `dimension`."""

    replayable = True

    def __init__(self, dimension: int, *modules: Module) -> None:
        self.dimension = validate_integer(self, "dimension", dimension, None)
        super().__init__(*modules)

    def updateOutput(self, input: ArrayTree) -> Array:
        self._saved = [self.run(index, input) for index in range(len(self))]
        self.output = self._concatenate_outputs(self.dimension)
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: Array, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        axis = self.dimension % gradOutput.ndim
        parts = self._split_parts(gradOutput, self._get_branch_outputs(), axis)
        gradients = self._backpropagate_branches(parts, scale, needed)
        return sum_in_groups(gradients) if needed else None


class DepthConcat(Concat):
    """Concat for outputs whose other axes differ too: each is centered and padded with zeros.

    If the padding is odd, the extra row or column is at the end.
    """

    def _join_parts(self, parts: list[Array], axis: int) -> Array:
        if len({part.ndim for part in parts}) > 1:
            raise ValueError(f"the outputs must have the same rank, got {get_shapes(parts)}")
        axis_sizes = enumerate(zip(*(part.shape for part in parts), strict=True))
        shape = tuple(sum(sizes) if index == axis else max(sizes) for index, sizes in axis_sizes)
        joined = kernels.empty_like(parts[0], shape)
        if joined.size > sum(part.size for part in parts):
            kernels.fill(joined, 0.0)
        for part, window in zip(parts, self._split_parts(joined, parts, axis), strict=True):
            kernels.copy(part, window)
        return joined

    def _split_parts(self, joined: Array, parts: list[Array], axis: int) -> list[Array]:
        pairs = zip(split_like(joined, parts, axis), parts, strict=True)
        return [_crop_center(padded, part.shape) for padded, part in pairs]


def _crop_center(array: Array, shape: Sequence[int]) -> Array:
    starts = ((outer - size) // 2 for outer, size in zip(array.shape, shape, strict=True))
    return array[tuple(slice(i, i + size) for i, size in zip(starts, shape, strict=True))]


class Parallel(BranchContainer):
    """Gives module i the input's slice i along `inputDimension`, without that axis.

    The outputs are concatenated along their axis `outputDimension`.
    """

    takes = "array"
    replayable = True

    def __init__(self, inputDimension: int, outputDimension: int, *modules: Module) -> None:
        self.inputDimension = validate_integer(self, "inputDimension", inputDimension, None)
        self.outputDimension = validate_integer(self, "outputDimension", outputDimension, None)
        super().__init__(*modules)

    def updateOutput(self, input: Array) -> Array:
        axis = validate_axis(self.inputDimension, input.ndim)
        if input.shape[axis] != len(self):
            raise ValueError(
                f"expected {len(self)} slices along axis {axis}, one per module, got {input.shape}"
            )
        roles = get_array_roles(input)
        roles.reject_batch_axis(axis, remedy="count inputDimension from the end")
        slices = [select_along_axis(input, axis, index) for index in range(len(self))]
        for part in slices:
            set_array_roles(part, roles.remove_axis(axis))
        self._saved = [self.run(index, part) for index, part in enumerate(slices)]
        self.output = self._concatenate_outputs(self.outputDimension)
        return self.output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> Array | None:
        axis = self.outputDimension % gradOutput.ndim
        parts = self._split_parts(gradOutput, self._get_branch_outputs(), axis)
        gradients = self._backpropagate_branches(parts, scale, needed)
        if not needed:
            return None
        return stack_arrays(unify_dtypes(gradients), self.inputDimension % input.ndim)


class ParallelTable(BranchContainer):
    """Gives each module its own entry of a list: y[i] = f_i(x[i])."""

    takes = "table"
    replayable = True

    def _run_branches(self, input: Table) -> list[Call]:
        expect_table(input, len(self))
        return [self.run(index, entry) for index, entry in enumerate(input)]

    def updateOutput(self, input: Table) -> Table:
        if not self.modules:
            raise ValueError("the container has no modules; add one")
        self._saved = self._run_branches(input)
        self.output = self._get_branch_outputs()
        return self.output

    def backpropagate(
        self, input: Table, gradOutput: Table, scale: float | None, needed: bool
    ) -> Table:
        return self._backpropagate_branches(gradOutput, scale, needed)


class MapTable(ParallelTable):
    """Applies one module to every entry of a list: y[i] = f(x[i]).

    If `shared` is False, each position has a copy of the module with parameters of its own. A
    longer list adds copies, and so retires the flat vector: call `resize` before `getParameters`.
    """

    shared = True

    def __init__(self, module: Module | None = None, shared: bool = True) -> None:
        self.shared = bool(shared)
        if module is not None:
            self.add(module)

    @property
    def module(self) -> Module | None:
        return self.modules[0] if self.modules else None

    def add(self, module: Module) -> Self:
        """Set the module, if the constructor did not."""
        if self.modules:
            raise ValueError(
                f"MapTable holds one module, and already has a {type(self.module).__name__}; "
                "wrap several in an nn.Sequential"
            )
        return super().add(module)

    def resize(self, n: int) -> Self:
        """Prepare for lists of `n` entries. A shared module needs no copies."""
        count = validate_integer(self, "n", n)
        count = 1 if self.shared else count
        self.modules = [*self[:count], *(self[0].clone() for _ in range(len(self), count))]
        return self

    def _run_branches(self, input: Table) -> list[Call]:
        if not self.shared and len(input) > len(self):
            self.resize(len(input))
        modules = _replicate_shared(self[0], len(input)) if self.shared else self.modules
        return [
            Call(modules[index], entry, f"{type(self).__name__}[{index}] ")
            for index, entry in enumerate(input)
        ]

    def _format_diagram(self) -> list[str]:
        return [str(module) for module in self[:1]]


def _replicate_shared(module: Module, count: int) -> list[Module]:
    """`count` modules that share the parameters and buffers of `module`.

    A user's module may store only its latest forward pass, so each further use gets a clone.
    """
    members = module.listModules()
    if all(member._builtin for member in members):
        return [module] * count
    names = {name for member in members for name in member.parameterNames}
    names |= set(map(get_gradient_name, names))
    names |= {name for member in members for name in member.bufferNames}
    names |= {"running_mean", "running_var"}  # a user's module need not declare them
    shared = [name for name in names if any(name in vars(member) for member in members)]
    return [module, *(module.clone(*shared) for _ in range(count - 1))]
