"""The gradient of each sample's loss."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optim.runtime import Array, formula, namespace
from optim.runtime.arrays import get_element_strides

from .. import kernels
from ..core.arrays import convert_arrays
from ..core.axes import get_input_roles, run_batched, run_with_axis_roles
from ..core.call import Call
from ..core.closure import expect_model_and_criterion
from ..core.criterion import Criterion, KernelCriterion, get_sample
from ..core.hooks import run_with_hook
from ..core.metadata import get_metadata
from ..core.module import Module
from ..core.multipliers import get_frozen_names, get_named_parameters
from ..core.step import get_batch_size
from ..core.targets import reshape_by_samples
from ..core.tracing import convert_input
from ..core.views import create_strided_view, find_regions, get_address
from ..layers.containers.graph import gModule
from ..layers.convolution.standard import Convolution
from ..layers.convolution.transposed import FullConvolution
from ..layers.linear.dense import Linear
from ..layers.normalization.batch import BatchNormalization
from ..layers.normalization.standardization import Standardization, compute_gradient_terms
from ..layers.spatial import broadcast_per_channel
from ..trees import ArrayTree, iter_leaves, map_arrays
from .independence import is_sample_independent
from .introspection import get_unique_modules, iter_call_tree, reset_recurrent_states

__all__ = ["perSampleGradients"]

_SHAPE_ERRORS = ValueError, IndexError


def perSampleGradients(
    model: Module, criterion: Criterion, inputs: ArrayTree, targets: object = None
) -> Array:
    """The (N, P) matrix whose row i is the flat gradient of sample i's loss.

    That is `gradParameters` after zeroing it and running forward and backward on `inputs[i]` and
    `targets[i]` alone, or on a batch of one if the model takes only batches. Layers with running
    statistics run in evaluation mode, and the columns of frozen parameters are zero. A copy of the
    model runs, so the model keeps its weights, gradients, statistics and mode.

    Models of the common built-in layers take one pass over the batch, and others one per sample.
    """
    expect_model_and_criterion("perSampleGradients", model, criterion)
    return _PerSampleEvaluator(model.clone(), criterion, inputs, targets).compute_gradients()


def compute_batched_gradients(
    replica: Module, criterion: Criterion, inputs: ArrayTree, gradOutput: ArrayTree
) -> Array | None:
    """Each sample's flat gradient for its row of `gradOutput`, from one pass over the batch.

    Returns None if the samples may interact. `replica` is a copy of a model of built-in layers.
    """
    evaluator = _PerSampleEvaluator(replica, criterion, inputs, None)
    evaluator._requires_batch_axis = True  # the function is that of the batch
    uses = run_batched(evaluator._run_batch_pass, gradOutput)
    return None if uses is None else evaluator.assemble_rows(uses)


def _get_batch_of_one(batch: object, index: int) -> ArrayTree:
    return map_arrays(lambda array: array[index : index + 1], batch)


def _is_batch_only_normalization(module: Module) -> bool:
    """Whether `module` is a batch normalization that, in its current mode, rejects a sample."""
    if not isinstance(module, BatchNormalization):
        return False
    try:
        module._as_batch(np.empty((module.running_mean.size, *[1] * len(module.axes))))
    except ValueError:
        return True
    return False


class _LayerUse(NamedTuple):
    """One call of a layer with parameters."""

    layer: Module
    input: ArrayTree
    gradOutput: ArrayTree


class _PerSampleEvaluator:
    """Computes the gradients on `replica`, a copy of the model that it is free to modify."""

    def __init__(
        self, replica: Module, criterion: Criterion, inputs: ArrayTree, targets: object
    ) -> None:
        self.replica = replica
        self.criterion = criterion
        self.caller_context = contextvars.copy_context()  # outside the batched pass
        self.modules = get_unique_modules(replica)
        self.has_batch_only_layer = any(map(_is_batch_only_normalization, self.modules))
        for module in self.modules:
            if module.bufferNames:
                module.train = False
        self.parameters, self.gradient = replica.getParameters()
        self.metadata = get_metadata(replica)
        self.inputs = convert_input(replica, inputs, self.metadata)
        self.batch_size = get_batch_size(self.inputs)
        self.targets = reshape_by_samples(targets, (self.batch_size,))
        # What `forward` may write to: buffers, and parameters such as a renormalized embedding.
        state = [getattr(m, name, None) for m in self.modules for name in m.bufferNames]
        state.append(self.parameters)
        self.initial_state = [(array, array.copy()) for array in iter_leaves(state)]

    def compute_gradients(self) -> Array:
        uses = run_batched(self._run_batch_pass) if self.metadata.builtin else None
        return self.assemble_rows(uses)

    def assemble_rows(self, uses: list[_LayerUse] | None) -> Array:
        matrix = _GradientMatrix(self.replica, self.batch_size)
        if uses is None:
            self._run_sample_loop(matrix)
        for use in uses or ():
            rule = _GRADIENT_RULES.get(_find_gradient_class(use.layer), _add_looped_gradients)
            run_batched(rule, matrix, *use)
        matrix.zero_unwritten()
        for module in self.modules:
            for name in get_frozen_names(module):
                columns = matrix.get_columns(get_named_parameters(module)[name], self.parameters)
                kernels.fill(columns, 0.0)
        return matrix.rows

    def _restore_state(self) -> None:
        for array, initial in self.initial_state:
            array[...] = initial
        if any(getattr(module, "rememberStates", False) for module in self.modules):
            reset_recurrent_states(self.replica)

    @functools.cached_property
    def _requires_batch_axis(self) -> bool:
        """Whether the model rejects a sample without the batch axis."""
        if self.has_batch_only_layer:
            return True
        # A copy, because the probe may happen between the passes over the batch.
        probe = self.replica._clone({id(a): a for a in iter_leaves(self.replica.parameters())})
        try:
            self.caller_context.run(self._backpropagate_sample, probe, 0)
        except _SHAPE_ERRORS:
            return True
        return False

    def _backpropagate_sample(self, model: Module, index: int) -> None:
        input = get_sample(self.inputs, index)
        _, gradOutput = self.criterion(model.forward(input), get_sample(self.targets, index))
        model.backward(input, gradOutput)

    def _backpropagate_batch_of_one(self, index: int) -> None:
        input = _get_batch_of_one(self.inputs, index)
        output = run_batched(self.replica.forward, input)
        _, gradOutput = self.criterion.sumOverSamples(
            output, _get_batch_of_one(self.targets, index)
        )
        run_batched(self.replica.backward, input, gradOutput)

    def _run_sample_loop(self, matrix: _GradientMatrix) -> None:
        self._restore_state()
        requires_batch_axis = self._requires_batch_axis
        for index in range(self.batch_size):
            self._restore_state()
            self.gradient.fill(0)
            if requires_batch_axis:
                self._backpropagate_batch_of_one(index)
            else:
                self._backpropagate_sample(self.replica, index)
            matrix.rows[index] = self.gradient
        matrix.unwritten.clear()

    def _compute_output_gradient(self, output: ArrayTree) -> ArrayTree:
        """For each sample, the gradient of its own loss."""
        criterion = self.criterion
        if isinstance(criterion, KernelCriterion) and not criterion._shares_divisor:
            return criterion.sumOverSamples(output, self.targets)[1]
        gradients = []
        for index in range(self.batch_size):
            target = _get_batch_of_one(self.targets, index)
            gradients.append(criterion.sumOverSamples(_get_batch_of_one(output, index), target)[1])
        return map_arrays(lambda *rows: namespace(rows[0]).concatenate(rows), *gradients)

    def _run_independent_forward(self) -> Call | None:
        call = Call(self.replica, self.inputs)
        for inner in iter_call_tree(call):
            if not is_sample_independent(inner, lambda: self._requires_batch_axis):
                return None
        return call

    def _run_batch_pass(self, gradOutput: ArrayTree | None = None) -> list[_LayerUse] | None:
        """The uses of all layers with parameters, or None if the samples may interact."""
        try:
            roles = get_input_roles(self.inputs)
            call = run_with_axis_roles(self.inputs, roles, self._run_independent_forward)
        except _SHAPE_ERRORS:  # if the input is invalid, the loop raises the error again
            return None
        if call is None:
            return None
        uses = []

        def record_use(inner: Call, gradOutput: ArrayTree) -> None:
            module = inner.module
            if len(get_named_parameters(module)) > len(get_frozen_names(module)):
                uses.append(_LayerUse(module, inner.input, gradOutput))

        if gradOutput is None:
            gradOutput = self._compute_output_gradient(call.output)
        gradOutput = convert_arrays(gradOutput, self.metadata.dtype, self.metadata.device)
        # Without parameter gradients to compute, a graph runs backward only for its input.
        needed = any(isinstance(module, gModule) for module in self.modules)
        run_with_hook(record_use, call.backward, gradOutput, None, needed)
        return uses


class _GradientMatrix:
    """The (N, P) result. If no gradients overlap, each one's first term overwrites its columns."""

    def __init__(self, model: Module, batch_size: int) -> None:
        self.batch_size = batch_size
        self._flat_gradient = model.getParameters()[1]
        self._values = kernels.empty((batch_size * self._flat_gradient.size,), self._flat_gradient)
        self.rows = self._values.reshape(batch_size, self._flat_gradient.size)
        regions = find_regions(model.parameters()[1])
        disjoint = [region.arrays[0] for region in regions if len(region.arrays) == 1]
        self.unwritten = {id(gradient): gradient for gradient in disjoint}
        if sum(gradient.size for gradient in disjoint) != self._flat_gradient.size:
            self.unwritten.clear()
            kernels.fill(self._values, 0.0)

    def get_columns(self, array: Array, flat: Array | None = None) -> Array:
        """The (N, *array.shape) view at the position that `array` has in the vector `flat`.

        `flat` defaults to the flat gradient.
        """
        flat = self._flat_gradient if flat is None else flat
        offset = (get_address(array) - get_address(flat)) // array.itemsize
        strides = flat.size, *get_element_strides(array)
        return create_strided_view(self._values, offset, (self.batch_size, *array.shape), strides)

    def mark_written(self, gradient: Array) -> bool:
        """Returns whether the columns of `gradient` hold values. If not, the caller fills them."""
        return self.unwritten.pop(id(gradient), None) is None

    def add_terms(self, gradient: Array | None, terms: Array, view: Array | None = None) -> None:
        """Add one term per sample to the columns of `gradient`, laid out like `view` of it."""
        if gradient is not None:
            columns = self.get_columns(gradient if view is None else view)
            terms = kernels.reshape(terms, columns.shape)
            if self.mark_written(gradient):
                kernels.add_scaled(columns, terms)
            else:
                kernels.copy(terms, columns)

    def zero_unwritten(self) -> None:
        for gradient in self.unwritten.values():
            kernels.fill(self.get_columns(gradient), 0.0)


