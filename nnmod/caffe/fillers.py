"""Fillers: Caffe's initializers for blobs."""

import math

import numpy as np

from optim.runtime import Shape

from ..kernels.random import generator
from .schema import Message, get_enum_name

FILLER_TYPES = (
    "constant",
    "uniform",
    "gaussian",
    "positive_unitball",
    "xavier",
    "msra",
    "bilinear",
)


def validate_filler(filler: Message, shape: Shape) -> None:
    """Reject a filler that cannot fill `shape`, even if stored weights make it unnecessary."""
    if filler.type not in FILLER_TYPES:
        raise ValueError(
            f"there is no filler {filler.type!r}; choose from {', '.join(FILLER_TYPES)}"
        )
    if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
        raise ValueError(
            "sparse must be a non-negative count in a gaussian filler, "
            f"got {filler.sparse} in a {filler.type} filler"
        )
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise ValueError(f"the bilinear filler needs square 2-D kernels, got a blob of {shape}")


def draw_values(filler: Message, shape: Shape) -> np.ndarray:
    """Float32 values for a blob of `shape`. The result may be read-only."""
    if filler.type == "constant":
        return np.broadcast_to(np.float32(filler.value), shape)
    if filler.type == "bilinear":
        return np.broadcast_to(_create_bilinear_kernel(shape[3]), shape)
    row_count = shape[0] if shape else 1
    fan = _compute_fan(filler, shape)
    offset, scale = {
        "uniform": (filler.min, filler.max - filler.min),
        "positive_unitball": (1, -1),
        "xavier": (-math.sqrt(3 / fan), 2 * math.sqrt(3 / fan)),
        "gaussian": (filler.mean, filler.std),
        "msra": (0, math.sqrt(2 / fan)),
    }[filler.type]
    sample = generator.standard_normal if filler.type in ("gaussian", "msra") else generator.random
    values = sample((row_count, math.prod(shape) // row_count), np.float32)
    values *= scale
    values += offset
    if filler.type == "positive_unitball":
        values /= values.sum(axis=1, keepdims=True)
    if filler.sparse >= 0:
        values *= generator.random(values.shape, np.float32) < filler.sparse / row_count
    return values.reshape(shape)


def _create_bilinear_kernel(size: int) -> np.ndarray:
    ramp = 1 - abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
    return np.outer(ramp, ramp).astype(np.float32)


def _compute_fan(filler: Message, shape: Shape) -> float:
    output_count, input_count = (*shape, 1, 1)[:2]
    fan_in = math.prod(shape) / output_count
    fan_out = math.prod(shape) / input_count
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[get_enum_name(filler, "variance_norm")]
