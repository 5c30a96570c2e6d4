"""Losses that compare each element of the input with the same element of the target."""

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, formula, namespace, to_host

from .. import kernels
from ..core.arrays import copy_as_floats
from ..core.checks import expect_array, expect_shape, validate_integer
from ..core.targets import convert_target, find_vector_axis, reshape_target, validate_labels
from ..trees import iter_leaves
from .base import ElementwiseCriterion, Operand, align_weights, find_weights_shape

__all__ = [
    "AbsCriterion",
    "ClassSimplexCriterion",
    "L1Cost",
    "MSECriterion",
    "SmoothL1Criterion",
    "SpatialAutoCropMSECriterion",
    "WeightedMSECriterion",
]


class MSECriterion(ElementwiseCriterion):
    """The mean of (x - target)^2 over all elements, or their sum without `sizeAverage`."""

    loss_formula = formula(lambda x, t, scale: scale * (x - t) ** 2)
    gradient_formula = formula(lambda x, t, scale: 2 * scale * (x - t))


class AbsCriterion(ElementwiseCriterion):
    """The mean of |x - target| over all elements, or their sum without `sizeAverage`.

    As in Torch7, the derivative is 1 where the two are equal.
    """

    loss_formula = formula(lambda x, t, scale: scale * abs(x - t))
    gradient_formula = formula(lambda x, t, scale: scale * np.where(x == t, 1, np.sign(x - t)))


def _compute_huber_loss(distance: Array) -> Array:
    return np.where(distance < 1, 0.5 * distance**2, distance - 0.5)


class SmoothL1Criterion(ElementwiseCriterion):
    """The mean of d^2 / 2 where d = |x - target| is below 1, and of d - 1/2 elsewhere.

    Without `sizeAverage` the loss is the sum.
    """

    loss_formula = formula(lambda x, t, scale: scale * _compute_huber_loss(abs(x - t)))
    gradient_formula = formula(lambda x, t, scale: scale * np.clip(x - t, -1, 1))


class L1Cost(ElementwiseCriterion):
    """sum(|x|) over all elements. The target is optional and ignored."""

    loss_formula = formula(lambda x, t, scale: scale * abs(x))
    gradient_formula = formula(lambda x, t, scale: scale * np.sign(x))

    def __init__(self) -> None:
        super().__init__(sizeAverage=False)

    def checkedTarget(self, input: Array, target: object) -> None:
        return None


class WeightedMSECriterion(ElementwiseCriterion):
    """The mean of (x - w * target)^2, where `w` has the shape of one sample.

    As in Torch7, the weights multiply the target and not the squared error.
    """

    loss_formula = formula(lambda x, t, scale, w: scale * (x - w * t) ** 2)
    gradient_formula = formula(lambda x, t, scale, w: 2 * scale * (x - w * t))

    def __init__(self, w: ArrayLike, sizeAverage: bool = True) -> None:
        super().__init__(sizeAverage)
        self.weight = copy_as_floats(w)

    def checkedTarget(self, input: Array, target: object) -> Array:
        find_weights_shape(self.weight, input)
        return reshape_target(target, input.shape)

    def _get_extra_operands(self, input: Array) -> tuple[Operand, ...]:
        return (align_weights(self.weight, input),)


class SpatialAutoCropMSECriterion(MSECriterion):
    """MSECriterion against the central crop of a target that may be larger than the input.

    Both are (C, H, W) or (N, C, H, W). If the size difference is odd, the extra row is removed at
    the bottom and the extra column on the right.
    """

    def checkedTarget(self, input: Array, target: object) -> Array:
        expect_shape(input, ("C", "H", "W"), ("N", "C", "H", "W"))
        expect_array(target)
        images = convert_target(target)
        height, width = input.shape[-2:]
        if images.size == input.size > 0:
            return reshape_target(images, input.shape)
        if images.ndim < 2 or images.shape[-2] < height or images.shape[-1] < width:
            raise ValueError(
                f"expected a target at least as high and wide as {input.shape}, got {images.shape}"
            )
        images = reshape_target(images, (*input.shape[:-2], *images.shape[-2:]))
        top = (images.shape[-2] - height) // 2
        left = (images.shape[-1] - width) // 2
        return images[..., top : top + height, left : left + width]


class ClassSimplexCriterion(MSECriterion):
    """MSECriterion against `simplex[label]`, for an input of (nClasses,) or (N, nClasses).

    The rows of `simplex` are the vertices of a regular simplex on the unit sphere, so all classes
    are equidistant.
    """

    def __init__(self, nClasses: int, sizeAverage: bool = True) -> None:
        super().__init__(sizeAverage)
        self.nClasses = validate_integer(self, "nClasses", nClasses, 2)
        self.simplex = _create_regular_simplex(self.nClasses)

    def checkedTarget(self, input: Array, target: object) -> Array:
        shape = input.shape
        axis = find_vector_axis(shape, target)
        if shape[axis] != self.nClasses:
            raise ValueError(f"expected ({self.nClasses},) or (N, {self.nClasses}), got {shape}")
        labels = to_host(reshape_target(target, shape[:axis] + shape[axis + 1 :]))
        labels = validate_labels(labels, labels.shape, self.nClasses).astype(int)
        return self.simplex[labels].reshape(shape)

    def getPredictions(self, input: Array) -> Array:
        """The dot product of each sample with the vertex of each class, (N, nClasses)."""
        expect_array(input)
        (input,) = iter_leaves(self._convert_input(input))
        expect_shape(input, (self.nClasses,), ("N", self.nClasses))
        rows = namespace(input).atleast_2d(input)
        return kernels.contiguous(kernels.matmul(rows, kernels.convert_like(self.simplex, rows).T))

    def getTopPrediction(self, input: Array) -> Array:
        """The nearest class of each sample, (N,)."""
        return self.getPredictions(input).argmax(axis=1)


def _create_regular_simplex(vertex_count: int) -> np.ndarray:
    # Vertex k is 0 after coordinate k, and the later vertices make each coordinate sum to 0.
    later_counts = np.arange(vertex_count - 1, -1, -1)
    diagonal = np.sqrt(vertex_count * later_counts / ((vertex_count - 1) * (later_counts + 1)))
    off_diagonal = np.tile(-diagonal / np.maximum(later_counts, 1), (vertex_count, 1))
    return np.tril(off_diagonal, -1) + np.diag(diagonal)
