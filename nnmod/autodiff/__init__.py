"""Modules and criterions whose gradients are derived from their forward computation.

    binding, dependencies   what the user's method reads: attributes, children and globals
    symbol, functions/      NumPy's notation, which builds the expression graph
    graph                   evaluates the graph and fuses runs of elementwise operations
    operations, formulas    each step's forward and backward computation
    reverse                 the backward pass over the steps

All of it uses only formulas, views and `nnmod.kernels`, so the engine traces it like any layer.
"""

from . import functions  # noqa: F401 (registers NumPy's functions)
from .criterion import AutoCriterion
from .module import AutoModule

__all__ = ["AutoCriterion", "AutoModule"]
