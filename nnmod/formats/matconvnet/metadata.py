"""Converts a model file's metadata to values that `nn.save` can store."""

import numpy as np

from ...core.module import Module
from ...data.matlab import Opaque
from .records import Struct

_STRUCTURE_FIELDS = ("layers", "params", "vars", "meta")
_MAX_LIST_LENGTH = 16


def attach_metadata(model: Module, net: Struct, other_variables: Struct) -> None:
    """Set `meta`, `meanImage` and `variables`."""
    meta = _collect_metadata(net)
    # A checkpoint's solver state is as large as the network, and useless to another trainer.
    variables = {name: value for name, value in other_variables.items() if name != "state"}
    vars(model).update(
        meta=_simplify_value(meta, {}),
        meanImage=_convert_mean_image(_get_nested_field(meta, "normalization", "averageImage")),
        variables=_simplify_value(variables, {}),
    )


def get_declared_channel_count(net: Struct) -> int | None:
    """The number of input channels, if the metadata has it."""
    meta = _collect_metadata(net)
    for size in (meta.get("inputSize"), _get_nested_field(meta, "normalization", "imageSize")):
        if isinstance(size, np.ndarray) and size.size > 2 and 1 <= size.flat[2].real < np.inf:
            return int(size.flat[2].real)
    return None


def _collect_metadata(net: Struct) -> Struct:
    """Old files store `classes` and `normalization` beside `layers`, and new ones in `meta`."""
    top_level = {name: value for name, value in net.items() if name not in _STRUCTURE_FIELDS}
    return top_level | (net["meta"] if isinstance(net.get("meta"), dict) else {})


def _get_nested_field(value: object, *names: str) -> object:
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _convert_mean_image(mean: object) -> np.ndarray | None:
    if not isinstance(mean, np.ndarray) or not mean.size or mean.ndim > 3:
        return None
    if mean.size == max(mean.shape):  # one colour, as a row, a column or a pixel
        return mean.reshape(-1, 1, 1).astype(np.float32)
    return np.atleast_3d(mean).transpose(2, 0, 1).astype(np.float32, order="C")


def _simplify_value(value: object, memo: dict[int, object]) -> object:
    """Scalars become numbers, and short vectors lists. `memo` keeps shared cells shared."""
    if isinstance(value, Opaque):
        return f"<{value.kind}>"
    if isinstance(value, np.ndarray):
        return _simplify_array(value)
    if isinstance(value, list) and id(value) not in memo:
        memo[id(value)] = [_simplify_value(item, memo) for item in value]
    if isinstance(value, dict) and id(value) not in memo:
        memo[id(value)] = {name: _simplify_value(item, memo) for name, item in value.items()}
    return memo.get(id(value), value)


def _simplify_array(array: np.ndarray) -> object:
    is_short = array.size == 0 or array.size == max(array.shape) <= _MAX_LIST_LENGTH
    if not is_short or array.dtype.kind == "c":
        return array
    items = [int(n) if type(n) is float and n.is_integer() else n for n in array.ravel().tolist()]
    return items[0] if len(items) == 1 else items
