"""A table of a model's layers."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

import numpy as np

from optim.runtime import is_array

from .. import layers
from ..autodiff import AutoModule
from ..core.axes import run_batched, run_with_axis_roles
from ..core.call import Call
from ..core.checks import validate_integer
from ..core.metadata import get_metadata
from ..core.module import Module
from ..core.multipliers import get_frozen_names, get_named_parameters
from ..core.tracing import convert_input
from ..core.views import Region, find_regions
from ..kernels.random import preserve_rng_state
from ..layers.attention.inputs import AttentionInput
from ..layers.convolution.standard import Convolution
from ..layers.convolution.transposed import FullConvolution
from ..layers.pooling.fractional import FractionalMaxPooling
from ..layers.recurrent.base import Recurrent
from ..trees import ArrayTree, ShapeTree, get_shapes, is_table, iter_leaves
from .introspection import (
    format_row_name,
    get_unique_modules,
    iter_saved_calls,
    reset_recurrent_states,
)

__all__ = ["summary"]

_MAX_NAME_LENGTH = 60
_RNG_LOCK = threading.RLock()  # held between saving and restoring the random state


@dataclass(frozen=True)
class Row:
    """One use of a module. A container's row excludes what its children's rows count."""

    name: str
    depth: int
    outputShape: ShapeTree
    parameters: int  # 0 if an earlier row has the same parameters
    flops: int
    outputBytes: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summary`. It prints as a table."""

    inputShape: ShapeTree
    rows: list[Row]
    parameters: int
    frozenParameters: int
    parameterBytes: int

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    @property
    def outputBytes(self) -> int:
        return sum(row.outputBytes for row in self.rows)

    def __repr__(self) -> str:
        cells = [
            ["Layer", "Output shape", "Parameters", "FLOPs", "Output bytes"],
            ["input", str(self.inputShape), "", "", ""],
        ]
        for row in self.rows:
            counts = (f"{n:,}" if n else "" for n in (row.parameters, row.flops, row.outputBytes))
            cells.append(["  " * row.depth + row.name, str(row.outputShape), *counts])
        totals = (f"{n:,}" for n in (self.parameters, self.flops, self.outputBytes))
        cells.append(["Total", "", *totals])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, line, "<<>>>", widths)).rstrip() for line in cells]
        separator = "-" * len(lines[0])
        footer = f"The parameters take {self.parameterBytes:,} bytes, and so do their gradients"
        if self.frozenParameters:
            footer += f"; {self.frozenParameters:,} parameters are frozen"
        return "\n".join([lines[0], separator, *lines[1:-1], separator, lines[-1], footer])


