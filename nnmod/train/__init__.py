"""Training without writing the loop: `fit`, `Model`, and data parallelism across processes."""

from . import serialization  # noqa: F401 (registers the schemas)
from .averaging import ExponentialMovingAverage
from .distributed import allReduced, myShare, numRanks, rank, synchronize
from .fitting import fit
from .model import Model
from .prediction import predict

__all__ = [
    "ExponentialMovingAverage",
    "Model",
    "allReduced",
    "fit",
    "myShare",
    "numRanks",
    "predict",
    "rank",
    "synchronize",
]
