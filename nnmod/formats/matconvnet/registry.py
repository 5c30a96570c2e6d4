"""Lets users add layer types to the MatConvNet reader."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from optim.validation import require_integer

from ...core.module import Module
from .converters import Channels, Conversion, register_converter
from .records import LayerRecord, Struct, normalize_type


@dataclass(frozen=True)
class Layer:
    """A stored layer, as a registered converter receives it."""

    name: str
    options: Struct
    """A simplenn layer's struct or a DagNN layer's `block`, as `nn.data.readMat` returns it."""
    weights: list[np.ndarray | None]
    """The parameters, each H x W x C x N array as (N, C, H, W). An empty one is None."""


def register[Function: Callable[[Layer], Module]](
    *types: str, inputCount: int = 1, keepsChannels: bool = False
) -> Callable[[Function], Function]:
    """Decorate `convert(layer)`, which returns the module for a stored `Layer` of one of `types`.

    Case and the prefix "dagnn." are ignored. With an `inputCount` above 1, which only DagNN allows,
    the module gets a list. `keepsChannels` declares that the output has as many channels as the
    first input; without it, the next convolution is taken to have one group.
    """
    if not types or not all(isinstance(name, str) for name in types):
        raise TypeError(f'register takes layer types, as in @register("swish"); got {types!r}')
    count = require_integer("inputCount", inputCount)

    def add_converter(converter: Function) -> Function:
        @register_converter(*map(normalize_type, types), input_counts=(count, count))
        def convert_record(record: LayerRecord, inputs: list[Channels]) -> Conversion:
            parameters = record.parameters if any(record.parameters) else []
            weights = [
                parameter.to_nchw().astype(record.dtype, order="C") if parameter else None
                for parameter in parameters
            ]
            module = converter(Layer(record.name, record.options, weights))
            if not isinstance(module, Module):
                raise ValueError(f"its registered converter must return a module, got {module!r}")
            return [module], inputs[0] if keepsChannels else Channels()

        return converter

    return add_converter
