"""The interface of an operator."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, dataclass_transform

import numpy as np

from optim.runtime import Array

MAX_ELEMENT_COUNT = 2**31  # of one tensor

type Gradients = Sequence[Array | None]


class Operator:
    """The fields of a subclass are the ONNX attributes that it supports.

    On the device, integers and booleans are converted to floats, except at `integer_inputs`.
    """

    host_inputs: ClassVar[tuple[int, ...]] = ()
    """The positions of the inputs whose values, such as axes, are read on the host."""
    integer_inputs: ClassVar[tuple[int, ...]] = ()
    is_host_evaluable: ClassVar[bool] = True
    accepts_numbers: ClassVar[bool] = False
    """Whether a constant scalar may be passed as a Python float."""
    needs_truncation: ClassVar[bool] = False
    """Whether integer inputs can give a fractional result, which is then rounded towards zero."""
    compute: Callable[..., Array]
    """The output for traced or real inputs. An omitted input is None."""
    backpropagate: Callable[..., Gradients]
    """From (gradient, output, *inputs), the gradients of the leading inputs. None means zero."""

    def evaluate(self, *inputs: Array) -> Array:
        """The output for NumPy arrays of any dtype, computed on the host."""
        return self.compute(*inputs)

    def infer_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        """The output's element type, from those of the inputs that are present."""
        return dtypes[0]


OPERATORS: dict[str, type[Operator]] = {}


@dataclass_transform()
def register_operator[Subclass: Operator](operator_class: type[Subclass]) -> type[Subclass]:
    """Make the class a dataclass, and the implementation of the ONNX operator of its name."""
    OPERATORS[operator_class.__name__] = dataclasses.dataclass(operator_class)
    return operator_class


def validate_size(shape: Sequence[int]) -> None:
    if math.prod(max(abs(size), 1) for size in shape) > MAX_ELEMENT_COUNT:
        raise ValueError(
            f"a tensor of shape {tuple(shape)} exceeds the limit of {MAX_ELEMENT_COUNT:,} elements"
        )


def to_integers(values: Array) -> list[int]:
    """The elements of a host input."""
    return [int(value) for value in values.ravel().tolist()]


def to_integer(value: Array) -> int:
    return int(value.item())
