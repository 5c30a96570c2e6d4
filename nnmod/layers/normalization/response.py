"""Local response normalization (Krizhevsky, Sutskever and Hinton, 2012)."""

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import validate_float, validate_integer
from ..spatial import SpatialModule

__all__ = ["SpatialCrossMapLRN"]


@formula
def _normalize_response(
    x: Array, k: float, scale: float, beta: float, is_default_beta: bool, *squares: Array
) -> tuple[Array, Array, Array]:
    """With base = k + scale * sum(squares): the output, base ** -beta, and output / base."""
    inverse = 1 / (k + scale * sum(squares[1:], squares[0]))
    # Two square roots are faster than a power of 0.75.
    factor = np.sqrt(inverse * np.sqrt(inverse)) if is_default_beta else inverse**beta
    return x * factor, factor, x * factor * inverse


@formula
def _compute_input_gradient(
    x: Array, grad: Array, factor: Array, scale: float, *terms: Array
) -> Array:
    return grad * factor - scale * x * sum(terms[1:], terms[0])


def _compute_shifted_products(a: Array, b: Array, before: int, after: int) -> list[Array]:
    """a * b, shifted along the channels by each offset from -before to after, padded with zeros."""
    channel_count = a.shape[1]
    before = min(before, channel_count - 1)
    after = min(after, channel_count - 1)
    padded = kernels.empty_like(a, (len(a), before + channel_count + after, *a.shape[2:]))
    for margin in (padded[:, :before], padded[:, before + channel_count :]):
        if margin.size:
            kernels.fill(margin, 0.0)
    kernels.multiply(a, b, out=padded[:, before : before + channel_count])
    return [padded[:, start : start + channel_count] for start in range(before + after + 1)]


class SpatialCrossMapLRN(SpatialModule):
    """Local response normalization across the channels of (C, H, W) or a batch of such.

        y[c] = x[c] / (k + alpha / size * sum of x[d] ** 2 over `size` channels around c) ** beta

    With an even `size`, the window has one more channel after c than before it.
    """

    replayable = True

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size = validate_integer(self, "size", size)
        self.alpha = validate_float(self, "alpha", alpha)
        self.beta = validate_float(self, "beta", beta)
        self.k = validate_float(self, "k", k)

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input)
        squares = _compute_shifted_products(batch, batch, (self.size - 1) // 2, self.size // 2)
        output, factor, ratio = _normalize_response(
            batch, self.k, self.alpha / self.size, self.beta, self.beta == 0.75, *squares
        )
        self._saved = factor, ratio
        self.output = self._restore_layout(output, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        factor, ratio = self._saved
        grad = self._as_batch(gradOutput)
        terms = _compute_shifted_products(ratio, grad, self.size // 2, (self.size - 1) // 2)
        scale = 2 * self.alpha * self.beta / self.size
        gradInput = _compute_input_gradient(self._as_batch(input), grad, factor, scale, *terms)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput

    def _format_details(self) -> str:
        return f"({self.size}, {self.alpha:g}, {self.beta:g}, {self.k:g})"
