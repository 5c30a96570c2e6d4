"""The schema tables, which register themselves on import."""

from . import core, criterions, layers, matconvnet, onnx, torch7  # noqa: F401