def summary(model: Module, inputShape: object) -> Summary:
    """Each layer's output shape, parameters, FLOPs and memory, for one forward pass.

    `inputShape` is the shape that `forward` would get, with or without a batch axis; or an example
    input; or a list of these for a table. FLOPs are two for each multiply-add of the convolutions
    and matrix products; a module of yours counts if it has `flops(input, output)`. A copy runs, in
    evaluation mode, so neither the model nor the random state changes.

        print(nn.summary(model, (1, 3, 32, 32)))
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary takes a module and its input's shape, got {type(model).__name__}")
    replica = _create_replica(model)
    input = convert_input(replica, _create_example(replica, inputShape), get_metadata(replica))
    call = _run_forward(replica, input)
    regions = find_regions(replica.parameters()[0])
    counter = _ParameterCounter(regions)
    frozen = [
        get_named_parameters(module)[name]
        for module in get_unique_modules(replica)
        for name in get_frozen_names(module)
    ]
    return Summary(
        get_shapes(input),
        list(_iter_rows(replica, call, 0, counter)),
        sum(region.size for region in regions),
        sum(region.size for region in find_regions(frozen)),
        sum(region.size * region.arrays[0].itemsize for region in regions),
    )


def _may_write_parameters(module: Module) -> bool:
    renormalizes = isinstance(module, layers.LookupTable) and module.maxNorm is not None
    return renormalizes or not module._builtin


def _create_replica(model: Module) -> Module:
    """A copy in evaluation mode. It shares the parameters if `forward` cannot write to them."""
    may_write = any(map(_may_write_parameters, model.listModules()))
    shared = () if may_write else iter_leaves(model.parameters())
    replica = model._clone({id(array): array for array in shared}).evaluate()
    reset_recurrent_states(replica)
    return replica


def _create_example(model: Module, shape: object) -> ArrayTree:
    if is_array(shape):
        return shape
    sizes = shape if is_table(shape) else [shape]
    if any(is_table(size) or is_array(size) for size in sizes):
        return [_create_example(model, entry) for entry in sizes]
    if not all(isinstance(size, Real) for size in sizes):
        raise TypeError(f"summary: inputShape must be sizes such as (1, 3, 32, 32), got {shape!r}")
    return np.zeros([validate_integer(model, "a size of the input", n) for n in sizes], np.float32)


def _may_draw_in_evaluation(module: Module) -> bool:
    is_stochastic = isinstance(module, layers.Dropout) and module.stochastic_inference
    return is_stochastic or isinstance(module, FractionalMaxPooling) or not module._builtin


def _run_forward(replica: Module, input: ArrayTree) -> Call:
    with contextlib.ExitStack() as stack:
        # Restoring the state needlessly would rewind the draws of other threads.
        if any(map(_may_draw_in_evaluation, replica.listModules())):
            stack.enter_context(_RNG_LOCK)
            stack.enter_context(preserve_rng_state())
        # A first axis of size 1 is a batch, which View and Squeeze must keep.
        if all(array.shape[:1] == (1,) for array in iter_leaves(input)):
            return run_batched(run_with_axis_roles, input, (), Call, replica, input)
        return run_with_axis_roles(input, (), Call, replica, input)


class _ParameterCounter:
    """Attributes each region of parameter memory to the first module that uses it."""

    def __init__(self, regions: list[Region]) -> None:
        self._uncounted_sizes = {index: region.size for index, region in enumerate(regions)}
        self._region_indices = {
            id(array): index for index, region in enumerate(regions) for array in region.arrays
        }

    def count_new_parameters(self, module: Module) -> int:
        arrays = get_named_parameters(module).values()
        indices = (self._region_indices.get(id(array), -1) for array in arrays)
        return sum(self._uncounted_sizes.pop(index, 0) for index in indices)


def _iter_rows(
    module: Module, call: Call | None, depth: int, counter: _ParameterCounter
) -> Iterator[Row]:
    """`call` is None for a module that a user's module ran: only its latest output is known."""
    input = None if call is None else call.input
    output = module.output if call is None else call.output
    calls = list(iter_saved_calls(module._saved if call is None else call.saved))
    called_ids = {id(member) for inner in calls for member in inner.module.listModules()}
    children: list[tuple[Module, Call | None]] = [(inner.module, inner) for inner in calls]
    children += [(child, None) for child in module._get_children() if id(child) not in called_ids]
    if hasattr(module, "flops"):
        flops = module.flops(input, output)
    elif isinstance(module, AutoModule):
        evaluation = module._saved if call is None else call.saved
        flops = 0 if evaluation is None else 2 * evaluation.count_multiply_adds()
    else:
        flops = 2 * _count_multiply_adds(module, input, output)
    yield Row(
        format_row_name(module, bool(children))[:_MAX_NAME_LENGTH],
        depth,
        get_shapes(output),
        counter.count_new_parameters(module),
        int(flops),
        0 if children else sum(array.nbytes for array in iter_leaves(output)),
    )
    for child, inner in children:
        yield from _iter_rows(child, inner, depth + 1, counter)


def _count_multiply_adds(module: Module, input: ArrayTree | None, output: ArrayTree) -> int:
    """The multiply-adds of a built-in layer's convolutions and matrix products."""
    x = next(iter_leaves(input), None)
    output_size = sum(array.size for array in itertools.islice(iter_leaves(output), 1))
    match module:
        case Recurrent():
            return output_size // module.hiddenSize * module.weight.size
        case layers.Linear() | layers.Cosine() | layers.Bilinear():
            return output_size * math.prod(module.weight.shape[1:])
        case FullConvolution():
            return 0 if x is None else x.size // module.nInputPlane * module.weight.size
        case layers.SpatialConvolutionLocal():
            return output_size // (module.nOutputPlane * module.oH * module.oW) * module.weight.size
        case Convolution():
            return output_size // module.nOutputPlane * module.weight.size
        case layers.MultiHeadAttention() if input is not None:
            # The masked half of a causal layer counts too.
            keys = AttentionInput.parse(input, module.embedSize).sequences[-1]
            projections = 2 * (output_size + keys.size) * module.embedSize
            return projections + 2 * output_size * keys.shape[1]
        case layers.MM() if x is not None:
            return output_size * x.shape[-2 if module.transA else -1]
        case layers.MV() if x is not None:
            return output_size * x.shape[-2 if module.trans else -1]
    return 0
