"""A common representation for the layers of simplenn and DagNN."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optim.runtime import Shape

from ...data.matlab import Opaque, as_list

type Struct = dict[str, Any]


@dataclass
class Parameter:
    """A learned array, in MATLAB's axis order. Layers that share it hold the same object."""

    value: object
    learning_rate: float
    weight_decay: float
    # Caches that let such layers share the converted arrays too.
    arrays_by_shape: dict[Shape, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    statistics_by_eps: dict[float, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def to_nchw(self) -> np.ndarray:
        """The value as (N, C, H, W), including the trailing axes of size 1 that MATLAB drops."""
        if isinstance(self.value, Opaque):
            raise ValueError(
                f"the weights are a MATLAB object ({self.value.kind}). If they were on a GPU, "
                "save the network again after vl_simplenn_move(net, 'cpu') or net.move('cpu')"
            )
        array = _as_real_array(self.value)
        if array is None or array.ndim > 4:
            raise ValueError("the weights are not an array of real numbers with up to four axes")
        return array.reshape(array.shape + (1,) * (4 - array.ndim)).transpose(3, 2, 0, 1)


@dataclass
class LayerRecord:
    """One layer. `options` is a simplenn layer's struct, or a DagNN layer's `block`."""

    name: str
    type: str
    options: Struct
    parameters: list[Parameter | None]
    inputs: list[str]
    outputs: list[str]
    dtype: str = "float32"

    @property
    def normalized_type(self) -> str:
        return normalize_type(self.type)

    def get_parameter(self, index: int) -> Parameter | None:
        return self.parameters[index] if index < len(self.parameters) else None

    def require_parameter(self, index: int) -> Parameter:
        if (parameter := self.get_parameter(index)) is None:
            raise ValueError(f"weight array {index} is missing or empty; was it initialized?")
        return parameter

    def get_numbers(
        self, name: str, default: float | list[float] | None, *counts: int
    ) -> list[float]:
        """An option that holds any of `counts` numbers. Without a default it must be present."""
        if _is_empty(value := self.options.get(name)):
            if default is None:
                raise ValueError(f"it has no field {name!r}")
            return default if isinstance(default, list) else [default]
        array = _as_real_array(value)
        if array is None or array.size not in counts or not np.isfinite(array).all():
            expected = " or ".join(map(str, counts))
            raise ValueError(f"{name} must be {expected} finite numbers, got {value!r:.80}")
        return array.ravel(order="F").astype(float).tolist()

    def get_number(self, name: str, default: float | None) -> float:
        return self.get_numbers(name, default, 1)[0]

    def get_sizes(self, name: str, default: int | None, count: int, minimum: int = 1) -> list[int]:
        """[vertical, horizontal] or [top, bottom, left, right]. Fewer numbers are repeated."""
        values = self.get_numbers(name, default, *sorted({1, min(2, count), count}))
        if any(value % 1 or value < minimum for value in values):
            raise ValueError(f"{name} must be integers of at least {minimum}, got {values}")
        return [int(value) for value in values for _ in range(count // len(values))]

    def require_default(self, name: str, default: float | None = None) -> None:
        """Reject an option that would change the output and that nnmod does not implement."""
        value = self.options.get(name)
        if not _is_empty(value) and not np.all(value == default):
            raise ValueError(f"the option {name} is not supported, and has the value {value!r:.80}")

    def uses_average_pooling(self) -> bool:
        method = self.options.get("method", "max")
        if not isinstance(method, str) or method.lower() not in ("max", "avg"):
            raise ValueError(f"method must be 'max' or 'avg', got {method!r}")
        return method.lower() == "avg"


def normalize_type(layer_type: str) -> str:
    return layer_type.lower().removeprefix("dagnn.")


def read_simplenn_layers(net: Struct) -> list[LayerRecord]:
    records = []
    for index, layer in enumerate(_get_structs(net, "layers", ["type"])):
        name = layer.get("name")
        if not isinstance(name, str) or not name:
            name = f"layer{index + 1}"  # as vl_simplenn_tidy names it
        values = as_list(layer.get("weights", [])) or [layer.get("filters"), layer.get("biases")]
        rates = _read_multipliers(layer, "learningRate")
        decays = _read_multipliers(layer, "weightDecay")
        parameters = [
            _create_parameter(value, rates.get(i), decays.get(i)) for i, value in enumerate(values)
        ]
        inputs = [f"x{index}"]
        outputs = [f"x{index + 1}"]
        records.append(LayerRecord(name, layer["type"], layer, parameters, inputs, outputs))
    return records


def read_dag_layers(net: Struct) -> list[LayerRecord]:
    parameters_by_name = {
        entry["name"]: _create_parameter(*map(entry.get, ("value", "learningRate", "weightDecay")))
        for entry in _get_structs(net, "params", ["name"])
    }
    records = []
    for layer in _get_structs(net, "layers", ["type", "name"]):
        inputs = _get_names(layer, "inputs")
        outputs = _get_names(layer, "outputs")
        names = _get_names(layer, "params")
        if missing := [name for name in names if name not in parameters_by_name]:
            raise ValueError(f"layer {layer['name']!r} uses {missing}, which are not in params")
        block = layer["block"] if isinstance(layer.get("block"), dict) else {}
        parameters = [parameters_by_name[name] for name in names]
        records.append(
            LayerRecord(layer["name"], layer["type"], block, parameters, inputs, outputs)
        )
    return records


def _get_structs(net: Struct, name: str, string_fields: Sequence[str]) -> list[Struct]:
    """The entries of a cell or struct array, each of which must have `string_fields`."""
    entries = as_list(net.get(name, []))
    for number, entry in enumerate(entries, 1):
        is_struct = isinstance(entry, dict)
        if not is_struct or not all(isinstance(entry.get(key), str) for key in string_fields):
            expected = " and a ".join(string_fields)
            raise ValueError(f"{name}({number}) is not a struct with a {expected}")
    return entries


def _get_names(layer: Struct, key: str) -> list[str]:
    names = as_list(layer.get(key, []))
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"the {key} of layer {layer['name']!r} are not strings")
    return names


def _read_multipliers(layer: Struct, key: str) -> dict[int, object]:
    """By parameter index. Old files have fields such as filtersLearningRate instead of a vector."""
    suffix = key[0].upper() + key[1:]
    multipliers = {0: layer.get(f"filters{suffix}"), 1: layer.get(f"biases{suffix}")}
    if (vector := _as_real_array(layer.get(key))) is not None:
        multipliers.update(enumerate(vector.reshape(-1, 1)))
    return dict(multipliers)


def _create_parameter(
    value: object, learning_rate: object, weight_decay: object
) -> Parameter | None:
    if _is_empty(value):
        return None
    return Parameter(value, _convert_multiplier(learning_rate), _convert_multiplier(weight_decay))


def _convert_multiplier(value: object) -> float:
    array = _as_real_array(value)
    return float(array.flat[0]) if array is not None and array.size else 1.0


def _as_real_array(value: object) -> np.ndarray | None:
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" else None


def _is_empty(value: object) -> bool:
    return not value.size if isinstance(value, np.ndarray) else value in (None, "", [])
