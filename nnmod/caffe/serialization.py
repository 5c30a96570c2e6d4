"""Serialized names and fields of Caffe's modules. See `nnmod.formats.native.schema`."""

from ..formats.native.schema import Schema, register_schemas
from ..formats.native.schemas.fields import AFFINE, CHANNELS, VOLUME_WINDOW, WINDOW
from ..layers.vision.detection import DetectionOutput, PriorBox, Proposal
from ..layers.vision.roi_pooling import PositionSensitiveROIPooling
from . import net, objective
from .layers import (
    activation,
    convolution,
    dense,
    detection,
    fork_normalization,
    losses,
    normalization,
    pooling,
    recurrent,
    resizing,
    selection,
    shape,
)

register_schemas(
    Schema(
        "nnmod.caffe:ArgMax",
        selection.ArgMax,
        "top values axis",
        renamed={"top": "top_k", "values": "returns_values"},
    ),
    Schema("nnmod.caffe:Crop", shape.Crop, "offsets"),
    Schema("nnmod.caffe:Filter", selection.Filter),
    Schema("nnmod.caffe:Reshape", shape.Reshape, "start stop size"),
    Schema("nnmod.caffe:Share", shape.Share, "axis index count"),
    Schema(
        "nnmod.caffe:ConvolutionND",
        convolution.ConvolutionND,
        f"{VOLUME_WINDOW} {CHANNELS} {AFFINE} axes dilationT dilationW dilationH",
    ),
    Schema(
        "nnmod.caffe:DeconvolutionND",
        convolution.DeconvolutionND,
        f"{VOLUME_WINDOW} {CHANNELS} {AFFINE} axes adjT adjW adjH dilationT dilationW dilationH",
    ),
    Schema("nnmod.caffe:Im2col", convolution.Im2col, "kernel stride pad dilation"),
    Schema("nnmod.caffe:Broadcast", dense.Broadcast, "axis multiplies"),
    Schema("nnmod.caffe:Parameter", dense.Parameter, "weight gradWeight"),
    Schema(
        "nnmod.caffe:Accuracy",
        losses.Accuracy,
        "axis ignoreLabel top perClass",
        renamed={"top": "top_k"},
    ),
    Schema("nnmod.caffe:ContrastiveLoss", losses.ContrastiveLoss, "margin legacy"),
    Schema("nnmod.caffe:EuclideanLoss", losses.EuclideanLoss),
    Schema("nnmod.caffe:HingeLoss", losses.HingeLoss, "squared"),
    Schema("nnmod.caffe:InfogainLoss", losses.InfogainLoss, "axis normalization ignoreLabel"),
    Schema("nnmod.caffe:MultinomialLogisticLoss", losses.MultinomialLogisticLoss),
    Schema(
        "nnmod.caffe:SigmoidCrossEntropyLoss",
        losses.SigmoidCrossEntropyLoss,
        "normalization ignoreLabel",
    ),
    Schema("nnmod.caffe:SoftmaxWithLoss", losses.SoftmaxWithLoss, "axis normalization ignoreLabel"),
    Schema("nnmod.caffe:Abs", activation.Abs),
    Schema("nnmod.caffe:AxisSoftMax", activation.AxisSoftMax, "axis dimension"),
    Schema("nnmod.caffe:Clip", activation.Clip, "min_val max_val inplace"),
    Schema("nnmod.caffe:SoftMax", activation.SoftMax),
    Schema("nnmod.caffe:Step", activation.Step, "threshold"),
    Schema(
        "nnmod.caffe:BatchNorm",
        normalization.BatchNorm,
        "eps fraction useGlobalStats meanSum varianceSum count",
    ),
    Schema("nnmod.caffe:MVN", normalization.MVN, "start normalizeVariance eps"),
    Schema("nnmod.caffe:AverageBins", pooling.AverageBins, "bins count_include_pad ceil_mode"),
    Schema("nnmod.caffe:MaskedMaxPooling", pooling.MaskedMaxPooling, f"{WINDOW} ceil_mode"),
    Schema("nnmod.caffe:MaxBins", pooling.MaxBins, "bins ceil_mode"),
    Schema(
        "nnmod.caffe:SkippingAveragePooling",
        pooling.SkippingAveragePooling,
        f"{WINDOW} count_include_pad ceil_mode",
    ),
    Schema("nnmod.caffe:StochasticPooling", pooling.StochasticPooling, f"{WINDOW} ceil_mode"),
    Schema("nnmod.caffe:LSTMUnit", recurrent.LSTMUnit),
    Schema("nnmod.caffe:Recurrence", recurrent.Recurrence, f"{AFFINE} static exposed state"),
    Schema(
        "nnmod.caffe:Net",
        net.Net,
        "phase inputs outputs sources lossWeights blobShapes dataLayers outputTops",
    ),
    Schema("nnmod.caffe:PriorBox", PriorBox, "sizes variances offsets step imageSize clip"),
    Schema(
        "nnmod.caffe:DetectionOutput",
        DetectionOutput,
        "classCount background scoreThreshold overlapThreshold topK keepTopK eta coding shareBoxes "
        "useVariances normalized clip",
    ),
    Schema(
        "nnmod.caffe:Proposal",
        Proposal,
        "sizes stride baseSize minSize overlapThreshold topK keepTopK returnScores",
    ),
    Schema("nnmod.caffe:ROIPooling", detection.ROIPooling),
    Schema("nnmod.caffe:PSROIPooling", PositionSensitiveROIPooling, "binCount scale"),
    Schema("nnmod.caffe:Interp", resizing.Interp, "zoom shrink"),
    Schema("nnmod.caffe:InterpLike", resizing.InterpLike),
    Schema("nnmod.caffe:Unpooling", resizing.Unpooling, "factors offsets"),
    Schema("nnmod.caffe:L2Normalize", fork_normalization.L2Normalize, "acrossSpatial eps"),
    Schema(
        "nnmod.caffe:AffineBatchNorm", fork_normalization.AffineBatchNorm, "axes reserved warmup"
    ),
    Schema("nnmod.caffe:Itself", objective.IdentityCriterion, "sizeAverage"),
    Schema(
        "nnmod.caffe:WeightedLoss",
        objective.WeightedLoss,
        "shown weights resized_outputs",
        renamed={"shown": "output_buffers", "weights": "loss_weights"},
    ),
    Schema("nnmod.caffe:SkippingMaxPooling", pooling.SkippingMaxPooling, f"{WINDOW} ceil_mode"),
)
