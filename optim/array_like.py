"""Conversion of array-like objects, such as a DataFrame or Series, without importing pandas."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from .runtime import Array, is_array

if TYPE_CHECKING:
    import pandas as pd


def is_array_like(value: object) -> bool:
    """Whether `value` is an array, or an object with axes that converts itself to one array.

    Lists, tuples and scalars are not array-like.
    """
    return is_array(value) or (hasattr(value, "__array__") and bool(getattr(value, "shape", ())))


def convert_array_like(value: object) -> Array:
    """`value` as an array. A CuPy array stays on its device.

    Unlike `np.asarray`, this gives a numeric dtype for a DataFrame that mixes numeric, boolean and
    nullable columns. Missing values become NaN, and a non-numeric column raises TypeError.
    """
    if is_array(value):
        return np.asarray(value) if isinstance(value, np.ndarray) else value
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, pandas.Series):
        return _convert_series(value)
    if pandas is not None and isinstance(value, pandas.DataFrame):
        dtypes = set(value.dtypes)
        if not all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
            return np.stack([_convert_series(column) for _, column in value.items()], axis=1)
    return np.asarray(value)


def _convert_series(series: pd.Series) -> np.ndarray:
    if series.dtype.kind == "b" and series.hasnans:
        return series.to_numpy(np.float32, na_value=np.nan)
    array = np.asarray(series.infer_objects())
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"expected real numbers, but the column {series.name!r} has dtype {series.dtype}; "
            "encode it as numbers or drop it"
        )
    return array
