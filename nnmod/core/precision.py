"""Trading accuracy for speed on the GPU."""

from ..kernels import precision


def setPrecision(name: str) -> None:
    """Choose how the GPU multiplies float32 matrices and convolves, for all models.

    "float32", the default, is true float32. "tf32" lets tensor cores round the factors to 10 bits
    of mantissa. "bfloat16" lets matrix products round them to 7, and convolutions to 10. Weights,
    results and sums stay float32. The CPU and float64 are not affected.
    """
    if name not in precision.NAMES:
        raise ValueError(f"the precision must be one of {precision.NAMES}, got {name!r}")
    precision.chosen = name
