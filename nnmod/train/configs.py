"""Networks and losses from matDL's layer configs."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, Shape, formula, to_host
from optim.tables import format_suggestion
from optim.validation import prefix_errors

from .. import criterions, layers
from ..core.arrays import as_array
from ..core.criterion import Criterion, KernelCriterion
from ..core.module import Module
from ..core.targets import reshape_target, validate_labels
from .prediction import predict

type LayerConfig = Mapping[str, object] | Module
type Size = int | Sequence[int]  # a number, or (height, width)

_EPSILON = 1e-30  # keeps a probability that underflowed from making the loss infinite
_negative_log_likelihood = formula(lambda p, t, scale: -scale * t * np.log(p + _EPSILON))
_negative_log_likelihood_gradient = formula(lambda p, t, scale: -scale * t / (p + _EPSILON))


class CategoricalCrossEntropy(KernelCriterion):
    """The mean of -sum(t * log(p)) over samples and time steps, with the classes on the last axis.

    p holds probabilities. The target is like p, or holds a label for each of its rows.
    """

    replayable = True
    errorFunction = "multiclass"
    classAxis = -1

    def checkedTarget(self, input: Array, target: ArrayLike) -> Array:
        target = as_array(target)
        class_count = input.shape[-1]
        if target.size == input.size:
            return reshape_target(target, input.shape)
        labels = to_host(validate_labels(target, input.shape[:-1], class_count))
        return labels[..., None] == np.arange(class_count)

    def loss(self, input: Array, target: Array) -> Array:
        return _negative_log_likelihood.sum(input, target, input.shape[-1] / input.size)

    def gradient(self, input: Array, target: Array) -> Array:
        return _negative_log_likelihood_gradient(input, target, input.shape[-1] / input.size)


_LOSSES: dict[str, Callable[[], Criterion]] = {
    "mse": criterions.MSECriterion,
    "cross_entropy": criterions.BCECriterion,
    "categorical_cross_entropy": CategoricalCrossEntropy,
}
_ACTIVATIONS = {"sigmoid": layers.Sigmoid, "tanh": layers.Tanh, "relu": layers.ReLU}


def _normalize_choice(parameter: str, name: object, choices: Collection[str]) -> str:
    if (key := str(name).lower()) not in choices:
        raise ValueError(f"unknown {parameter} {name!r}. {format_suggestion(name, choices)}")
    return key


def create_criterion(loss: object) -> Criterion:
    return _LOSSES[_normalize_choice("loss", loss, _LOSSES)]()


def _check_sample_axes(shape: Shape, *axes: str) -> None:
    if len(shape) != len(axes):
        raise ValueError(f"expected samples of ({', '.join(axes)}), got {shape}")


def _convert_to_width_height(size: Size) -> list[int]:
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"expected a number or (height, width), got {size!r}")
    return np.broadcast_to(size, 2).tolist()[::-1]


# One builder for each type of config. Its parameters after `shape` are the config's keys.


def _build_dense(shape: Shape, hiddensize: int) -> list[Module]:
    if len(shape) > 2:
        return [layers.Flatten(), layers.Linear(math.prod(shape), hiddensize)]
    return [layers.Linear(shape[-1], hiddensize)]


def _build_lstm(shape: Shape, hiddensize: int, return_sequence: bool = True) -> list[Module]:
    _check_sample_axes(shape, "time", "features")
    return [
        layers.LSTM(shape[1], hiddensize),
        *([] if return_sequence else [layers.Select(-2, -1)]),
    ]


def _build_dropout(shape: Shape, drop_rate: float = 0.5) -> list[Module]:
    return [layers.Dropout(drop_rate)]


def _build_activation(shape: Shape, act_fun: str) -> list[Module]:
    name = _normalize_choice("act_fun", act_fun, [*_ACTIVATIONS, "softmax", "linear"])
    if name == "softmax":
        return [layers.Bottle(layers.SoftMax()) if len(shape) == 2 else layers.SoftMax()]
    return [_ACTIVATIONS.get(name, layers.Identity)()]


def _build_convolution(
    shape: Shape, filters: int, kernel_size: Size, stride: Size = 1, pad: Size = 0
) -> list[Module]:
    _check_sample_axes(shape, "channels", "height", "width")
    geometry = (
        *_convert_to_width_height(kernel_size),
        *_convert_to_width_height(stride),
        *_convert_to_width_height(pad),
    )
    return [layers.SpatialConvolution(shape[0], filters, *geometry)]


def _build_pooling(
    shape: Shape,
    pool_size: Size = 2,
    stride: Size | None = None,
    pad: Size = 0,
    method: str = "max",
) -> list[Module]:
    _check_sample_axes(shape, "channels", "height", "width")
    pooling_classes = {"max": layers.SpatialMaxPooling, "average": layers.SpatialAveragePooling}
    stride = pool_size if stride is None else stride
    geometry = (
        *_convert_to_width_height(pool_size),
        *_convert_to_width_height(stride),
        *_convert_to_width_height(pad),
    )
    return [pooling_classes[_normalize_choice("method", method, pooling_classes)](*geometry)]


_BUILDERS: dict[str, Callable[..., list[Module]]] = {
    "dense": _build_dense,
    "lstm": _build_lstm,
    "dropout": _build_dropout,
    "activation": _build_activation,
    "convolution": _build_convolution,
    "pooling": _build_pooling,
}


def _build_modules(shape: Shape, config: LayerConfig, is_last: bool) -> list[Module]:
    if isinstance(config, Module):
        return [config]
    if not isinstance(config, Mapping) or "type" not in config:
        raise TypeError(f'expected a dict such as {{"type": "dense", ...}}, got {config!r}')
    if "loss" in config and not is_last:
        raise ValueError("only the last config may name the loss")
    build = _BUILDERS[_normalize_choice("type", config["type"], _BUILDERS)]
    settings = {key: config[key] for key in config if key not in ("type", "name", "loss")}
    parameters = dict(list(inspect.signature(build).parameters.items())[1:])
    for key in settings.keys() - parameters.keys():
        raise ValueError(
            f"{config['type']} has no setting {key!r}. {format_suggestion(key, parameters)}"
        )
    for key in parameters.keys() - settings.keys():
        if parameters[key].default is inspect.Parameter.empty:
            raise ValueError(f"{config['type']} needs {key!r}")
    modules = build(shape, **settings)
    if "name" in config:
        named = next((module for module in modules if module.parameters()[0]), modules[0])
        named.name = str(config["name"])
    return modules


def build_network(shape: Shape, configs: Sequence[LayerConfig]) -> Module:
    """The Sequential of `configs`, for samples of `shape`."""
    network = layers.Sequential()
    for index, config in enumerate(configs):
        with prefix_errors(f"Model: configs[{index}]: "):
            for module in _build_modules(shape, config, index == len(configs) - 1):
                shape = predict(module, np.zeros((2, *shape), np.float32)).shape[1:]
                network.add(module)
    return network.clearState()
