"""The paths and formats of a solver's snapshots."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from optim.runtime import Array

from .files import StoredLayer, binary, hdf5
from .log import logger
from .prototxt import Definition, locate_errors
from .schema import get_enum_name


class SnapshotPlan(NamedTuple):
    weights_path: str
    state_path: str
    format_name: str  # as in Caffe's log


def plan_snapshot(
    solver: Definition,
    iteration: int,
    net_name: str,
    layers: Sequence[StoredLayer],
    history: Sequence[Array],
) -> SnapshotPlan:
    """Choose a format that can be read back, and verify that the files can be written.

    A snapshot that exceeds the size limit of the binary format is written as HDF5.
    """
    stem = f"{_get_prefix(solver)}_iter_{iteration}"
    _validate_directory(solver, os.path.dirname(stem) or ".")
    weights_path = f"{stem}.caffemodel"
    state_path = f"{stem}.solverstate"
    if get_enum_name(solver.message, "snapshot_format") != "HDF5":
        size = max(
            binary.estimate_weights_size(net_name, layers),
            binary.estimate_file_size(history, [weights_path]),
        )
        if size <= binary.MAX_FILE_BYTES:
            return SnapshotPlan(weights_path, state_path, "binary proto")
        logger.warning(
            "Snapshots are written as HDF5: they need %d bytes, and a binary proto file is "
            "limited to 2 GB",
            size,
        )
    with locate_errors(solver.get_location("snapshot_format")):
        hdf5.validate_layer_names(layers)
    return SnapshotPlan(f"{weights_path}.h5", f"{state_path}.h5", "HDF5")


def _get_prefix(solver: Definition) -> str:
    prefix = solver.message.snapshot_prefix
    solver_path = Path(solver.file)
    if os.path.isdir(prefix):
        return os.path.join(prefix, solver_path.stem)
    return prefix or str(solver_path.with_suffix(""))


def _validate_directory(solver: Definition, directory: str) -> None:
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise type(error)(
            f"{solver.get_location('snapshot_prefix')}: cannot write snapshots in {directory} "
            f"({error.strerror}); create that directory, or change snapshot_prefix"
        ) from error
