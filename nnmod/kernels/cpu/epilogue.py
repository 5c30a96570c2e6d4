"""A residual sum and a clamp that a kernel applies as it stores, which saves passes over memory."""

import math
from typing import Any, NamedTuple

import numpy as np

from optim.runtime import Array, formula
from optim.runtime.cpu.atomics import Pointer
from optim.runtime.cpu.compiler import inline
from optim.runtime.cpu.vectors import full, maximum, minimum

type Bounds = tuple[float, float]

UNBOUNDED = -math.inf, math.inf


class Epilogue(NamedTuple):
    """out = clip(result + addend, *bounds). `addend` has the shape and the strides of `out`."""

    addend: np.ndarray | None = None
    bounds: Bounds | None = None


NO_EPILOGUE = Epilogue()


@inline
def clamp_vector(vector: Any, like: Pointer, bounds: Bounds, lanes: int) -> Any:
    """NaN stays NaN, because `maximum` and `minimum` then return their second operand."""
    return minimum(full(like, bounds[1], lanes), maximum(full(like, bounds[0], lanes), vector))


@formula
def finish_result(result: Array, addend: Array | None, *bounds: float) -> Array:
    result = result if addend is None else result + addend
    return np.clip(result, bounds[0], bounds[1]) if bounds else result


def apply_epilogue(out: np.ndarray, epilogue: Epilogue) -> None:
    """A separate pass, for an algorithm that cannot apply it by itself."""
    if epilogue.addend is not None or epilogue.bounds:
        finish_result(out, epilogue.addend, *(epilogue.bounds or ()), out=out)
