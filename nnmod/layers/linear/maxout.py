"""The maxout layer (Goodfellow et al., 2013)."""

from ...core.checks import validate_integer
from ...core.module import Module
from ..containers.sequential import Sequential
from ..shape.reductions import Max
from ..shape.reshaping import View
from .dense import Linear

__all__ = ["Maxout"]


class Maxout(Sequential):
    """Each output is the maximum of `maxoutNumber` learned affine functions of the input.

    From (N, inputSize) to (N, outputSize), or one sample. The optional module `preprocess` is
    applied to the (N, maxoutNumber, outputSize) candidates before the maximum is taken.
    """

    def __init__(
        self, inputSize: int, outputSize: int, maxoutNumber: int, preprocess: Module | None = None
    ) -> None:
        maxoutNumber = validate_integer(self, "maxoutNumber", maxoutNumber)
        outputSize = validate_integer(self, "outputSize", outputSize)
        inputSize = validate_integer(self, "inputSize", inputSize)
        super().__init__(
            Linear(inputSize, maxoutNumber * outputSize),
            View(maxoutNumber, outputSize).setNumInputDims(1),
            *([] if preprocess is None else [preprocess]),
            Max(0, 2),
        )
