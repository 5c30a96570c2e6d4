"""Weight normalization: a weight's norm and direction are separate parameters.

See Salimans and Kingma, 2016.
"""

import math
from typing import Any, Self

from optim.runtime import Array, is_array, namespace

from ... import kernels
from ...core.checks import validate_float, validate_integer
from ...core.container import Container
from ...core.module import Module
from ...trees import ArrayTree
from ..linear.dense import Linear
from ..rows import (
    RowWise,
    accumulate_bias_gradient,
    format_linear_details,
    initialize_normal,
    normalize_rows,
    normalize_rows_backward,
)

__all__ = ["LinearWeightNorm", "WeightNorm"]


def _compute_row_norms(rows: Array) -> Array:
    return namespace(rows).linalg.norm(rows, axis=1, keepdims=True)


def _accumulate_gradients(
    layer: WeightNorm | LinearWeightNorm,
    grad_weight: Array,
    direction: Array,
    inverse_norm: Array,
    scale: float,
) -> None:
    """Add to the gradients of v and g, from the gradient of the weight g * direction."""
    gain = kernels.multiply(inverse_norm, layer.g.reshape(-1, 1))
    grad_v, grad_g = normalize_rows_backward(grad_weight, direction, gain)
    kernels.add_scaled(layer.gradV, grad_v, scale)
    kernels.add_scaled(layer.gradG, grad_g.reshape(layer.g.shape), scale)


