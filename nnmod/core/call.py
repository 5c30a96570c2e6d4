"""One use of a module within a larger computation."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.runtime import Array, UntraceableError
from optim.runtime.context import TRACER
from optim.validation import prefix_error

from .. import kernels
from ..execution.primitives import Callback
from ..execution.tracer import Tracer
from ..trees import ArrayTree, get_shapes, iter_leaves, map_arrays
from .arrays import convert_arrays, copy_tree
from .axes import (
    AxisSnapshot,
    copy_axis_roles,
    get_axis_roles,
    is_batched,
    propagate_axis_roles,
    run_batched,
    run_with_axis_roles,
    set_axis_roles,
)
from .checks import expect_array, expect_table
from .devices import get_device
from .hooks import ACTIVE_HOOKS
from .multipliers import get_frozen_names, get_named_parameters
from .user_modules import get_float_dtype, run_user_backward, run_user_forward

if TYPE_CHECKING:
    from .module import Module


class Call:
    """Runs `module` forward on `input`, and keeps what its backward pass will need.

    Because the call keeps that, and not the module, one module may be used many times in a pass.
    `error_prefix`, such as "Sequential[2] ", is prepended to the message of an error. A user's own
    `forward` and `backward` are called, unless the call is `inner`: made on behalf of those two.

    During tracing, a module that cannot be traced is recorded as a callback, which makes an
    ordinary call at each replay.
    """

    __slots__ = (
        "argument",
        "callback",
        "error_prefix",
        "input",
        "module",
        "output",
        "saved",
        "serial_number",
        "uses_overrides",
    )

    argument: Any
    """The input as the caller passed it. `input` is what the module received."""
    input: Any
    output: Any
    saved: Any
    serial_number: int
    callback: Callback | None

    def __init__(
        self, module: Module, input: ArrayTree, error_prefix: str = "", inner: bool = False
    ) -> None:
        self.module = module
        self.argument = input
        self.error_prefix = error_prefix
        self.uses_overrides = module._overrides_passes and not inner
        self.callback = None
        if (tracer := TRACER.get()) is not None:
            self._trace_forward(tracer)
        elif (hooks := ACTIVE_HOOKS.get()) is not None and hooks.forward is not None:
            hooks.forward(self, self._run_forward)
        else:
            self._run_forward()

    @classmethod
    def from_latest_forward(cls, module: Module, input: ArrayTree) -> Call:
        """The module's latest forward pass, as its attributes describe it."""
        call = cls.__new__(cls)
        call.module = module
        call.argument = input
        call.error_prefix = ""
        call.uses_overrides = False
        call.callback = None
        call._capture_state(module.output)
        try:
            call.input = _prepare_input(module, input)
        except Exception as error:
            call._prefix_error(error)
            raise
        return call

    def backward(
        self, gradOutput: ArrayTree, scale: float | None = 1.0, needed: bool = True
    ) -> Any:
        """Add `scale` times the parameters' gradient, unless `scale` is None.

        Returns the input's gradient if it is `needed`, or else None.
        """
        if get_shapes(gradOutput) != get_shapes(self.output):
            error = ValueError(
                f"gradOutput has shape {get_shapes(gradOutput)}, "
                f"but the output of the latest forward has {get_shapes(self.output)}"
            )
            self._prefix_error(error)
            raise error
        tracer = TRACER.get()
        if self.callback is not None:
            if tracer is None:
                return self.callback.state[0].backward(gradOutput, scale, needed)
            return self._record_backward_callback(tracer, gradOutput, scale, needed)
        if tracer is None:
            return self._run_backward(gradOutput, scale, needed)
        return self._run_traced(tracer, self._run_backward, gradOutput, scale, needed)

    # Running the module's own methods, on real or on traced arrays

    def _run_forward(self) -> None:
        module = self.module
        try:
            self.input = _prepare_input(module, self.argument)
            copy_axis_roles(self.argument, self.input)
            if module._builtin:
                output = module.updateOutput(self.input)
            else:
                output = run_user_forward(module, self.input, self.uses_overrides)
            propagate_axis_roles(module, self.input, output)
        except Exception as error:
            self._prefix_error(error)
            raise
        self._capture_state(output)
        if not self.uses_overrides:
            vars(module)["output"] = output

    def _capture_state(self, output: ArrayTree) -> None:
        self.output = output
        self.saved = self.module._saved
        self.serial_number = self.module._call_count

    def _run_backward(self, gradOutput: ArrayTree, scale: float | None, needed: bool) -> Any:
        module, attributes = self.module, vars(self.module)
        frozen_gradients = [] if scale is None else _find_frozen_gradients(module)
        if frozen_gradients is None:
            scale = None
        backups = [kernels.copy(gradient) for gradient in frozen_gradients or ()]
        latest_saved = module._saved
        try:
            if (hooks := ACTIVE_HOOKS.get()) is not None and hooks.backward is not None:
                hooks.backward(self, gradOutput)
            gradOutput = _match_dtypes(gradOutput, self.output)
            attributes["_saved"] = self.saved
            if module._builtin:
                gradInput = module._backward(self.input, gradOutput, scale, needed)
            else:
                gradInput = run_user_backward(self, gradOutput, scale, needed)
        except Exception as error:
            self._prefix_error(error)
            raise
        finally:
            attributes["_saved"] = latest_saved
        for backup, gradient in zip(backups, frozen_gradients or (), strict=True):
            kernels.copy(backup, gradient)  # in a graph, this makes the accumulation dead code
        if not needed:
            return None
        attributes["gradInput"] = gradInput = _match_dtypes(gradInput, self.argument)
        return gradInput

    def _prefix_error(self, error: Exception) -> None:
        if not getattr(error, "_names_module", False):
            prefix_error(error, f"{type(self.module).__name__}: ")
            error._names_module = True  # type: ignore[attr-defined]
        if self.error_prefix:
            prefix_error(error, self.error_prefix)

    # Tracing

    def _trace_forward(self, tracer: Tracer) -> None:
        module = self.module
        if id(module) in tracer.settings.opaque_ids:
            self._record_forward_callback(tracer)
            return
        if module._needs_verification and module._replay_verdict is None:
            from .verification import verify_module  # which imports this module

            self._run_traced(tracer, verify_module, module, self.argument)
        self._run_traced(tracer, self._run_forward)

    def _run_traced(self, tracer: Tracer, method: Any, *arguments: object) -> Any:
        """Label the operations with the module's path, and name it if it is untraceable."""
        path, label = tracer.path, tracer.label
        tracer.path = path + self.error_prefix
        tracer.label = f"{tracer.path}{type(self.module).__name__}: "
        try:
            return method(*arguments)
        except UntraceableError as error:
            error.owner_id = error.owner_id or id(self.module)
            raise
        finally:
            tracer.path, tracer.label = path, label

    def _record_forward_callback(self, tracer: Tracer) -> None:
        roles = get_axis_roles(self.argument)
        function = functools.partial(_call_forward, self.module, self.error_prefix, roles)
        if is_batched():
            function = functools.partial(run_batched, function)
        self.callback, output = tracer.probe_callback(self.module, function, self.argument)
        set_axis_roles(output, self.callback.state[1])
        self.input = self.argument
        self.output = output
        self.saved = None
        self.serial_number = 0

    def _record_backward_callback(
        self, tracer: Tracer, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> Any:
        module, forward = self.module, self.callback
        assert forward is not None
        dtype = get_float_dtype(module, [self.argument, gradOutput])

        def allocate_gradient(array: Array) -> Array:
            return kernels.empty(
                array.shape, array, dtype=array.dtype if array.dtype.kind == "f" else dtype
            )

        gradInput = map_arrays(allocate_gradient, self.argument) if needed else None
        is_plain = not (module._overrides_passes or module._accumulates_gradients())
        if is_plain and not has_trainable_parameters(module):
            scale = None  # saves the checks of its parameters at every replay
        function = functools.partial(_call_backward, forward, scale, needed)
        if is_batched():
            function = functools.partial(run_batched, function)
        # Only in a frozen part of a model is it safe to assume that nothing depends on the call.
        has_side_effects = not tracer.skips_frozen_callbacks or (
            scale is not None and has_trainable_parameters(module)
        )
        tracer.record_callback(
            type(module).__name__, function, gradOutput, gradInput, has_side_effects
        )
        return gradInput


def _call_forward(
    module: Module, error_prefix: str, roles: AxisSnapshot, argument: object, input: ArrayTree
) -> tuple[ArrayTree, tuple[Call, AxisSnapshot]]:
    if module._builtin:  # it may keep views of its input, whose memory the graph will reuse
        input = copy_tree(input)

    def run_call() -> tuple[ArrayTree, tuple[Call, AxisSnapshot]]:
        call = Call(module, input, error_prefix)
        return call.output, (call, get_axis_roles(call.output))

    return run_with_axis_roles(input, roles, run_call)


def _call_backward(
    forward: Callback, scale: float | None, needed: bool, argument: object, gradOutput: ArrayTree
) -> tuple[ArrayTree | None, None]:
    call: Call = forward.state[0]
    if call.module._builtin:
        gradOutput = copy_tree(gradOutput)
    return call.backward(gradOutput, scale, needed), None


def has_trainable_parameters(model: Module) -> bool:
    return any(
        len(get_frozen_names(module)) < len(get_named_parameters(module))
        for module in model.listModules()
    )


def _find_frozen_gradients(module: Module) -> list[Array] | None:
    """The gradients that backward must not change, or None if it can skip all parameters."""
    if not (names := get_frozen_names(module)):
        return []
    is_plain_layer = not (module._overrides_passes or module._get_children())
    if is_plain_layer and not has_trainable_parameters(module):
        return None
    parameters = get_named_parameters(module)
    frozen_ids = {id(parameters[name]) for name in names}
    return [g for w, g in zip(*module.parameters(), strict=True) if id(w) in frozen_ids]


def _prepare_input(module: Module, input: ArrayTree) -> ArrayTree:
    """`input` with the structure and dtype that the module's own methods may assume."""
    if module.takes == "array":
        expect_array(input)
    elif module.takes == "table":
        expect_table(input)
    for leaf in iter_leaves(input):
        if leaf.dtype != module._dtype if module._dtype else leaf.dtype.kind != "f":
            dtype = get_float_dtype(module, input)
            input = convert_arrays(input, dtype, get_device(leaf), module.integers != "convert")
            break
    # A user's code may work in place, and may assume C order.
    return input if module._builtin else copy_tree(input)


def _match_dtypes(gradient: ArrayTree, value: ArrayTree) -> ArrayTree:
    def convert_gradient(array: Array, like: Array) -> Array:
        if array.dtype == like.dtype or like.dtype.kind != "f":
            return array
        return convert_arrays(array, like.dtype, get_device(like))

    if type(gradient) is type(value) is np.ndarray and gradient.dtype == value.dtype:
        return gradient
    return map_arrays(convert_gradient, gradient, value)
