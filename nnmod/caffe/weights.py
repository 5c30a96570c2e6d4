"""Transferring weights between nets and stored blobs, matching layers by name."""

from collections.abc import Collection

import numpy as np

from ..core.devices import copy_into
from ..core.module import Module
from .blobs import Blob, collect_blobs, collect_net_blobs, collect_unique_blobs
from .files import StoredLayer, Weights, reshape_stored_blob
from .net_layers import collect_layers

_NORMALIZATION_TYPES = ("BatchNorm", "BN", "Normalize")


def assign_weights(net: Module, weights: Weights, partial: bool) -> list[str]:
    """Copy `weights` into `net`, and return the names of the layers that received none.

    Such layers are an error unless `partial` is true. After an error, no weight has changed.
    """
    layers = collect_net_blobs(net)
    unique_keys = collect_unique_blobs(net).keys()
    normalizations = {
        layer.name for layer in collect_layers(net) if layer.type_name in _NORMALIZATION_TYPES
    }
    assignments = []
    errors = []
    for name, blobs in layers.items():
        if name in weights:
            required = [index for index in range(len(blobs)) if (name, index) in unique_keys]
            stored = weights[name]
            if name in normalizations:
                stored = _convert_normalization_blobs(blobs, stored)
            try:
                assignments += _match_blobs(blobs, stored, required)
            except ValueError as error:
                errors.append(f"layer {name!r}: {error}; to reinitialize the layer, rename it")
    assigned_addresses = {blob.address for blob, _ in assignments}
    missing = [
        name
        for name, blobs in layers.items()
        if name not in weights and any(blob.address not in assigned_addresses for blob in blobs)
    ]
    if missing and not partial:
        unused = [name for name in weights if name not in layers]
        errors.append(
            f"there are no weights for {missing}"
            + (f", while those of {unused} are unused" if unused else "")
            + "; correct the names, or pass partial=True to initialize those layers with fillers"
        )
    if errors:
        raise ValueError(". ".join(errors))
    for blob, values in assignments:
        copy_into(blob.data, values)
    return missing


def _convert_normalization_blobs(
    blobs: list[Blob], stored: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """Forks store a vector as (C,), (1, C) or (1, C, 1, 1), and NVCaffe has two orders of blobs."""
    if stored.keys() != set(range(len(blobs))):
        return stored
    arrays = [stored[index] for index in range(len(blobs))]
    if len(arrays) == 5 and arrays[4].size == 1 < arrays[2].size:  # DIGITS: scale and bias first
        arrays = arrays[2:] + arrays[:2]
    return {
        index: array.reshape(blob.shape) if array.squeeze().shape == (blob.data.size,) else array
        for index, (blob, array) in enumerate(zip(blobs, arrays, strict=True))
    }


def _match_blobs(
    blobs: list[Blob], stored: dict[int, np.ndarray], required_indices: Collection[int]
) -> list[tuple[Blob, np.ndarray]]:
    if not set(required_indices) <= stored.keys() <= set(range(len(blobs))):
        raise ValueError(f"the file has {len(stored)} blobs, but the net needs {len(blobs)}")
    return [
        (blobs[index], reshape_stored_blob(values, blobs[index].shape))
        for index, values in stored.items()
    ]


def share_weights(net: Module, owner_net: Module) -> None:
    """Make each layer of `net` use the memory of the layer of the same name in `owner_net`."""
    layers = collect_net_blobs(net)
    owners: dict[int, Blob] = {}  # by address, so that tied layers within `net` stay tied
    for name, owner_blobs in collect_net_blobs(owner_net).items():
        if name not in layers:
            continue
        shapes = [blob.shape for blob in layers[name]]
        owner_shapes = [blob.shape for blob in owner_blobs]
        if shapes != owner_shapes:
            raise ValueError(
                f"layer {name!r} has blobs of {shapes} in one net, but {owner_shapes} in the other"
            )
        owners.update(zip((blob.address for blob in layers[name]), owner_blobs, strict=True))
    for blob, address in [(blob, blob.address) for blobs in layers.values() for blob in blobs]:
        if address in owners:
            blob.share_with(owners[address])


def export_layers(net: Module, include_gradients: bool) -> list[StoredLayer]:
    """The contents of a weights file. It lists layers without blobs too, for model viewers."""
    unique_keys = collect_unique_blobs(net).keys()
    stored_layers = []
    for layer in collect_layers(net):
        if not layer.is_source:
            blobs = collect_blobs(layer.module)
            stored_layers.append(
                StoredLayer(
                    name=layer.name,
                    type_name=layer.type_name,
                    tops=layer.tops,
                    blobs=[blob.data for blob in blobs],
                    gradients=[blob.diff for blob in blobs] if include_gradients else [],
                    is_owner=[(layer.name, index) in unique_keys for index in range(len(blobs))],
                )
            )
    return stored_layers
