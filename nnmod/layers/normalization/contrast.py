"""Local contrast normalization (Jarrett, Kavukcuoglu, Ranzato and LeCun, 2009)."""

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, formula, to_host

from ... import kernels
from ...core.checks import validate_float, validate_integer
from ..spatial import SpatialModule
from ..windows import create_window_view

__all__ = [
    "SpatialContrastiveNormalization",
    "SpatialDivisiveNormalization",
    "SpatialSubtractiveNormalization",
]


@formula
def _divide_scaled(numerator: Array, denominator: Array, scale: float) -> Array:
    return scale * numerator / denominator


@formula
def _compute_inverse_divisor(
    energy: Array,
    coverage: Array,
    kernel_sum: Array,
    is_separable: bool,
    channel_count: float,
    threshold: float,
    thresval: float,
) -> tuple[Array, Array]:
    """One over the divisor, and its derivative with respect to `energy`."""
    total_weight = kernel_sum * kernel_sum if is_separable else kernel_sum
    deviation = np.sqrt(energy * total_weight / channel_count) / coverage
    inverse = 1 / np.where(deviation <= threshold, thresval, deviation)
    return inverse, np.where((deviation <= threshold) | (energy == 0), 0, -0.5 * inverse / energy)


@formula
def _compute_division_gradient(x: Array, grad: Array, inverse: Array, grad_squares: Array) -> Array:
    return grad * inverse + 2 * x * grad_squares


class LocalNormalization(SpatialModule):
    """The base of local normalization. Channels are summed first, so only one is filtered."""

    def __init__(self, nInputPlane: int = 1, kernel: ArrayLike | None = None) -> None:
        self.nInputPlane = validate_integer(self, "nInputPlane", nInputPlane)
        weights = np.array(np.ones((9, 9)) if kernel is None else to_host(kernel), np.float32)
        if weights.ndim not in (1, 2) or not all(size % 2 for size in weights.shape):
            raise ValueError(
                f"{type(self).__name__}: kernel must have one or two axes of odd length, "
                f"got shape {weights.shape}"
            )
        if not np.isfinite(weights).all() or weights.sum() == 0:
            raise ValueError(
                f"{type(self).__name__}: kernel must have a finite sum other than 0, "
                f"got {weights.sum()}"
            )
        self.kernel: Array = weights

    def _apply_kernel(self, image: Array, transposed: bool = False) -> Array:
        """The sum around each pixel of (N, 1, H, W), weighted by the kernel."""
        kernel = self.kernel
        stages = [kernel] if kernel.ndim == 2 else [kernel[:, None], kernel[None]]
        row_margin = kernel.shape[0] // 2
        column_margin = kernel.shape[-1] // 2
        image = kernels.pad(image, [(row_margin, row_margin), (column_margin, column_margin)])
        for stage in stages:
            weights = stage[::-1, ::-1] if transposed else stage
            windows = create_window_view(image, stage.shape)
            image = kernels.multiply.sum(windows, weights, axis=(4, 5))[..., 0, 0]
        return image

    def _compute_coverage(self, batch: Array) -> Array:
        """At each pixel, the sum of the kernel's weights that are inside the image."""
        ones = kernels.fill(kernels.empty((1, 1, *batch.shape[2:]), batch), 1.0)
        return self._apply_kernel(ones)

    def _subtract_mean(self, batch: Array, coverage: Array) -> Array:
        sums = self._apply_kernel(kernels.reduce_sum(batch, 1))
        return kernels.subtract(batch, _divide_scaled(sums, coverage, 1 / self.nInputPlane))

    def _subtract_mean_backward(self, grad: Array, coverage: Array) -> Array:
        grad_sums = _divide_scaled(kernels.reduce_sum(grad, 1), coverage, 1 / self.nInputPlane)
        return kernels.subtract(grad, self._apply_kernel(grad_sums, transposed=True))

    def _format_details(self) -> str:
        return f"({self.nInputPlane}, {'x'.join(map(str, self.kernel.shape[::-1]))})"


class SpatialSubtractiveNormalization(LocalNormalization):
    """Subtracts from each pixel the weighted mean of its neighbourhood in all channels.

    Takes (nInputPlane, H, W) or a batch of such. `kernel` holds the weights. It has odd sizes and
    defaults to 9 x 9 ones; a 1-D kernel is applied along both axes, which is faster. Its scale has
    no effect. At the border, the mean is over the part of the kernel inside the image.
    """

    replayable = True

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input, self.nInputPlane)
        coverage = self._compute_coverage(batch)
        self._saved = coverage
        self.output = self._restore_layout(self._subtract_mean(batch, coverage), input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        gradInput = self._subtract_mean_backward(self._as_batch(gradOutput), self._saved)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput


class SpatialDivisiveNormalization(LocalNormalization):
    """Divides each pixel by the weighted root mean square s of its neighbourhood in all channels.

    Shapes and `kernel` are as for SpatialSubtractiveNormalization. Where s <= `threshold`, the
    divisor is `thresval`, which defaults to the threshold. As in Torch7, s is corrected for the
    border after the root is taken, so there it exceeds the true root mean square.
    """

    replayable = True

    def __init__(
        self,
        nInputPlane: int = 1,
        kernel: ArrayLike | None = None,
        threshold: float = 1e-4,
        thresval: float | None = None,
    ) -> None:
        super().__init__(nInputPlane, kernel)
        thresval = threshold if thresval is None else thresval
        self.threshold = validate_float(self, "threshold", threshold)
        self.thresval = validate_float(self, "thresval", thresval)

    def _compute_factors(self, batch: Array, coverage: Array) -> tuple[Array, Array]:
        """The results of `_compute_inverse_divisor`, each (N, 1, H, W)."""
        return _compute_inverse_divisor(
            self._apply_kernel(kernels.multiply.sum(batch, batch, axis=1)),
            coverage,
            kernels.reduce_sum(self.kernel),
            self.kernel.ndim == 1,
            self.nInputPlane,
            self.threshold,
            self.thresval,
        )

    def _divide_backward(
        self, batch: Array, grad: Array, inverse: Array, derivative: Array
    ) -> Array:
        grad_energy = kernels.multiply(kernels.multiply.sum(batch, grad, axis=1), derivative)
        grad_squares = self._apply_kernel(grad_energy, transposed=True)
        return _compute_division_gradient(batch, grad, inverse, grad_squares)

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input, self.nInputPlane)
        inverse, derivative = self._compute_factors(batch, self._compute_coverage(batch))
        self._saved = inverse, derivative
        self.output = self._restore_layout(kernels.multiply(batch, inverse), input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        grad = self._as_batch(gradOutput)
        gradInput = self._divide_backward(self._as_batch(input), grad, *self._saved)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput


class SpatialContrastiveNormalization(SpatialDivisiveNormalization):
    """Subtracts each pixel's local mean, then divides by the local standard deviation.

    This is SpatialSubtractiveNormalization followed by SpatialDivisiveNormalization, with one
    `kernel`. Takes (nInputPlane, H, W) or a batch of such.
    """

    replayable = True

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input, self.nInputPlane)
        coverage = self._compute_coverage(batch)
        centered = self._subtract_mean(batch, coverage)
        inverse, derivative = self._compute_factors(centered, coverage)
        self._saved = coverage, centered, inverse, derivative
        self.output = self._restore_layout(kernels.multiply(centered, inverse), input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        coverage, centered, inverse, derivative = self._saved
        grad = self._as_batch(gradOutput)
        grad_centered = self._divide_backward(centered, grad, inverse, derivative)
        gradInput = self._subtract_mean_backward(grad_centered, coverage)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput
