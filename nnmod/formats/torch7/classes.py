"""The nnmod class for each supported Torch7 class."""

from ... import criterions, layers
from ...core.component import Component
from ...core.container import Container
from ..matconvnet.modules import BroadcastMultiply
from . import recurrent, softmax, waifu2x
from .parser import LuaObject
from .registry import USER_CONVERTERS

# Listed explicitly: other Lua packages use names such as nn.LSTM for different modules.
_MODULE_NAMES = """
Abs Add AddConstant BatchNormalization Bilinear Bottle CAdd CAddTable CAddTensorTable CDivTable
CMaxTable CMinTable CMul CMulTable CReLU CSubTable Clamp Collapse Concat ConcatTable Constant
Contiguous Convert Copy Cosine CosineDistance CriterionTable Decorator DepthConcat
DontCast DotProduct Dropout ELU Euclidean Exp FeatureLPPooling FlattenTable GPU GatedLinearUnit
GradientReversal HardShrink HardTanh Identity Index IndexLinear JoinTable Kmeans L1Penalty
LayerNormalization LeakyReLU Linear LinearWeightNorm Log LogSigmoid LogSoftMax LookupTable MM MV
MapTable MaskedSelect Max Maxout Mean Min MixtureTable Mul MulConstant NaN Narrow NarrowTable
Normalize OneHot PReLU Padding PairwiseDistance Parallel ParallelTable PartialLinear PixelShuffle
Power PrintSize Profile RReLU ReLU ReLU6 Replicate Reshape Select SelectTable Sequential Sigmoid
SoftMax SoftMin SoftPlus SoftShrink SoftSign SparseLinear SpatialAdaptiveAveragePooling
SpatialAdaptiveMaxPooling SpatialAveragePooling SpatialBatchNormalization
SpatialContrastiveNormalization SpatialConvolution SpatialConvolutionLocal SpatialConvolutionMM
SpatialConvolutionMap SpatialCrossMapLRN SpatialDepthWiseConvolution SpatialDilatedConvolution
SpatialDilatedMaxPooling SpatialDivisiveNormalization SpatialDropout SpatialFractionalMaxPooling
SpatialFullConvolution SpatialFullConvolutionMap SpatialLPPooling SpatialLogSoftMax
SpatialMaxPooling SpatialMaxUnpooling SpatialReflectionPadding SpatialReplicationPadding
SpatialSoftMax SpatialSubSampling SpatialSubtractiveNormalization SpatialUpSamplingBilinear
SpatialUpSamplingNearest SpatialZeroPadding SplitTable Sqrt Square Squeeze Sum Tanh TanhShrink
TemporalConvolution TemporalDynamicKMaxPooling TemporalMaxPooling TemporalRowConvolution
TemporalSubSampling Threshold Transpose Unsqueeze UpSampling View VolumetricAveragePooling
VolumetricBatchNormalization VolumetricConvolution VolumetricDilatedConvolution
VolumetricDilatedMaxPooling VolumetricDropout VolumetricFractionalMaxPooling
VolumetricFullConvolution VolumetricMaxPooling VolumetricMaxUnpooling VolumetricReplicationPadding
WeightNorm WeightedEuclidean WhiteNoise ZeroGrad ZipTable ZipTableOneToMany gModule
"""
_CRITERION_NAMES = """
AbsCriterion BCECriterion ClassNLLCriterion ClassSimplexCriterion CosineEmbeddingCriterion
CrossEntropyCriterion DistKLDivCriterion DistanceRatioCriterion HingeEmbeddingCriterion L1Cost
L1HingeEmbeddingCriterion MSECriterion MarginCriterion MarginRankingCriterion ModuleCriterion
MultiCriterion MultiLabelMarginCriterion MultiLabelSoftMarginCriterion MultiMarginCriterion
ParallelCriterion SmoothL1Criterion SoftMarginCriterion SpatialAutoCropMSECriterion
SpatialClassNLLCriterion WeightedMSECriterion
"""

