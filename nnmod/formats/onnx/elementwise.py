"""Converters for elementwise layers and softmax."""

import math

from ... import layers as nn
from ...core.axes import run_batched
from ...core.checks import validate_axis
from ...core.module import Module
from ...layers.activation.softmax import SoftmaxBase
from ...layers.linear.scaling import broadcast_parameter
from ..torch7.softmax import InstanceSoftmaxBase
from .graph import Graph, Tensor
from .registry import Converter, register


def _create_node_converter(operator: str, *constants: str, **attributes: str) -> Converter:
    """A single node. `constants` and the values of `attributes` name attributes of the module."""

    def convert_layer(graph: Graph, module: Module, x: Tensor) -> str:
        options = {name: float(getattr(module, source)) for name, source in attributes.items()}
        inputs = (getattr(module, name) for name in constants)
        return graph.op(operator, x, *inputs, outputs=1, **options)

    return convert_layer


_CONVERTERS: dict[type, Converter] = {
    nn.Abs: _create_node_converter("Abs"),
    nn.AddConstant: _create_node_converter("Add", "constant_scalar"),
    nn.ELU: _create_node_converter("Elu", alpha="alpha"),
    nn.Exp: _create_node_converter("Exp"),
    nn.HardShrink: _create_node_converter("Shrink", lambd="lambda"),
    nn.HardTanh: _create_node_converter("Clip", "min_val", "max_val"),
    nn.LeakyReLU: _create_node_converter("LeakyRelu", alpha="negval"),
    nn.Log: _create_node_converter("Log"),
    nn.MulConstant: _create_node_converter("Mul", "constant_scalar"),
    nn.Power: _create_node_converter("Pow", "pow"),
    nn.ReLU: _create_node_converter("Relu"),
    nn.Sigmoid: _create_node_converter("Sigmoid"),
    nn.SoftShrink: _create_node_converter("Shrink", lambd="lambda", bias="lambda"),
    nn.SoftSign: _create_node_converter("Softsign"),
    nn.Sqrt: _create_node_converter("Sqrt"),
    nn.Tanh: _create_node_converter("Tanh"),
    nn.WhiteNoise: _create_node_converter("Add", "mean"),
    nn.LogSigmoid: lambda graph, _, x: graph.op("Neg", graph.op("Softplus", graph.op("Neg", x))),
    nn.SiLU: lambda graph, _, x: graph.op("Mul", x, graph.op("Sigmoid", x)),
    nn.Square: lambda graph, _, x: graph.op("Mul", x, x),
    nn.TanhShrink: lambda graph, _, x: graph.op("Sub", x, graph.op("Tanh", x)),
}
for _module_class, _converter in _CONVERTERS.items():
    register(_module_class)(_converter)


@register(nn.RReLU)
def _convert_rrelu(graph: Graph, module: nn.RReLU, x: Tensor) -> str:
    return graph.op("LeakyRelu", x, alpha=(module.lower + module.upper) / 2)


@register(nn.PReLU)
def _convert_prelu(graph: Graph, module: nn.PReLU, x: Tensor) -> str:
    return graph.op("PRelu", x, module._broadcast_slopes(x.examples[0]))


@register(nn.Threshold)
def _convert_threshold(graph: Graph, module: nn.Threshold, x: Tensor) -> str:
    return graph.op("Where", graph.op("LessOrEqual", x, module.threshold), module.val, x)


@register(nn.SoftPlus)
def _convert_softplus(graph: Graph, module: nn.SoftPlus, x: Tensor) -> str:
    scaled = graph.op("Mul", x, module.beta)
    y = graph.op("Div", graph.op("Softplus", scaled), module.beta)
    return graph.op("Where", graph.op("Greater", scaled, module.threshold), x, y)


@register(nn.GELU)
def _convert_gelu(graph: Graph, module: nn.GELU, x: Tensor) -> str:
    op = graph.op
    if module.approximate:
        cubic = op("Add", x, op("Mul", op("Pow", x, 3), 0.044715))
        erf = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        erf = op("Erf", op("Div", x, math.sqrt(2)))
    return op("Mul", op("Mul", x, op("Add", erf, 1)), 0.5)


@register(nn.CReLU)
def _convert_crelu(graph: Graph, module: nn.CReLU, x: Tensor) -> str:
    axis = validate_axis(0, x.ndim, module.nInputDims)
    return graph.op("Relu", graph.op("Concat", x, graph.op("Neg", x), axis=axis))


@register(nn.GatedLinearUnit)
def _convert_gated_linear_unit(graph: Graph, module: nn.GatedLinearUnit, x: Tensor) -> str:
    value, gate = graph.op("Split", x, outputs=2, axis=-1 if module.dim is None else module.dim)
    return graph.op("Mul", value, graph.op("Sigmoid", gate))


@register(nn.Dropout)
def _convert_dropout(graph: Graph, module: nn.Dropout, x: Tensor) -> str:
    if module.stochastic_inference and module.p:
        raise NotImplementedError("it is random in evaluation mode too")
    return x if module.v2 else graph.op("Mul", x, 1 - module.p)


@register(nn.CMul, nn.CAdd)
def _convert_scale_or_shift(graph: Graph, module: nn.CMul | nn.CAdd, x: Tensor) -> str:
    operator = "Mul" if isinstance(module, nn.CMul) else "Add"
    parameter = module.weight if isinstance(module, nn.CMul) else module.bias
    shape = x.compute_static(lambda example: broadcast_parameter(parameter, example).shape)
    return graph.op(operator, x, parameter.reshape(shape))


def _get_class_axis(graph: Graph, module: SoftmaxBase, x: Tensor) -> int:
    """The axis of `forward`. For a dynamic batch, raises where `predict` would."""
    if graph.batch_sizes and -1 in x.shape:
        return run_batched(x.compute_static, module._get_axis)
    return x.compute_static(module._get_axis)


def _apply_softmax(graph: Graph, module: SoftmaxBase, x: str, axis: int) -> str:
    scores = graph.op("Neg", x) if isinstance(module, nn.SoftMin) else x
    operator = "LogSoftmax" if isinstance(module, nn.LogSoftMax) else "Softmax"
    return graph.op(operator, scores, axis=axis)


@register(nn.SoftMax, nn.SoftMin, nn.LogSoftMax)
def _convert_softmax(graph: Graph, module: SoftmaxBase, x: Tensor) -> str:
    return _apply_softmax(graph, module, x, _get_class_axis(graph, module, x))


@register(InstanceSoftmaxBase)
def _convert_instance_softmax(graph: Graph, module: InstanceSoftmaxBase, x: Tensor) -> str:
    if module.dimension is not None:
        return _convert_softmax(graph, module, x)
    rows = graph.op("Flatten", x, axis=_get_class_axis(graph, module, x))
    return graph.op("Reshape", _apply_softmax(graph, module, rows, 1), graph.op("Shape", x))
