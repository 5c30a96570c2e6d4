"""Normalization over the last axes: LayerNorm and RMSNorm."""

from collections.abc import Sequence

from optim.runtime import Array, Shape

from ...core.checks import expect_shape, validate_float, validate_integer
from .standardization import Standardization, StatisticsLayout

__all__ = ["LayerNorm", "RMSNorm"]


class FeatureNormalization(Standardization):
    """The base of layers that normalize the last axes, with parameters of their shape, `size`."""

    size: Shape

    def _configure_features(self, size: int | Sequence[int], eps: float) -> None:
        sizes = size if isinstance(size, tuple | list) and size else [size]
        self.size = tuple(validate_integer(self, "size", entry) for entry in sizes)
        self.eps = validate_float(self, "eps", eps, 0)

    def _get_layout(self, input: Array) -> StatisticsLayout:
        expect_shape(input, (..., *self.size))
        axes = tuple(range(input.ndim - len(self.size), input.ndim))
        return StatisticsLayout(axes, axes)

    def _format_details(self) -> str:
        return f"({'x'.join(map(str, self.size))})"


class LayerNorm(FeatureNormalization):
    """Normalizes each vector of (..., size) by its own mean and variance (Ba et al., 2016).

        y = weight * (x - mean) / sqrt(variance + eps) + bias

    `size` is an integer, or the shape of several last axes. `weight` and `bias` have that shape,
    and start at 1 and 0. Without `affine` there is neither; `bias=False` omits only the bias.
    """

    def __init__(
        self, size: int | Sequence[int], eps: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        self._configure_features(size, eps)
        self._create_parameters(self.size, affine, affine and bias)


class RMSNorm(FeatureNormalization):
    """Divides each vector of (..., size) by its root mean square (Zhang and Sennrich, 2019).

        y = weight * x / sqrt(mean(x^2) + eps)

    `size` is an integer, or the shape of several last axes. `weight` has that shape and starts
    at 1. Without `affine` there is no weight.
    """

    _subtracts_mean = False

    def __init__(self, size: int | Sequence[int], eps: float = 1e-6, affine: bool = True) -> None:
        self._configure_features(size, eps)
        self._create_parameters(self.size, affine, False)
