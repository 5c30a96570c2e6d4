"""Converting the arguments of a NumPy function, of which at least one is a symbol."""

import numpy as np
from numpy.typing import DTypeLike

from ...trees import iter_leaves
from ..graph import ExpressionGraph
from ..symbol import Symbol


def find_graph(*arguments: object) -> ExpressionGraph:
    return next(leaf.graph for leaf in iter_leaves(arguments) if isinstance(leaf, Symbol))


def convert_to_symbols(*arguments: object) -> list[Symbol]:
    return list(map(find_graph(*arguments).to_symbol, arguments))


def require_float_dtype(function_name: str, dtype: DTypeLike | None) -> None:
    """Any float dtype stands for that of the model."""
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise TypeError(f"np.{function_name} supports only a float dtype, got {np.dtype(dtype)}")
