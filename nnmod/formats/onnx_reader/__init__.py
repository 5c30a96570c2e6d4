"""Reads an ONNX file into a trainable gModule.

parser, tensors   the file -> validated nodes and arrays
patterns          groups of nodes that an exporter wrote for one layer -> one node
initializers      which arrays are parameters
lowering          each node -> built-in layers and `operators`, through a `builder`
modules, program  what runs an operator, and the shape arithmetic in front of it
"""

from .reader import read_onnx

__all__ = ["read_onnx"]
