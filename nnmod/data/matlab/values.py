"""The Python representation of MATLAB values, shared by the readers of both file versions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_DEPTH = 100
MAX_COMPRESSION_RATIO = 1100  # deflate cannot compress by a factor of more than 1032


@dataclass(frozen=True)
class Opaque:
    """A placeholder for a function handle, an object or a sparse matrix."""

    kind: str


def as_list(value: object) -> list[Any]:
    """A cell or struct array as a list. MATLAB stores a struct array of size 1 as a struct."""
    if isinstance(value, np.ndarray) and value.size == 0:
        return []
    return value if isinstance(value, list) else [value]


def unwrap_single[T](items: list[T]) -> T | list[T]:
    return items[0] if len(items) == 1 else items


def decode_utf16_rows(code_units: np.ndarray) -> str | list[str]:
    """A char array as one string per row."""
    if code_units.size == 0:
        return ""
    rows = code_units.astype("<u2", copy=False).reshape(len(code_units), -1, order="F")
    return unwrap_single([row.tobytes().decode("utf-16-le", "replace") for row in rows])


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"cells and structs are nested more than {MAX_DEPTH} deep")
