"""The builders of the loss layers and Accuracy."""

import math

from ... import layers as nn
from ...core.module import Module
from ..files import read_blob
from ..log import logger
from ..registry import BuildResult, Layer, register
from ..schema import get_enum_name, get_optional
from . import losses
from .activation import create_softmax


def _read_loss_param(layer: Layer, default_normalization: str) -> tuple[str, int | None]:
    """The normalization and the ignored label."""
    options = layer.spec.loss_param
    normalization = default_normalization
    if options.HasField("normalization"):
        normalization = get_enum_name(options, "normalization")
    elif options.HasField("normalize"):
        normalization = "VALID" if options.normalize else "BATCH_SIZE"
    return normalization, get_optional(options, "ignore_label")


def _build_without_loss_param(layer: Layer, loss: losses.Loss) -> BuildResult:
    loss.validate_shapes(layer.shapes)
    spec = layer.spec
    if spec.loss_param.ListFields():
        logger.warning("Layer %s: as in Caffe, %s ignores loss_param", spec.name, spec.type)
    return loss, [()]


def _add_probability_top(layer: Layer, loss: Module, axis: int) -> BuildResult:
    """An optional second top holds the softmax of the scores."""
    if len(layer.spec.top) == 1:
        return loss, [()]
    probabilities = nn.Sequential(nn.SelectTable(0), create_softmax(len(layer.shape), axis))
    return nn.ConcatTable(loss, probabilities), [(), layer.shape]


@register("SoftmaxWithLoss", bottoms=2, tops=(1, 2), loss=True)
def build_softmax_loss(layer: Layer) -> BuildResult:
    axis = layer.axis(layer.spec.softmax_param.axis)
    loss = losses.SoftmaxWithLoss(axis, *_read_loss_param(layer, "VALID"))
    loss.validate_shapes(layer.shapes)
    return _add_probability_top(layer, loss, axis)


@register("InfogainLoss", bottoms=(2, 3), tops=(1, 2), loss=True)
def build_infogain_loss(layer: Layer) -> BuildResult:
    options = layer.spec.infogain_loss_param
    axis = layer.axis(options.axis)
    loss = losses.InfogainLoss(axis, *_read_loss_param(layer, "VALID"))
    loss.validate_shapes(layer.shapes)
    if len(layer.shapes) == 2:
        if not options.source:
            raise ValueError("the infogain matrix must be a third bottom or a source file")
        loss.matrix = read_blob(options.source)
    matrix_shape = layer.shapes[2] if loss.matrix is None else loss.matrix.shape
    class_count = layer.shape[axis]
    if math.prod(matrix_shape) != class_count**2:
        raise ValueError(
            f"the infogain matrix must be {class_count} x {class_count}, got {matrix_shape}"
        )
    return _add_probability_top(layer, loss, axis)


@register("SigmoidCrossEntropyLoss", bottoms=2, loss=True)
def build_sigmoid_cross_entropy_loss(layer: Layer) -> BuildResult:
    loss = losses.SigmoidCrossEntropyLoss(*_read_loss_param(layer, "BATCH_SIZE"))
    loss.validate_shapes(layer.shapes)
    return loss, [()]


@register("EuclideanLoss", bottoms=2, loss=True)
def build_euclidean_loss(layer: Layer) -> BuildResult:
    return _build_without_loss_param(layer, losses.EuclideanLoss())


@register("MultinomialLogisticLoss", bottoms=2, loss=True)
def build_multinomial_logistic_loss(layer: Layer) -> BuildResult:
    return _build_without_loss_param(layer, losses.MultinomialLogisticLoss())


@register("HingeLoss", bottoms=2, loss=True)
def build_hinge_loss(layer: Layer) -> BuildResult:
    squared = get_enum_name(layer.spec.hinge_loss_param, "norm") == "L2"
    return _build_without_loss_param(layer, losses.HingeLoss(squared))


@register("ContrastiveLoss", bottoms=3, loss=True)
def build_contrastive_loss(layer: Layer) -> BuildResult:
    options = layer.spec.contrastive_loss_param
    loss = losses.ContrastiveLoss(options.margin, options.legacy_version)
    return _build_without_loss_param(layer, loss)


@register("Accuracy", bottoms=2, tops=(1, 2))
def build_accuracy(layer: Layer) -> BuildResult:
    options = layer.spec.accuracy_param
    axis = layer.axis(options.axis)
    class_count = layer.shape[axis]
    if not 1 <= options.top_k <= class_count:
        raise ValueError(f"top_k must be from 1 to {class_count}, got {options.top_k}")
    per_class = len(layer.spec.top) == 2
    accuracy = losses.Accuracy(
        axis, get_optional(options, "ignore_label"), options.top_k, per_class
    )
    module, top_shapes = _build_without_loss_param(layer, accuracy)
    return module, [*top_shapes, (class_count,)] if per_class else top_shapes
