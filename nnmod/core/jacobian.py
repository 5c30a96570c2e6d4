"""Checking a module's or a criterion's gradients against finite differences.

    error = nn.Jacobian.testJacobian(MyLayer(), np.random.randn(2, 5))
    assert error < 1e-6

The checks run on a float64 clone on the CPU, with the same random numbers in every pass, and do not
change the module, the input or any random state. Each costs two passes per element.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from optim.array_like import convert_array_like
from optim.runtime import Array, to_host

from ..trees import ArrayTree, iter_leaves, map_arrays
from .criterion import Criterion
from .module import Module
from .multipliers import LEARNING_RATE_ATTRIBUTE, get_frozen_names
from .random_state import snapshot_random_state

__all__ = ["backward", "forward", "testCriterion", "testJacobian", "testJacobianParameters"]


def forward(
    module: Module, input: ArrayTree, parameters: bool = False, perturbation: float = 1e-6
) -> np.ndarray:
    """The Jacobian by central differences: (input or parameter elements, output elements)."""
    with _open_probe(module, input) as probe:
        arrays = [probe.module.getParameters()[0]] if parameters else _get_floats(probe.input)
        return _compute_differences(probe.run_forward, arrays, perturbation)


def backward(module: Module, input: ArrayTree, parameters: bool = False) -> np.ndarray:
    """The same Jacobian, from the module's `backward`."""
    with _open_probe(module, input) as probe:
        gradParameters = probe.module.getParameters()[1]
        gradOutput = map_arrays(lambda array: np.zeros(array.shape), probe.run_forward())
        columns = []
        for elements in (leaf.reshape(-1) for leaf in iter_leaves(gradOutput)):
            for index in range(elements.size):
                probe.run_forward()
                gradParameters[:] = 0
                elements[index] = 1
                gradInput = probe.module.backward(probe.input, gradOutput)
                if parameters:
                    columns.append(gradParameters.copy())
                else:
                    columns.append(_flatten_gradient(gradInput, probe.input))
                elements[index] = 0
        return np.array(columns).T


def testJacobian(module: Module, input: ArrayTree, perturbation: float = 1e-6) -> float:
    """The maximum absolute error of `updateGradInput` at `input`; below 1e-6 if it is correct."""
    error = forward(module, input, False, perturbation) - backward(module, input)
    return float(np.abs(error).max(initial=0))


def testJacobianParameters(module: Module, input: ArrayTree, perturbation: float = 1e-6) -> float:
    """The maximum absolute error of `accGradParameters` at `input`, frozen parameters included."""
    error = forward(module, input, True, perturbation) - backward(module, input, True)
    return float(np.abs(error).max(initial=0))


def testCriterion(
    criterion: Criterion, input: ArrayTree, target: Any = None, perturbation: float = 1e-6
) -> float:
    """The maximum absolute error of a criterion's gradient at `input`."""
    clone = criterion.clone().cpu().double()
    input = _copy_as_float64(input)
    with snapshot_random_state(clone) as restore_random_state:

        def compute_loss() -> float:
            restore_random_state()
            return clone.forward(input, target)

        expected = _compute_differences(compute_loss, _get_floats(input), perturbation)[:, 0]
        compute_loss()
        actual = _flatten_gradient(clone.backward(input, target), input)
    return float(np.abs(expected - actual).max())


@runtime_checkable
class _FreezableStatistics(Protocol):
    """Batch normalization, which uses its running statistics while its parameters are frozen."""

    frozen: bool | None

    def _is_frozen(self) -> bool: ...


class _Probe(NamedTuple):
    """Float64 copies of a module and its input, and a forward pass with fixed random numbers."""

    module: Module
    input: ArrayTree
    run_forward: Callable[[], ArrayTree]


@contextmanager
def _open_probe(module: Module, input: ArrayTree) -> Iterator[_Probe]:
    clone = module.clone().cpu().double()
    layers = clone.listModules()
    input = _copy_as_float64(input, any(layer.integers == "index" for layer in layers))
    for layer in layers:
        _enable_gradients(layer)
    with snapshot_random_state(clone) as restore_random_state:

        def run_forward() -> ArrayTree:
            restore_random_state()
            return clone.forward(input)

        yield _Probe(clone, input, run_forward)


def _enable_gradients(layer: Module) -> None:
    """Make `backward` compute the gradients that it would skip, without changing the output."""
    layer.gradInput = np.empty(0)
    if get_frozen_names(layer):
        if isinstance(layer, _FreezableStatistics):
            layer.frozen = layer._is_frozen()
        setattr(layer, LEARNING_RATE_ATTRIBUTE, {})


def _copy_as_float64(input: ArrayTree, takes_indices: bool = False) -> ArrayTree:
    """Integer arrays may be labels if there are also floats, or if the model takes indices.

    Those keep their dtype; all other arrays become float64.
    """
    arrays = map_arrays(lambda leaf: to_host(convert_array_like(leaf)), input)
    data_kinds = "f" if takes_indices or _get_floats(arrays) else "fiub"

    def copy_array(array: np.ndarray) -> np.ndarray:
        return array.astype(np.float64 if array.dtype.kind in data_kinds else array.dtype, "C")

    return map_arrays(copy_array, arrays)


def _compute_differences(
    compute_output: Callable[[], object], arrays: list[Array], step: float
) -> np.ndarray:
    """The central difference of the output for each element of `arrays`, one per row."""
    rows = []
    for elements in (array.reshape(-1) for array in arrays):
        for index, value in enumerate(elements.copy()):
            elements[index] = value + step
            upper = _flatten_tree(compute_output())
            elements[index] = value - step
            lower = _flatten_tree(compute_output())
            elements[index] = value
            rows.append((upper - lower) / (2 * step))
    return np.array(rows).reshape(len(rows), _flatten_tree(compute_output()).size)


def _get_floats(tree: ArrayTree) -> list[Array]:
    return [leaf for leaf in iter_leaves(tree) if leaf.dtype.kind == "f"]


def _flatten_tree(tree: object) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in iter_leaves(tree)])


def _flatten_gradient(gradient: ArrayTree, input: ArrayTree) -> np.ndarray:
    """The gradients of the float arrays of `input`, as one vector."""
    # CriterionTable returns no gradient for its last input, the target.
    pairs = zip(iter_leaves(gradient), iter_leaves(input), strict=False)
    return _flatten_tree([np.empty(0), *(array for array, x in pairs if x.dtype.kind == "f")])
