"""The contents of Caffe's files, independent of their format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optim.runtime import Array

type Weights = dict[str, dict[int, np.ndarray]]  # by layer name and blob index


class StoredLayer(NamedTuple):
    """One layer of a weights file that is to be written."""

    name: str
    type_name: str
    tops: Sequence[str]
    blobs: Sequence[Array]
    gradients: Sequence[Array]  # one per blob, or empty
    is_owner: Sequence[bool]  # false for a blob that shares the memory of an earlier one


class SolverState(NamedTuple):
    """The fields of Caffe's SolverState message."""

    iter: int
    learned_net: str  # the path of the weights file
    history: Sequence[Array]
    current_step: int
