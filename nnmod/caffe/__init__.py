"""Caffe's nets, solvers and files. Public names are spelled as in pycaffe."""

from . import layers as layers
from . import onnx_converters, onnx_detection, serialization  # noqa: F401 (for their registrations)
from .files import read_blob, write_blob
from .images import prepare_image
from .loading import load_net
from .net import Net
from .registry import Layer, get_builder, register
from .schema import Filler
from .solver import Solver, get_solver

TRAIN = "TRAIN"
TEST = "TEST"

__all__ = [
    "TEST",
    "TRAIN",
    "Filler",
    "Layer",
    "Net",
    "Solver",
    "get_builder",
    "get_solver",
    "load_net",
    "prepare_image",
    "read_blob",
    "register",
    "write_blob",
]