def _add_linear_gradients(
    matrix: _GradientMatrix, layer: Linear, input: Array, gradOutput: Array
) -> None:
    x = kernels.reshape(input, (matrix.batch_size, -1, input.shape[-1]))
    grad = kernels.reshape(gradOutput, (matrix.batch_size, -1, gradOutput.shape[-1]))
    columns = matrix.get_columns(layer.gradWeight)
    accumulate = matrix.mark_written(layer.gradWeight)
    kernels.matmul(grad.swapaxes(1, 2), x, columns, accumulate=accumulate)
    matrix.add_terms(layer.gradBias, kernels.reduce_sum(grad, 1))


def _add_convolution_gradients(
    matrix: _GradientMatrix, layer: Convolution, input: ArrayTree, gradOutput: Array
) -> None:
    """Runs one grouped convolution, in which each sample is a group of channels."""
    x = layer._as_batch(next(iter_leaves(input)))
    grad = layer._as_batch(gradOutput)
    matrix.add_terms(layer.gradBias, kernels.reduce_sum(grad, tuple(range(2, grad.ndim))))
    if isinstance(layer, FullConvolution):
        x, grad = grad, x
    x = _merge_batch_into_channels(x)
    grad = _merge_batch_into_channels(grad)
    filters = layer._as_filters(layer.gradWeight)
    geometry = layer._get_geometry()
    geometry = geometry._replace(groups=matrix.batch_size * geometry.groups)
    terms = kernels.zeros((grad.shape[1], *filters.shape[1:]), filters)
    kernels.accumulate_weight_gradient(terms, x, grad, geometry)
    matrix.add_terms(layer.gradWeight, terms, filters)


