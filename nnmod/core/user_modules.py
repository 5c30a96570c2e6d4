"""Calling the methods of a user's module, and checking what they return."""

import inspect
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from optim.runtime import namespace

from ..trees import ArrayTree, get_shapes, iter_leaves, map_arrays
from .arrays import convert_arrays, copy_tree
from .component import EMPTY_ARRAY, is_user_defined
from .devices import get_device
from .lua import has_parameters, takes_scale
from .multipliers import get_frozen_names, get_named_parameters

if TYPE_CHECKING:
    from .call import Call
    from .module import Module

THREE_METHODS_ADVICE = (
    "there is no autograd: write updateOutput(input), updateGradInput(input, gradOutput) and, "
    "if it has parameters, accGradParameters(input, gradOutput, scale); "
    "or subclass nn.AutoModule and write only computeOutput(input); or build it from containers"
)
_ACCUMULATING_NAMES = frozenset({"accGradParameters", "backward", "backwardUpdate"})


def get_float_dtype(module: Module, tree: object) -> DTypeLike:
    """The dtype that the module was cast to, or else that of the first float array in `tree`."""
    floats = (leaf.dtype for leaf in iter_leaves(tree) if leaf.dtype.kind == "f")
    return module._dtype or next(floats, np.dtype(np.float32))


def run_user_forward(module: Module, input: ArrayTree, uses_overrides: bool) -> ArrayTree:
    attributes = vars(module)
    was_running = module._is_running
    try:
        attributes["_is_running"] = not module._is_traceable()
        output = (module.forward if uses_overrides else module.updateOutput)(input)
    finally:
        attributes["_is_running"] = was_running
    attributes["_call_count"] = module._call_count + 1
    output = module.output if output is None else output
    if output is None or output is EMPTY_ARRAY:
        raise TypeError("updateOutput must return an array or a list of arrays")
    return _convert_result(module, output, input)


def run_user_backward(
    call: Call, gradOutput: ArrayTree, scale: float | None, needed: bool
) -> ArrayTree | None:
    module = call.module
    if module._call_count != call.serial_number and not module._is_traceable():
        raise RuntimeError(
            "this module ran forward again since, and may have overwritten what backward "
            "needs; for each use, add clone('weight', 'bias', 'gradWeight', 'gradBias')"
        )
    if call.uses_overrides and not is_user_defined(module.backward):
        _require_matching_backward(call)
    if scale is not None:
        module._get_own_parameters()  # creates missing gradient arrays
    attributes = vars(module)
    were_set = module._is_running, module._is_in_backward
    try:
        attributes["_is_running"] = not module._is_traceable()
        attributes["_is_in_backward"] = True
        return _call_backward_methods(call, copy_tree(gradOutput), scale, needed)
    finally:
        attributes["_is_running"], attributes["_is_in_backward"] = were_set


def _call_backward_methods(
    call: Call, gradOutput: ArrayTree, scale: float | None, needed: bool
) -> ArrayTree | None:
    module, input = call.module, call.input
    if call.uses_overrides and scale is not None:
        scales = [scale] if scale != 1 or takes_scale(module.backward) else []
        gradInput = module.backward(input, gradOutput, *scales)
        return _validate_gradInput(module, gradInput, input) if needed else None
    gradInput = None
    if needed:
        gradInput = _validate_gradInput(module, module.updateGradInput(input, gradOutput), input)
    elif _may_prepare_gradients(module):
        module.updateGradInput(input, gradOutput)
    if scale is None:
        return gradInput
    if not module._accumulates_gradients():
        _require_no_trainable_parameters(module)
    elif takes_scale(module.accGradParameters):
        module.accGradParameters(input, gradOutput, scale)
    else:
        module.accGradParameters(input, map_arrays(lambda g: g * scale, gradOutput))
    return gradInput


def _may_prepare_gradients(module: Module) -> bool:
    """Whether a user's updateGradInput may compute something that accGradParameters reads."""
    if module._skips_gradInput or not is_user_defined(module.updateGradInput):
        return False
    return has_parameters(module)


def _require_matching_backward(call: Call) -> None:
    """An overridden `forward` must not change the result that the inherited `backward` assumes."""
    actual, expected = call.output, call.module.output
    is_unchanged = get_shapes(actual) == get_shapes(expected) and all(
        namespace(a).array_equal(a, b, equal_nan=True)
        for a, b in zip(iter_leaves(actual), iter_leaves(expected), strict=True)
    )
    if not is_unchanged:
        raise NotImplementedError(
            f"its forward computes something that has no gradient, as {THREE_METHODS_ADVICE}"
        )


def _require_no_trainable_parameters(module: Module) -> None:
    """Raise if a module without accGradParameters has a parameter that would never learn."""
    names = [
        name
        for descendant in module.listModules()
        for name in get_named_parameters(descendant)
        if name not in get_frozen_names(descendant)
    ]
    if names and not _mentions_gradients(module):
        raise NotImplementedError(
            f"it has the parameter {names[0]!r}, but nothing computes its gradient; write "
            "accGradParameters(input, gradOutput, scale), or call nn.freeze if it should not learn"
        )


def _mentions_gradients(module: Module) -> bool:
    """Whether its methods may accumulate elsewhere, as Torch7 code does in updateGradInput."""
    namespaces = [vars(module), *map(vars, filter(is_user_defined, type(module).__mro__))]
    return any(
        name in _ACCUMULATING_NAMES or (name.startswith("grad") and name != "gradInput")
        for attributes in namespaces
        for method_name, method in attributes.items()
        if method_name != "__init__" and inspect.isfunction(method)
        for name in method.__code__.co_names
    )


def _validate_gradInput(module: Module, gradInput: ArrayTree | None, input: ArrayTree) -> ArrayTree:
    """What the module returned as the input's gradient, or else stored in `gradInput`."""
    result = module.gradInput if gradInput is None else gradInput
    if get_shapes(result) != get_shapes(input):
        raise ValueError(
            f"updateGradInput returned shape {get_shapes(result)} "
            f"for an input of {get_shapes(input)}"
        )
    return _convert_result(module, result, input)


def _convert_result(module: Module, result: ArrayTree, input: ArrayTree) -> ArrayTree:
    """A result in the model's dtype, as NumPy promotes to float64 in many ways."""
    if type(result) is type(input) is np.ndarray and result.dtype == input.dtype:
        return result
    device = get_device(next(iter_leaves(input), None))
    return convert_arrays(result, get_float_dtype(module, input), device, keep_integers=True)
