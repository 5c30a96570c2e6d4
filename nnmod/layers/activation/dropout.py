"""Layers that zero parts of their input at random, or add noise to it."""

from typing import ClassVar, Self

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import expect_shape, validate_float
from ...core.module import Module

__all__ = ["Dropout", "SpatialDropout", "VolumetricDropout", "WhiteNoise"]


@formula
def _apply_dropout(x: Array, uniform: Array, p: float, gain: float) -> Array:
    return x * np.where(uniform >= p, gain, 0)


class Dropout(Module):
    """In training, zeroes each element with probability p and divides the others by 1 - p.

    Takes any shape. In evaluation, y = x. With `v1`, training does not scale and evaluation
    multiplies by 1 - p (Hinton et al., 2012). `stochasticInference` zeroes elements in evaluation
    too. `inplace` is only a hint.
    """

    takes = "array"
    replayable = True

    def __init__(
        self,
        p: float = 0.5,
        v1: bool = False,
        inplace: bool = False,
        stochasticInference: bool = False,
    ) -> None:
        self.setp(p)
        self.v2 = not v1
        self.inplace = inplace
        self.stochastic_inference = stochasticInference

    def setp(self, p: float) -> Self:
        """Set the dropout probability."""
        if validate_float(self, "p", p, 0, 1) == 1:
            raise ValueError(f"{type(self).__name__}: p must be less than 1, got {p}")
        self.p = float(p)
        return self

    def _draw_uniform(self, input: Array) -> Array:
        """One uniform value for each group of elements that is zeroed together."""
        return kernels.uniform(input)

    def _apply_mask(self, x: Array) -> Array:
        uniform, p = self._saved
        if uniform is not None:
            return _apply_dropout(x, uniform, p, 1 / (1 - p) if self.v2 else 1.0)
        return x if self.v2 else kernels.multiply(x, 1 - p)

    def updateOutput(self, input: Array) -> Array:
        is_active = self.p > 0 and (self.train or self.stochastic_inference)
        uniform = self._draw_uniform(input) if is_active else None
        self._saved = uniform, self.p
        self.output = self._apply_mask(input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = self._apply_mask(gradOutput)
        return self.gradInput

    def _format_details(self) -> str:
        return f"({self.p:f})"


class ChannelDropout(Dropout):
    """The base of layers that zero entire channels, whose spatial axes are `axes`."""

    axes: ClassVar[str]
    v2 = False
    stochastic_inference = False

    def __init__(self, p: float = 0.5, stochasticInference: bool = False) -> None:
        self.setp(p)
        self.stochastic_inference = stochasticInference

    def _draw_uniform(self, input: Array) -> Array:
        expect_shape(input, ("N", "C", *self.axes), ("C", *self.axes))
        leading_rank = input.ndim - len(self.axes)
        return kernels.uniform(input[(slice(None),) * leading_rank + (slice(1),) * len(self.axes)])


class SpatialDropout(ChannelDropout):
    """In training, zeroes each channel of (C, H, W) or (N, C, H, W) with probability p.

    Unlike Dropout it does not scale in training, and in evaluation y = (1 - p) x.
    `stochasticInference` zeroes channels in evaluation too.
    """

    axes = "HW"


class VolumetricDropout(ChannelDropout):
    """In training, zeroes each channel of (C, T, H, W) or (N, C, T, H, W) with probability p.

    It scales as SpatialDropout does.
    """

    axes = "THW"


@formula
def _add_normal_noise(x: Array, radius: Array, angle: Array, mean: float, std: float) -> Array:
    """The Box-Muller transform turns the uniform `radius` and `angle` into a normal value."""
    return x + mean + std * np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle)


class WhiteNoise(Module):
    """In training, adds normal noise of `mean` and `std` to each element; otherwise adds `mean`."""

    takes = "array"
    replayable = True

    def __init__(self, mean: float = 0.0, std: float = 0.1) -> None:
        self.mean = validate_float(self, "mean", mean)
        self.std = validate_float(self, "std", std, 0)

    def updateOutput(self, input: Array) -> Array:
        if self.train:
            radius = kernels.uniform(input)
            angle = kernels.uniform(input)
            self.output = _add_normal_noise(input, radius, angle, self.mean, self.std)
        else:
            self.output = kernels.add(input, self.mean)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = gradOutput
        return self.gradInput

    def _format_details(self) -> str:
        return f" mean={self.mean:f}, std={self.std:f}"
