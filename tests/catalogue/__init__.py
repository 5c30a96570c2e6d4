"""Every public module, with an input. test_catalogue.py runs the same checks on each.

Each file in this package defines a list `ENTRIES`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Entry:
    build: Callable  # creates the module
    input: object  # a shape, a function of a random generator, or a list of those for a table
    per_sample: bool = True  # the first axis is the batch, and each sample alone gives its row
    differentiable: bool = True  # False if, by design, backward is not the output's derivative

    def draw(self, seed, dtype=np.float64):
        """A random input."""
        generator = np.random.default_rng(seed)

        def draw_tree(spec):
            if isinstance(spec, list):
                return [draw_tree(item) for item in spec]
            array = spec(generator) if callable(spec) else generator.normal(size=spec)
            return array.astype(dtype) if array.dtype.kind == "f" else array

        return draw_tree(self.input)


def positive(*shape):
    """The input specification for floats in [0.5, 2)."""
    return lambda generator: generator.uniform(0.5, 2, shape)


def indices(count, *shape):
    """The input specification for integers in [0, count)."""
    return lambda generator: generator.integers(0, count, shape)


def entries():
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return [entry for module in modules for entry in module.ENTRIES]