_NN_CLASSES = {
    **{name: getattr(layers, name) for name in _MODULE_NAMES.split()},
    **{name: getattr(criterions, name) for name in _CRITERION_NAMES.split()},
    "Container": Container,
    "LogSoftMax": softmax.LogSoftMax,
    "SoftMax": softmax.SoftMax,
    "SoftMin": softmax.SoftMin,
    "SpatialLogSoftMax": softmax.SpatialLogSoftMax,
    "SpatialSoftMax": softmax.SpatialSoftMax,
}

CLASSES: dict[str, type[Component]] = {
    **{
        f"{package}.{name}": cls for name, cls in _NN_CLASSES.items() for package in ("nn", "cudnn")
    },
    "nn.DataParallelTable": layers.Sequential,  # around the first GPU's replica
    "cudnn.ClippedReLU": layers.HardTanh,
    "cudnn.LogSoftMax": softmax.InstanceLogSoftMax,
    "cudnn.SoftMax": softmax.InstanceSoftMax,
    "cudnn.SpatialCrossEntropyCriterion": criterions.ModuleCriterion,
    "cudnn.VolumetricLogSoftMax": layers.LogSoftMax,
    "cudnn.VolumetricSoftMax": layers.SoftMax,
    # fast-neural-style, texture_nets and CycleGAN
    "nn.InstanceNormalization": layers.InstanceNorm,
    "nn.ShaveImage": layers.SpatialZeroPadding,
    "nn.TotalVariation": layers.TotalVariation,
    "nn.TVLoss": layers.TotalVariation,
    # dpnn and inn
    "nn.Inception": layers.Sequential,
    "nn.Serial": layers.Sequential,
    "inn.SpatialCrossResponseNormalization": layers.SpatialCrossMapLRN,
    # char-rnn and torch-rnn
    "OneHot": layers.OneHot,
    "nn.LanguageModel": recurrent.LanguageModel,
    "nn.LSTM": recurrent.LSTM,
    "nn.TemporalAdapter": layers.Bottle,
    "nn.VanillaRNN": recurrent.VanillaRNN,
    # stn
    "nn.AffineGridGeneratorBHWD": layers.AffineGridGeneratorBHWD,
    "nn.AffineTransformMatrixGenerator": layers.AffineTransformMatrixGenerator,
    "nn.BilinearSamplerBHWD": layers.BilinearSamplerBHWD,
    # waifu2x
    "w2nn.AuxiliaryLossTable": waifu2x.AuxiliaryLossTable,
    "w2nn.DepthExpand2x": waifu2x.DepthExpand2x,
    "w2nn.EdgeFilter": layers.SpatialConvolution,
    "w2nn.GradWeight": layers.GradientReversal,
    "w2nn.InplaceClip01": waifu2x.InplaceClip01,
    "w2nn.LeakyReLU": layers.LeakyReLU,
    "w2nn.Print": layers.Identity,
    "w2nn.PrintTable": layers.Identity,
    "w2nn.RandomBinaryConvolution": layers.SpatialConvolution,
    "w2nn.ScaleTable": BroadcastMultiply,
    "w2nn.ShakeShakeTable": waifu2x.ShakeShakeTable,
}

# Several packages define these names. Only the class that has this field is supported.
_IDENTIFYING_FIELDS = {"nn.LSTM": "hidden_dim", "nn.LanguageModel": "idx_to_token"}


def is_supported(instance: LuaObject) -> bool:
    name = instance.class_name
    is_namesake = name in _IDENTIFYING_FIELDS and _IDENTIFYING_FIELDS[name] not in instance.fields
    return name in USER_CONVERTERS or (name in CLASSES and not is_namesake)


def is_component(instance: LuaObject) -> bool:
    """Whether it is a module or a criterion, supported or not, rather than plain data."""
    has_module_prefix = instance.class_name.startswith(("nn.", "cudnn.", "w2nn."))
    return has_module_prefix or "gradInput" in instance.fields or is_supported(instance)