def _merge_batch_into_channels(batch: Array) -> Array:
    """(N, C, *size) as (1, N C, *size), in the channels-last memory order that kernels prefer."""
    merged = kernels.empty(batch.shape, batch, (*range(2, batch.ndim), 0, 1))
    return kernels.reshape(kernels.copy(batch, merged), (1, -1, *batch.shape[2:]))


@formula
def _compute_affine_terms(
    x: Array, grad: Array, mean: Array, inverse_std: Array
) -> tuple[Array, Array]:
    return grad * (x - mean) * inverse_std, grad


def _add_normalization_gradients(
    matrix: _GradientMatrix, layer: BatchNormalization, input: Array, gradOutput: Array
) -> None:
    mean = broadcast_per_channel(layer.running_mean, input.ndim)
    inverse_std = (broadcast_per_channel(layer.running_var, input.ndim) + layer.eps) ** -0.5
    weight_terms, bias_terms = _compute_affine_terms.sum(
        input, gradOutput, mean, inverse_std, axis=tuple(range(2, input.ndim))
    )
    matrix.add_terms(layer.gradWeight, weight_terms)
    matrix.add_terms(layer.gradBias, bias_terms)


def _add_standardization_gradients(
    matrix: _GradientMatrix, layer: Standardization, input: Array, gradOutput: Array
) -> None:
    layout = layer._get_layout(input)
    statistics = layer._compute_statistics(input, layout)
    bias_terms, weight_terms = compute_gradient_terms.sum(
        input, gradOutput, *statistics, None, axis=layout.get_broadcast_axes(input)[1:]
    )
    matrix.add_terms(layer.gradWeight, weight_terms)
    matrix.add_terms(layer.gradBias, bias_terms)


