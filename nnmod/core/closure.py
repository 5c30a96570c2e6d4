"""The training step's `feval`, computed on a whole batch."""

from operator import attrgetter
from typing import Any

import numpy as np

from optim.runtime import Array, reject_retired
from optim.runtime.context import HAS_MODE
from optim.runtime.cuda.driver import get_current_device

from ..execution.journal import Snapshot
from ..kernels import precision
from ..trees import ArrayTree, get_shapes
from .arrays import convert_arrays
from .axes import run_batched
from .cache import ModelCache, get_cache, get_signature, may_replay
from .criterion import Criterion, as_loss
from .curvature import Product, compute_product
from .devices import copy_into
from .forward import run_locked
from .least_squares import check_least_squares, compute_gauss_newton_matrix, compute_secant
from .module import Module
from .step import get_criterion_key, run_step_eagerly, trace_step
from .targets import get_validator

_NO_STATE: Snapshot = []
_get_layout = attrgetter("__class__", "shape", "strides", "dtype")


class closure:
    """The `feval` that an optimizer takes, for one batch.

        optim.sgd(nn.closure(model, criterion, inputs, targets), parameters, config)

    `feval(x)` sets the model's parameters to `x`, and returns the mean of the samples' losses and
    the flat gradient of that mean, which is zero for frozen parameters. The first axis of `inputs`
    and `targets` is the batch axis. The loss is a float, or on the GPU a 0-d array. Inner outputs
    and the first `gradInput` are not filled, but `feval.output` is the model's output, until the
    model's next step.
    """

    __slots__ = ("_replica", "criterion", "initial_state", "inputs", "model", "output", "targets")
    _replica: tuple[object, Module]  # gaussNewtonMatrix creates it, as (key, copy of the model)

    def __init__(
        self, model: Module, criterion: Criterion, inputs: ArrayTree, targets: object = None
    ) -> None:
        expect_model_and_criterion("closure", model, criterion)
        self.model = model
        self.criterion = criterion
        self.inputs = inputs
        self.targets = targets
        self.output: Any = None
        self.initial_state: Snapshot = _NO_STATE
        """The noise generator and the recurrent state as the latest gradient found them."""

    def __call__(self, x: Array) -> tuple[Any, Array]:
        cache = get_cache(self.model)
        parameters, gradParameters = cache.flat or self.model.getParameters()
        if x is not parameters:
            _assign_parameters(parameters, x)
        if cache.metadata.device is not None:
            return self._compute_gpu_loss(cache), gradParameters
        with cache.lock:
            return self._compute_loss(cache), gradParameters

    def hessianProduct(self, x: Array, v: Array) -> Array:
        """H v, for the Hessian H of the mean loss at `x`. `v` and the result are flat vectors.

        Like the other products, it is exact, and zero in the rows and columns of frozen parameters.
        It uses the dropout masks of the latest gradient, and changes neither that gradient nor any
        running statistics. Further products at the same `x` reuse the forward pass.
        """
        return self._compute_product(Product.HESSIAN, x, v)

    def gaussNewtonProduct(self, x: Array, v: Array) -> Array:
        """J^T H J v, for the Jacobian J of the model's output and the loss's Hessian H in it.

        A final LogSoftMax counts as part of a criterion that takes log-probabilities.
        """
        return self._compute_product(Product.GAUSS_NEWTON, x, v)

    def outputJacobianProduct(self, x: Array, v: Array) -> Any:
        """J v, in the shape of the model's output."""
        return self._compute_product(Product.OUTPUT_JACOBIAN, x, v)

    def outputGradientProduct(self, x: Array, u: ArrayTree) -> Array:
        """J^T u, for `u` in the shape of the model's output."""
        return self._compute_product(Product.OUTPUT_GRADIENT, x, u)

    def gaussNewtonMatrix(self, x: Array, indices: np.ndarray | None = None) -> Array:
        """The Gauss-Newton matrix at `x` in float64, or its rows and columns `indices`."""
        indices = np.arange(x.size) if indices is None else np.asarray(indices)
        return compute_gauss_newton_matrix(self.model, self, x, indices)

    def gaussNewtonSecant(self, x: Array, v: Array) -> Array:
        """For least squares: `gaussNewtonProduct`, with the output's change to x + v as J v."""
        return compute_secant(self, x, v)

    def checkLeastSquares(self) -> None:
        """Raise ValueError unless the criterion is a weighted sum of squared errors."""
        check_least_squares(self)

    def _compute_product(self, product: Product, x: Array, vector: ArrayTree) -> Any:
        parameters = self.model.getParameters()[0]
        if x is not parameters:
            _assign_parameters(parameters, x)
        cache = get_cache(self.model)
        vector = convert_arrays(vector, parameters.dtype, cache.metadata.device)
        if product is not Product.OUTPUT_GRADIENT and get_shapes(vector) != parameters.shape:
            raise ValueError(
                f"the model has {parameters.size} parameters, got v of shape {get_shapes(vector)}"
            )
        return run_locked(cache, compute_product, self, cache, product, vector)

    def _compute_gpu_loss(self, cache: ModelCache) -> object:
        """A call that repeats the previous one skips the lookup, or the host would lag the GPU."""
        criterion_cache = get_cache(self.criterion)
        try:
            layouts = _get_layout(self.inputs), _get_layout(self.targets)
        except AttributeError:  # not an array
            layouts = None
        device = cache.metadata.device
        if layouts is None or HAS_MODE.get() or get_current_device() != device:
            return run_locked(cache, self._compute_loss, cache)
        key = cache.version, criterion_cache, criterion_cache.version, precision.chosen, layouts
        with cache.lock:
            binding = cache.latest_bindings.get("step")
            if binding is None or binding.repeat_key != key:
                cache.latest_bindings.pop("step", None)
                return run_locked(cache, self._compute_loss, cache, key)
            if not (binding.try_loading and binding.try_loading(self.inputs, self.targets)):
                binding.load_inputs(self)
            elif binding.has_state:
                binding.load_state(self)
            binding.compiled.run_directly()
            cache.counts.replay_count += 1
            loss, self.output = binding.results
            return get_validator(device).copy_loss(loss)

    def _compute_loss(self, cache: ModelCache, repeat_key: object = None) -> object:
        criterion = self.criterion
        binding = None
        if cache.metadata.can_trace and (not HAS_MODE.get() or may_replay()):
            criterion_cache = get_cache(criterion)
            criterion_key = criterion_cache.value_key or get_criterion_key(criterion)
            if criterion._has_free_target_shape:
                criterion_key = criterion_key, get_signature(self.targets)
            key = cache.metadata, criterion_key, get_signature(self.inputs), precision.chosen
            scalars = cache.scalars + criterion_cache.scalars
            function = cache.functions.get(trace_step) or cache.get_function(trace_step)
            binding = function.run(key, scalars, self)
            if repeat_key and binding is not None and binding.is_unconditional:
                binding.allow_repeats(self, repeat_key)
                cache.latest_bindings["step"] = binding
        loss, self.output = (
            run_batched(run_step_eagerly, self) if binding is None else binding.results
        )
        loss = as_loss(loss)
        if type(loss) is float and loss != loss:
            criterion._explain_nan(self.output)
        return loss


def _assign_parameters(parameters: Array, x: Array) -> None:
    if np.shape(x) != parameters.shape:
        raise ValueError(f"the model has {parameters.size} parameters, got {np.shape(x)}")
    reject_retired(x)
    copy_into(parameters, x)


def expect_model_and_criterion(caller: str, model: object, criterion: object) -> None:
    if not isinstance(model, Module) or not isinstance(criterion, Criterion):
        actual = f"{type(model).__name__} and {type(criterion).__name__}"
        hint = "; write the criterion with its ()" if isinstance(criterion, type) else ""
        raise TypeError(f"{caller} takes a module and then a criterion, got {actual}{hint}")
