"""The time that each layer takes."""

import functools
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from optim.runtime import on_gpu

from .. import kernels
from ..core.arrays import zeros_like
from ..core.axes import AxisSnapshot, get_axis_roles, run_with_axis_roles
from ..core.cache import get_cache
from ..core.call import Call
from ..core.checks import validate_integer
from ..core.forward import run_backward, run_forward, run_locked
from ..core.hooks import run_with_forward_hook
from ..core.module import Module
from ..core.tracing import call_model, convert_input
from ..kernels.random import preserve_rng_state
from ..trees import ArrayTree, iter_leaves, map_arrays
from .introspection import format_row_name

__all__ = ["profile"]


@dataclass(frozen=True)
class Timing:
    """The seconds that one use of a module takes, its children included."""

    name: str
    depth: int
    forward: float
    backward: float


@dataclass(frozen=True, repr=False)
class Timings:
    """The result of `profile`. The first row is the whole model's. It prints as a table."""

    rows: list[Timing]

    def __repr__(self) -> str:
        names = ["  " * row.depth + row.name for row in self.rows]
        width = max(map(len, ["Layer", *names]))
        total = self.rows[0].forward + self.rows[0].backward
        lines = [f"{'Layer':{width}}  Forward ms  Backward ms  Share"]
        for name, row in zip(names, self.rows, strict=True):
            times = f"{1000 * row.forward:10.3f}  {1000 * row.backward:11.3f}"
            lines.append(f"{name:{width}}  {times}  {(row.forward + row.backward) / total:5.0%}")
        return "\n".join(lines)


@dataclass(frozen=True)
class _ModuleUse:
    module: Module
    depth: int
    input: ArrayTree
    roles: AxisSnapshot


def profile(model: Module, input: ArrayTree, repeats: int = 10) -> Timings:
    """The forward and backward time of the model and of each module in it, for `input`.

    Each module is timed separately, on the input that it gets in the model, and replayed if it can
    be. A time is the median of `repeats`, without compilation. Backward includes the input's
    gradient. A copy runs, in the model's mode, so neither the model nor the random state changes.

        print(nn.profile(model, images))
    """
    if not isinstance(model, Module):
        raise TypeError(f"profile takes a module and its input, got {type(model).__name__}")
    repeats = validate_integer(model, "repeats", repeats)
    clone = model.clone()
    cache = get_cache(clone)
    with preserve_rng_state():
        uses = run_locked(cache, _collect_uses, clone, convert_input(clone, input, cache.metadata))
        return Timings([run_locked(cache, _time_use, use, repeats) for use in uses])


def _collect_uses(model: Module, input: ArrayTree) -> list[_ModuleUse]:
    uses = []
    stack: list[Module] = []

    def record_use(call: Call, run_call: Callable[[], None]) -> None:
        # A module whose own `forward` calls the inherited one is seen twice.
        if stack and stack[-1] is call.module:
            run_call()
            return
        uses.append(
            _ModuleUse(call.module, len(stack), call.argument, get_axis_roles(call.argument))
        )
        stack.append(call.module)
        run_call()
        stack.pop()

    run_with_forward_hook(record_use, call_model, model, input, (), False)
    return uses


def _time_use(use: _ModuleUse, repeats: int) -> Timing:
    module = use.module
    calls: list[Call] = []

    def call_forward() -> None:
        calls[:] = [run_with_axis_roles(use.input, use.roles, Call, module, use.input)]

    call_forward()
    output = calls[0].output
    ones = map_arrays(lambda zeros: kernels.fill(zeros, 1.0), zeros_like(output))
    passes: list[Callable[[], object]] = [call_forward, lambda: calls[0].backward(ones)]
    cache = get_cache(module)
    if cache.metadata.replayable:  # time the graphs alone, without the copies around them
        run_with_axis_roles(use.input, use.roles, run_forward, module, use.input)
        if (forward := cache.latest_forward) is not None:
            run_backward(module, use.input, ones, 1.0)
            passes[0] = functools.partial(forward.compiled.run, None)
            if forward.backward_function is not None:
                for compiled in forward.backward_function.get_compiled_graphs():
                    passes[1] = functools.partial(compiled.run, None)
    forward_time, backward_time = (
        _measure_median(run_pass, output, repeats) for run_pass in passes
    )
    return Timing(
        format_row_name(module, bool(module._get_children())),
        use.depth,
        forward_time,
        backward_time,
    )


def _measure_median(function: Callable[[], object], output: ArrayTree, repeats: int) -> float:
    timestamps = []
    for _ in range(repeats + 1):  # the first call only warms up
        function()
        for array in filter(on_gpu, iter_leaves(output)):
            array.device.synchronize()
        timestamps.append(perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(timestamps))