class WeightNorm(Container):
    """Wraps a module, and learns the norm and the direction of its weight separately.

        weight = g * v / sqrt(|v|^2 + 1e-4), for each output

    `outputDim` is the axis of the module's weight that indexes outputs: 1 for full convolutions.
    The parameters are `v` of (outputs, fan-in), `g` of (outputs,), and the module's bias. As in
    Torch7 they are initialized again: v is normal with variance 2 / fan-in, g = |v|, and the bias
    is 0. The module's own `weight` is no longer a parameter, and each forward overwrites it.
    """

    replayable = True
    parameterNames = ("v", "g")
    v: Array
    gradV: Array
    g: Array
    gradG: Array

    def __init__(self, module: Module, outputDim: int = 0) -> None:
        super().__init__(module)
        if "weight" not in module.parameterNames or not is_array(getattr(module, "weight", None)):
            raise ValueError(f"WeightNorm needs a module that learns a weight, got {module}")
        wrapped = self._get_wrapped()
        rank = wrapped.weight.ndim
        validate_float(self, "outputDim", outputDim, -rank, rank - 1)
        self.outputDim = validate_integer(self, "outputDim", outputDim, None) % rank
        # These become scratch buffers, so they must not alias a flat vector or a tied layer.
        wrapped.weight = wrapped.weight.copy()
        wrapped.gradWeight = namespace(wrapped.weight).zeros_like(wrapped.weight)
        module.parameterNames = tuple(name for name in module.parameterNames if name != "weight")
        output_count = wrapped.weight.shape[self.outputDim]
        self.addParameter("v", (output_count, wrapped.weight.size // output_count))
        self.addParameter("g", (output_count,))
        self._cast_like(module).resetInit()

    def _get_wrapped(self) -> Any:
        """The module, of any class that has `weight` and `gradWeight`."""
        return self.modules[0]

    def resetInit(self) -> Self:
        """Initialize v, g and the bias as the constructor does."""
        return self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        initialize_normal(self.v, math.sqrt(2 / self.v.shape[1]) if stdv is None else stdv)
        self.g[...] = _compute_row_norms(self.v)[:, 0]
        if (bias := getattr(self._get_wrapped(), "bias", None)) is not None:
            bias.fill(0)
        return self

    def _adopt_modules(self, added: list[Module], removed: list[Module]) -> None:
        if removed or len(self.modules) != 1:
            raise TypeError("a WeightNorm keeps its one module; create a new one for another")
        super()._adopt_modules(added, removed)

    def _move_output_axis_first(self, weight: Array) -> Array:
        other_axes = (axis for axis in range(weight.ndim) if axis != self.outputDim)
        return weight.transpose(self.outputDim, *other_axes)

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        direction, inverse_norm = normalize_rows(self.v, square_eps=1e-4)
        weight = self._move_output_axis_first(self._get_wrapped().weight)
        gain = self.g.reshape(-1, *[1] * (weight.ndim - 1))
        kernels.multiply(kernels.reshape(direction, weight.shape), gain, out=weight)
        call = self.run(0, input)
        self._saved = call, direction, inverse_norm
        self.output = call.output
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        call, direction, inverse_norm = self._saved
        grad_weight = kernels.fill(self._get_wrapped().gradWeight, 0.0)
        gradInput = call.backward(gradOutput, scale, needed)
        if scale is not None:
            grad_rows = kernels.reshape(self._move_output_axis_first(grad_weight), direction.shape)
            _accumulate_gradients(self, grad_rows, direction, inverse_norm, 1.0)
        return gradInput

    def _needs_input_gradient(self) -> bool:
        return super()._needs_input_gradient() and self.modules[0]._needs_input_gradient()

    def _format_details(self) -> str:
        return f" [{self.modules[0]}]"


class LinearWeightNorm(RowWise):
    """A fully connected layer with weight normalization, from (..., inputSize) to outputSize.

        y = x @ (g * v / (|v| + eps)).T + bias

    `v` is (outputSize, inputSize), with one norm for each row, and `g` is (outputSize, 1). It is
    initialized like Linear, with g = |v|.
    """

    parameterNames = ("v", "g", "bias")
    v: Array
    gradV: Array
    g: Array
    gradG: Array
    bias: Array | None = None
    gradBias: Array | None = None

    def __init__(
        self, inputSize: int, outputSize: int, bias: bool = True, eps: float = 1e-16
    ) -> None:
        self.inputSize = validate_integer(self, "inputSize", inputSize)
        self.outputSize = validate_integer(self, "outputSize", outputSize)
        self.eps = validate_float(self, "eps", eps, 0)
        self.addParameter("v", (self.outputSize, self.inputSize))
        self.addParameter("g", (self.outputSize, 1))
        if bias:
            self.addParameter("bias", (self.outputSize,))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        self._initialize_uniform(stdv, self.inputSize, self.v, self.bias)
        self.g[...] = _compute_row_norms(self.v)
        return self

    def initFromWeight(self, weight: Array) -> Self:
        """Choose v and g so that the layer multiplies by `weight`, of (outputSize, inputSize)."""
        if weight.shape != self.v.shape:
            raise ValueError(f"LinearWeightNorm: weight must be {self.v.shape}, got {weight.shape}")
        self.v[...] = kernels.convert_like(weight, self.v)
        self.g[...] = _compute_row_norms(self.v)
        return self

    @classmethod
    def fromLinear(cls, linear: Linear) -> Self:
        """A new layer that computes the same function as `linear`."""
        output_size, input_size = linear.weight.shape
        layer = cls(input_size, output_size, linear.bias is not None)._cast_like(linear)
        if layer.bias is not None:
            layer.bias[...] = linear.bias
        return layer.initFromWeight(linear.weight)

    def toLinear(self) -> Linear:
        """A new Linear layer that computes the same function."""
        linear = Linear(self.inputSize, self.outputSize, self.bias is not None)._cast_like(self)
        direction, _ = normalize_rows(self.v, norm_eps=self.eps)
        kernels.multiply(direction, self.g, out=linear.weight)
        if linear.bias is not None:
            linear.bias[...] = self.bias
        return linear

    def _get_input_size(self) -> int:
        return self.inputSize

    def _forward_rows(self, rows: Array) -> Array:
        direction, inverse_norm = normalize_rows(self.v, norm_eps=self.eps)
        weight = kernels.multiply(direction, self.g)
        self._saved = weight, direction, inverse_norm
        return kernels.matmul(rows, weight.T, bias=self.bias)

    def _backward_rows(
        self, rows: Array, grad: Array, scale: float | None, needs_input_gradient: bool
    ) -> Array | None:
        weight, direction, inverse_norm = self._saved
        if scale is not None:
            grad_weight = kernels.matmul(grad.T, rows)
            _accumulate_gradients(self, grad_weight, direction, inverse_norm, scale)
            accumulate_bias_gradient(self.gradBias, grad, scale)
        return kernels.matmul(grad, weight) if needs_input_gradient else None

    def _format_details(self) -> str:
        return format_linear_details(self.inputSize, self.outputSize, self.bias)
