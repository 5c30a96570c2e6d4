"""Caffe's HDF5 files. Blob `i` of a layer is the dataset `data/<layer name>/<i>`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from optim.files import PathLike, atomic_write
from optim.runtime import to_host

from ...data.hdf5_files import open_hdf5
from .records import SolverState, StoredLayer, Weights

if TYPE_CHECKING:
    from h5py import Group

MAX_COMPRESSION_RATIO = 1000  # about the best that gzip achieves


def is_hdf5(path: PathLike) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"\x89HDF"


def read_weights(path: PathLike) -> Weights | None:
    """The blobs in a `.caffemodel.h5`, or None if the file has no `data` group."""
    import h5py

    weights: Weights = {}

    def add_blob(name: str, item: object) -> None:
        layer_name, _, index = name.rpartition("/")  # the layer name may contain slashes
        if isinstance(item, h5py.Dataset) and index.isdecimal():
            weights.setdefault(layer_name, {})[int(index)] = _read_dataset(item)

    with open_hdf5(Path(path)) as file:
        group = _get_member(file, "data")
        if not isinstance(group, h5py.Group):
            return None
        group.visititems(add_blob)
    return weights


def validate_layer_names(layers: Sequence[StoredLayer]) -> None:
    """Reject layers with blobs that would not be read back under the same name."""
    if names := [layer.name for layer in _find_unstorable_layers(layers) if layer.blobs]:
        raise ValueError(
            f"the layer names {names} cannot be stored as HDF5 group paths; "
            "rename those layers, or use the binary format"
        )


def write_weights(path: PathLike, layers: Sequence[StoredLayer]) -> None:
    import h5py

    validate_layer_names(layers)
    skipped_names = {layer.name for layer in _find_unstorable_layers(layers)}
    with atomic_write(path) as temporary, h5py.File(temporary, "w") as file:
        data = file.create_group("data")
        for layer in layers:
            if layer.name in skipped_names:
                continue
            group = data.require_group(layer.name) if layer.name else data
            for index, array in enumerate(layer.blobs):
                if layer.is_owner[index]:
                    group[str(index)] = to_host(array)
            for index, gradient in enumerate(layer.gradients):
                file[f"diff/{layer.name}/{index}"] = to_host(gradient)


def read_state(path: PathLike) -> SolverState | None:
    """The contents of a `.solverstate.h5`, or None if the file has no `history` group."""
    import h5py

    with open_hdf5(Path(path)) as file:
        group = _get_member(file, "history")
        if not isinstance(group, h5py.Group):
            return None
        return SolverState(
            iter=int(_read_dataset(_get_member(file, "iter")).item()),
            learned_net=os.fsdecode(_read_dataset(_get_member(file, "learned_net"), "SO").item()),
            history=[_read_dataset(_get_member(group, str(index))) for index in range(len(group))],
            current_step=int(_read_dataset(_get_member(file, "current_step")).item()),
        )


def write_state(path: PathLike, state: SolverState) -> None:
    import h5py

    weights_path = os.fsencode(state.learned_net)
    with atomic_write(path) as temporary, h5py.File(temporary, "w") as file:
        file["iter"] = np.array([state.iter], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        # Caffe expects a null-terminated string.
        file["learned_net"] = np.array(weights_path, f"S{len(weights_path) + 1}")
        group = file.create_group("history")
        for index, array in enumerate(state.history):
            group[str(index)] = to_host(array)


def _find_unstorable_layers(layers: Sequence[StoredLayer]) -> list[StoredLayer]:
    """The layers whose name HDF5 would normalize, or would resolve to another layer's dataset."""
    dataset_paths = {
        f"{layer.name}/{index}".removeprefix("/")
        for layer in layers
        for index in range(len(layer.blobs))
    }

    def is_storable(name: str) -> bool:
        parts = name.split("/") if name else []
        prefixes = ("/".join(parts[: count + 1]) for count in range(len(parts)))
        is_normalized = "\0" not in name and "" not in parts and "." not in parts
        return is_normalized and dataset_paths.isdisjoint(prefixes)

    return [layer for layer in layers if not is_storable(layer.name)]


def _get_member(group: Group, name: str) -> object:
    """The member `name`, or None. Soft and external links could lead to other files."""
    import h5py

    return group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None


def _read_dataset(dataset: object, dtype_kinds: str = "fiu") -> np.ndarray:
    """The values of a dataset that is stored within its own file."""
    import h5py

    if (
        not isinstance(dataset, h5py.Dataset)
        or dataset.shape is None
        or dataset.dtype.kind not in dtype_kinds
        or dataset.external
        or dataset.is_virtual
    ):
        raise ValueError(f"expected a dataset of numbers, found {dataset}")
    file_size = dataset.file.id.get_filesize()
    if dataset.nbytes > MAX_COMPRESSION_RATIO * file_size:
        raise ValueError(
            f"{dataset.name} declares {dataset.nbytes} bytes, far beyond the file's {file_size}"
        )
    return np.asarray(dataset[()])
