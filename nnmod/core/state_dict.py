"""A model's parameters and buffers by name, with keys like those of PyTorch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optim.array_like import convert_array_like
from optim.runtime import Array, is_array, to_host

from .component import is_user_defined
from .devices import copy_into
from .multipliers import get_layer_name
from .views import get_address

if TYPE_CHECKING:
    from .module import Module

type _Path = tuple[str, ...]

_IGNORED_NAME = "num_batches_tracked"  # PyTorch's batch normalization reads it only for its average


class UnmatchedKeys(NamedTuple):
    """The model's keys that had no array, and the arrays' keys that the model lacks."""

    missing: list[str]
    unexpected: list[str]


def create_state_dict(model: Module) -> dict[str, np.ndarray]:
    arrays = _collect_named_arrays(model)
    return {key: np.array(to_host(array), order="C") for key, array in arrays.items()}


def load_state_dict(model: Module, arrays: Mapping[str, ArrayLike], strict: bool) -> UnmatchedKeys:
    """Validate and convert every array, and only then write them."""
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"loadStateDict: arrays must be a dict from keys to arrays, got {type(arrays).__name__}"
            "; read a file with nn.load, and get a module's arrays with stateDict()"
        )
    destinations = _collect_named_arrays(model)
    problems = []
    updates: dict[object, tuple[str, np.ndarray]] = {}  # by memory location, so ties appear once
    for key in filter(arrays.__contains__, destinations):
        try:
            values = _convert_values(arrays[key], destinations[key])
        except (TypeError, ValueError) as error:
            problems.append(f"{key!r}: {error}")
            continue
        first_key, first = updates.setdefault(_get_location(destinations[key]), (key, values))
        if first is not values and not np.array_equal(first, values, equal_nan=True):
            problems.append(f"{key!r}: the model ties it to {first_key!r}, but their values differ")
    # A file may store tied weights under one of their keys only.
    covered = {_get_location(array) for key, array in destinations.items() if key in arrays}
    unmatched = UnmatchedKeys(
        [key for key, array in destinations.items() if _get_location(array) not in covered],
        [
            key
            for key in arrays
            if key not in destinations and str(key).rpartition(".")[2] != _IGNORED_NAME
        ],
    )
    if strict:
        problems += [f"{key!r}: missing from the arrays" for key in unmatched.missing]
        problems += [f"{key!r}: not a key of the model" for key in unmatched.unexpected]
    elif destinations and not covered:
        problems.append(
            f"no key matches; the model has keys such as {next(iter(destinations))!r}, "
            f"and the arrays {next(iter(arrays), None)!r}"
        )
    if problems:
        lines = ["loadStateDict: the arrays do not fit the model, which is unchanged:", *problems]
        hint = "\nWith strict=False, missing and unexpected keys are skipped."
        raise ValueError("\n  ".join(lines) + (hint if strict and any(unmatched) else ""))
    for key, values in updates.values():
        copy_into(destinations[key], values)
    return unmatched


def _convert_values(value: ArrayLike, destination: Array) -> np.ndarray:
    """A host copy in the dtype of `destination`. A copy, as `value` may be one of the model's."""
    values = to_host(convert_array_like(value))
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise TypeError(f"expected real numbers, got dtype {values.dtype}")
    if values.shape != destination.shape:
        raise ValueError(f"expected shape {destination.shape}, got {values.shape}")
    if not getattr(destination.flags, "writeable", True):
        raise ValueError("the model's array is read-only")
    return values.astype(destination.dtype)


def _get_location(array: Array) -> object:
    """A value that is equal for equal views of the same memory."""
    return (get_address(array), array.shape, array.strides) if array.size else id(array)


def _collect_named_arrays(model: Module) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for path, array in _iter_arrays(model, ()):
        key = ".".join(filter(None, path))
        if arrays.setdefault(key, array) is not array:
            raise ValueError(f"two arrays have the key {key!r}; give their layers distinct names")
    return arrays


def _iter_arrays(module: Module, prefix: _Path) -> Iterator[tuple[_Path, Array]]:
    """The parameters, then the buffers, then the arrays of the children."""
    if module._overrides_parameters():
        parameter_ids = set(map(id, (module.parameters() or [[]])[0]))
        leaves = _iter_leaves(module._get_settings(), prefix)
        yield from ((path, leaf) for path, leaf in leaves if id(leaf) in parameter_ids)
    own_names = () if module._overrides_parameters() else module.parameterNames
    attributes = {name: getattr(module, name, None) for name in (*own_names, *module.bufferNames)}
    yield from ((path, leaf) for path, leaf in _iter_leaves(attributes, prefix) if is_array(leaf))
    for path, child in _iter_children(module):
        yield from _iter_arrays(child, prefix + path)


def _iter_children(module: Module) -> Iterator[tuple[_Path, Module]]:
    """Each child under its name, or else the attribute that holds it, or else its position."""
    children = module._get_children()
    attributes = module._get_settings()
    listed_modules = attributes.pop("modules", None)
    attribute_paths: dict[int, _Path] = {}
    if listed_modules is None or is_user_defined(type(module)):
        for path, leaf in _iter_leaves(attributes, ()):
            attribute_paths.setdefault(id(leaf), path)
    positions = [str(index) for index in range(len(children))]
    if listed_modules is not None and is_user_defined(type(module)):  # `children` has no repeats
        paths_by_id = {id(leaf): path for path, leaf in _iter_leaves(listed_modules, ())}
        positions = [".".join(paths_by_id.get(id(child), ())) for child in children]
    name_counts = Counter(map(get_layer_name, {id(child): child for child in children}.values()))
    for position, child in zip(positions, children, strict=True):
        path = attribute_paths.get(id(child), (position,))
        name = get_layer_name(child)
        is_usable = name == "" or name_counts[name] == 1
        yield (*path[:-1], name) if name is not None and is_usable else path, child


def _iter_leaves(value: object, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """The values inside nested lists, tuples and dicts, with their indices and keys."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_leaves(item, (*path, str(key)))
    else:
        yield path, value
