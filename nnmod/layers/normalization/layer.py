"""Torch7's layer normalization (Ba, Kiros and Hinton, 2016)."""

from typing import Self

from optim.runtime import Array

from ...core.checks import expect_shape, validate_float, validate_integer
from .standardization import Standardization, StatisticsLayout

__all__ = ["LayerNormalization"]


class LayerNormalization(Standardization):
    """Normalizes each vector of (..., nOutput) by its own mean and variance, as in Torch7.

        y = weight * (x - mean) / sqrt(variance + eps / nOutput) + bias

    As in Torch7, `eps` is added to the sum of squares rather than to the variance. `weight` starts
    at 1, and `bias` at the argument's value. Without `affine` there is neither.

    Each sample's own mean is subtracted. Torch7 subtracts the means of other samples of a batch,
    so the two agree only on single samples.
    """

    def __init__(
        self, nOutput: int, bias: float = 0.0, eps: float = 1e-10, affine: bool = True
    ) -> None:
        self.nOutput = validate_integer(self, "nOutput", nOutput)
        self.affine = affine
        self.initialBias = validate_float(self, "bias", bias)
        self.eps = validate_float(self, "eps", eps, 0)
        if bias and not affine:
            raise ValueError(f"LayerNormalization: bias={bias} needs affine=True")
        self._create_parameters((self.nOutput,), affine, affine)

    def reset(self, stdv: float | None = None) -> Self:
        """Restore the initial weight and bias, which are not random."""
        super().reset()
        if self.bias is not None:
            self.bias.fill(self.initialBias)
        return self

    def _get_layout(self, input: Array) -> StatisticsLayout:
        expect_shape(input, (..., self.nOutput))
        return StatisticsLayout((input.ndim - 1,), (input.ndim - 1,))

    def _get_variance_epsilon(self) -> float:
        return self.eps / self.nOutput

    def _format_details(self) -> str:
        return f"({self.nOutput})"