def _add_looped_gradients(
    matrix: _GradientMatrix, layer: Module, input: ArrayTree, gradOutput: ArrayTree
) -> None:
    """For a layer without a batched rule: runs it again on each sample."""
    layer.gradInput = None
    gradients = layer.parameters()[1]
    pairs = [(gradient, matrix.get_columns(gradient)) for gradient in gradients]
    for gradient, columns in pairs:
        if not matrix.mark_written(gradient):
            kernels.fill(columns, 0.0)
    for index in range(matrix.batch_size):
        for gradient in gradients:
            gradient.fill(0)
        sample = _get_batch_of_one(input, index)
        layer.forward(sample)
        layer.backward(sample, _get_batch_of_one(gradOutput, index))
        for gradient, columns in pairs:
            columns[index] += gradient


def _find_gradient_class(layer: Module) -> type:
    """The class that implements the gradients of the layer's parameters."""
    methods = {"accGradParameters", "backpropagate"}
    return next(base for base in type(layer).__mro__ if methods & vars(base).keys())


_GRADIENT_RULES: dict[type, Callable[[_GradientMatrix, Any, Any, Any], None]] = {
    Linear: _add_linear_gradients,
    Convolution: _add_convolution_gradients,
    FullConvolution: _add_convolution_gradients,
    BatchNormalization: _add_normalization_gradients,
    Standardization: _add_standardization_gradients,
}
