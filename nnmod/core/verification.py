"""Checking a user's claim that a class is `replayable`, before a graph relies on it.

Two copies run side by side, one replayed and one eager: first on the data that is traced, then on
other data and other parameters. A value that the trace took for a constant shows as a difference.
"""

import random
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.runtime import Array, UntraceableError, portable, to_host
from optim.runtime.context import TRACER, run_with

from ..kernels.random import getRNGState, preserve_rng_state, setRNGState
from ..trees import ArrayTree, get_shapes, iter_leaves, map_arrays
from .attributes import collect_arrays
from .axes import get_axis_roles, run_with_axis_roles
from .component import Component
from .devices import get_device, to_device

if TYPE_CHECKING:
    from .criterion import KernelCriterion
    from .module import Module

type _Trial = Callable[[Any, ArrayTree], object]

# Signed data reaches both sides of a branch. Data in (0, 1) suits a logarithm or a probability.
_DATA_RANGES = (-2.0, 2.0), (0.05, 0.95)


def verify_module(module: Module, input: ArrayTree) -> None:
    """Raise `UntraceableError` unless replays match eager runs on inputs like `input`."""
    roles = get_axis_roles(input)

    def run_passes(duplicate: Module, data: ArrayTree) -> object:
        duplicate.zeroGradParameters()
        output = run_with_axis_roles(data, roles, duplicate.forward, data)
        try:
            return [output, duplicate.backward(data, output)]
        except NotImplementedError:  # it is meant for inference only
            return [output]

    _verify_component(module, input, run_passes, holds_indices=module.integers == "index")


def verify_criterion(criterion: KernelCriterion, input: ArrayTree, target: object) -> None:
    def run_passes(duplicate: KernelCriterion, data: ArrayTree) -> object:
        return [duplicate.forward(data, target), duplicate.backward(data, target)]

    _verify_component(criterion, input, run_passes, holds_indices=False)


def _verify_component(
    component: Component, like: ArrayTree, run_trial: _Trial, holds_indices: bool
) -> None:
    generator_states = np.random.get_state(), random.getstate()
    try:
        with preserve_rng_state(), np.errstate(all="ignore"):
            arguments = component, like, run_trial, holds_indices
            matches = run_with(TRACER, None, _compare_with_eager, *arguments)
    finally:
        np.random.set_state(generator_states[0])
        random.setstate(generator_states[1])
    if matches is False:
        component._replay_verdict = False
        component._invalidate_caches()
        warnings.warn(
            f"{type(component).__name__} declares replayable = True, but a replay differs from an "
            "eager run, so it runs in Python; compute only with formulas and nnmod.kernels",
            RuntimeWarning,
            stacklevel=2,
        )
    if not matches:
        raise UntraceableError(f"{type(component).__name__} could not be verified")


def _compare_with_eager(
    component: Component, like: ArrayTree, run_trial: _Trial, holds_indices: bool
) -> bool | None:
    """Whether the two agree, or None if the component accepts none of the generated data."""
    verdict = None
    generator = np.random.default_rng(0)
    for low, high in _DATA_RANGES:

        def draw_array(array: Array, low: float = low, high: float = high) -> Array:
            is_integral = holds_indices or array.dtype.kind != "f"
            shape = array.shape
            values = (
                generator.integers(0, 2, shape)
                if is_integral
                else generator.uniform(low, high, shape)
            )
            return to_device(np.asarray(values, array.dtype), get_device(array))

        try:
            replayed, eager = component.clone(), component.clone()
            replayed._replay_verdict = True
            for _ in range(2):
                data = map_arrays(draw_array, like)
                state = getRNGState()
                actual = _collect_results(replayed, run_trial(replayed, data))
                setRNGState({**getRNGState(), "kernels": state["kernels"]})
                with portable():
                    expected = _collect_results(eager, run_trial(eager, data))
                if not _are_close(actual, expected):
                    return False
                for duplicate in (replayed, eager):
                    _perturb_parameters(duplicate)
            verdict = True
        except Exception:  # a real call will report it, if it does not come from the generated data
            continue
    return verdict


def _collect_results(component: Component, results: object) -> list[np.ndarray]:
    arrays = collect_arrays(component._collect_descendants())
    return [np.array(to_host(leaf), np.float64) for leaf in iter_leaves([results, arrays])]


def _perturb_parameters(component: Any) -> None:
    weights = (component.parameters() or [[]])[0] if hasattr(component, "parameters") else []
    for weight in weights:
        weight *= 0.75
        weight += 0.125


def _are_close(actual: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    if get_shapes(actual) != get_shapes(expected):
        return False
    for a, b in zip(actual, expected, strict=True):
        magnitude = np.abs(b[np.isfinite(b)]).max(initial=0)
        if not np.allclose(a, b, rtol=1e-3, atol=1e-4 * magnitude, equal_nan=True):
            return False
    return True
