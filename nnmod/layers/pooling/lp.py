"""L-p pooling: the p-th root of a window's sum of p-th powers."""

import math

import numpy as np

from optim.runtime import Array, Shape, formula

from ... import kernels
from ...core.checks import expect_shape, validate_float, validate_integer
from .standard import Pooling

__all__ = ["FeatureLPPooling", "SpatialLPPooling"]


@formula
def _compute_power(x: Array, p: float, is_square: bool) -> Array:
    return x * x if is_square else x**p


@formula
def _compute_root(total: Array, p: float, is_square: bool) -> Array:
    return np.sqrt(total) if is_square else total ** (1 / p)


@formula
def _backpropagate_root(y: Array, grad: Array, p: float, is_square: bool) -> Array:
    """p times the gradient of a window's sum. It is 0 where the root is not differentiable."""
    return np.where((y == 0) & (p != 1), 0, grad / y if is_square else grad * y ** (1 - p))


@formula
def _backpropagate_power(x: Array, grad: Array, p: float, is_square: bool) -> Array:
    """The gradient of x, divided by p."""
    return grad * x if is_square else np.where((x == 0) & (p < 1), 0, grad * x ** (p - 1))


class LPPooling(Pooling):
    """The base of L-p pooling."""

    replayable = True

    def _get_exponent(self) -> float:
        raise NotImplementedError

    def _validate_exponent(self, name: str, value: float) -> float:
        if not 0 < validate_float(self, name, value) < math.inf:
            raise ValueError(
                f"{type(self).__name__}: {name} must be positive and finite, got {value}"
            )
        return float(value)

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input)
        p = self._get_exponent()
        powers = _compute_power(batch, p, p == 2)
        sums = kernels.sum_pool(powers, self._create_windows(batch.shape[2:]))
        self._saved = _compute_root(sums, p, p == 2, out=sums)
        self.output = self._restore_layout(self._saved, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        batch = self._as_batch(input)
        p = self._get_exponent()
        grad_sums = _backpropagate_root(self._saved, self._as_batch(gradOutput), p, p == 2)
        grad_powers = kernels.sum_pool_backward(grad_sums, self._create_windows(batch.shape[2:]))
        gradInput = _backpropagate_power(batch, grad_powers, p, p == 2, out=grad_powers)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput


class SpatialLPPooling(LPPooling):
    """2-D L-p pooling of (nInputPlane, H, W) or a batch of such.

        y[c, i, j] = (sum of x[c] ** pnorm over the kH x kW window at (i dH, j dW)) ** (1 / pnorm)

    The stride defaults to the window size. A window of zeros has a gradient of zero. As in Torch7,
    no absolute value is taken: `pnorm` 1 is a plain sum, and other powers that are not even need
    non-negative input.
    """

    def __init__(
        self,
        nInputPlane: int,
        pnorm: float,
        kW: int,
        kH: int,
        dW: int | None = None,
        dH: int | None = None,
    ) -> None:
        self.nInputPlane = validate_integer(self, "nInputPlane", nInputPlane)
        self.pnorm = self._validate_exponent("pnorm", pnorm)
        dW = kW if dW is None else dW
        dH = kH if dH is None else dH
        self._configure_windows(kW=kW, kH=kH, dW=dW, dH=dH)

    def _get_exponent(self) -> float:
        return self.pnorm

    def _as_batch(self, x: Array, channels: int | str = "C") -> Array:
        # Torch7 files do not store the channel count.
        return super()._as_batch(x, self.nInputPlane or "C")

    def _format_details(self) -> str:
        return f"(L{self.pnorm:g}, {self._format_geometry()})"


class FeatureLPPooling(LPPooling):
    """L-p pooling over neighbouring features of (F,), (F, A) or (F, A, B).

        y[f] = (sum of x[f stride + k] ** power over k < width) ** (1 / power)

    With `batch_mode`, a batch axis comes first. Zeros and negative input are treated as in
    SpatialLPPooling.
    """

    def __init__(self, width: int, stride: int, power: float, batch_mode: bool = False) -> None:
        self.width = validate_integer(self, "width", width)
        self.stride = validate_integer(self, "stride", stride)
        self.power = self._validate_exponent("power", power)
        self.batch_mode = bool(batch_mode)

    def _get_exponent(self) -> float:
        return self.power

    def _as_batch(self, x: Array, channels: int | str = "C") -> Array:
        """A view as (N, A, F, B), in which the features are a spatial axis."""
        prefix = ("N",) if self.batch_mode else ()
        expect_shape(x, (*prefix, "F"), (*prefix, "F", "A"), (*prefix, "F", "A", "B"))
        batch = x if self.batch_mode else x[None]
        return batch[(..., *(None,) * (4 - batch.ndim))].swapaxes(1, 2)

    def _restore_layout(self, batch: Array, input: Array) -> Array:
        x = batch.swapaxes(1, 2) if self.batch_mode else batch.swapaxes(1, 2)[0]
        while x.ndim > input.ndim:
            x = x[..., 0]
        return x

    def _create_windows(self, size: Shape) -> list[kernels.Windows]:
        return [
            self._create_axis_windows(size[0], self.width, self.stride, (0, 0)),
            self._create_axis_windows(size[1], 1, 1, (0, 0)),
        ]

    def _format_details(self) -> str:
        return f"(w{self.width} s{self.stride} power {self.power:g} batch {self.batch_mode:d})"
