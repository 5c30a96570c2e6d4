"""Reading and writing Caffe's weights, solver states and single blobs.

Readers detect the binary or HDF5 format from the content. Writers choose it by the suffix `.h5`.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from optim.files import PathLike
from optim.runtime import Array, Shape

from ..prototxt import locate_errors
from . import binary, hdf5
from .records import SolverState, StoredLayer, Weights

__all__ = [
    "SolverState",
    "StoredLayer",
    "Weights",
    "read_blob",
    "read_state",
    "read_weights",
    "reshape_stored_blob",
    "write_blob",
    "write_state",
    "write_weights",
]


def read_blob(path: PathLike) -> np.ndarray:
    """The float32 array in a `.binaryproto` file, such as a mean image of shape (1, C, H, W)."""
    with locate_errors(path):
        return binary.read_blob(path).astype(np.float32)


def write_blob(path: PathLike, array: Array) -> None:
    """Write `array` as a `.binaryproto` file. Caffe expects a mean image to be (1, C, H, W)."""
    binary.write_blob(path, array)


def read_weights(*paths: PathLike) -> Weights:
    """The blobs in `.caffemodel` or `.caffemodel.h5` files. A later file overrides a layer."""
    return {name: blobs for path in paths for name, blobs in _read_weights_file(path).items()}


def _read_weights_file(path: PathLike) -> Weights:
    with locate_errors(path):
        if ".solverstate" in Path(path).suffixes:
            raise ValueError(
                "this is a solver's state. Resume from it with restore() or --snapshot, "
                "or pass the corresponding .caffemodel"
            )
        weights = hdf5.read_weights(path) if hdf5.is_hdf5(path) else binary.read_weights(path)
        if weights is None:
            raise ValueError("this file holds no Caffe layers; expected a .caffemodel")
        return weights


def write_weights(path: PathLike, net_name: str, layers: Sequence[StoredLayer]) -> None:
    if Path(path).suffix == ".h5":
        hdf5.write_weights(path, layers)
    else:
        binary.write_weights(path, net_name, layers)


def read_state(path: PathLike) -> SolverState:
    """The contents of a `.solverstate` or `.solverstate.h5` file."""
    with locate_errors(path):
        state = None
        if ".caffemodel" not in Path(path).suffixes:
            state = hdf5.read_state(path) if hdf5.is_hdf5(path) else binary.read_state(path)
        if state is None or state.iter < 0:
            raise ValueError(
                "this is not a solver's state. Resume from a .solverstate, "
                "or start from weights with copy_from() or --weights"
            )
        return state


def write_state(path: PathLike, state: SolverState) -> None:
    if Path(path).suffix == ".h5":
        hdf5.write_state(path, state)
    else:
        binary.write_state(path, state)


def reshape_stored_blob(values: np.ndarray, shape: Shape) -> np.ndarray:
    """`values` in `shape`. Legacy files pad every shape to four axes with leading ones."""
    is_scalar = values.size == 1 and all(size == 1 for size in shape)
    if values.shape not in (shape, (1,) * (4 - len(shape)) + shape) and not is_scalar:
        raise ValueError(f"the file has the shape {values.shape}, but the net needs {shape}")
    return values.reshape(shape)
