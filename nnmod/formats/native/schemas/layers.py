"""Serialized names and fields of the layers. See `native.schema`."""

from .... import layers
from ..schema import Schema, register_schemas
from .fields import AFFINE, CHANNELS, VOLUME_WINDOW, WINDOW

register_schemas(
    # activation
    Schema("nnmod:Abs", layers.Abs),
    Schema("nnmod:AddConstant", layers.AddConstant, "constant_scalar inplace"),
    Schema("nnmod:Exp", layers.Exp),
    Schema("nnmod:Log", layers.Log),
    Schema("nnmod:MulConstant", layers.MulConstant, "constant_scalar inplace"),
    Schema("nnmod:Power", layers.Power, "pow"),
    Schema("nnmod:Sqrt", layers.Sqrt, "eps"),
    Schema("nnmod:Square", layers.Square),
    Schema("nnmod:Dropout", layers.Dropout, "p v2 inplace stochastic_inference"),
    Schema("nnmod:SpatialDropout", layers.SpatialDropout, "p stochastic_inference v2 inplace"),
    Schema(
        "nnmod:VolumetricDropout", layers.VolumetricDropout, "p stochastic_inference v2 inplace"
    ),
    Schema("nnmod:WhiteNoise", layers.WhiteNoise, "mean std"),
    Schema("nnmod:Clamp", layers.Clamp, "min_val max_val inplace"),
    Schema("nnmod:ELU", layers.ELU, "alpha inplace"),
    Schema("nnmod:HardShrink", layers.HardShrink, "lambda"),
    Schema("nnmod:HardTanh", layers.HardTanh, "min_val max_val inplace"),
    Schema("nnmod:LeakyReLU", layers.LeakyReLU, "negval inplace"),
    Schema("nnmod:LogSigmoid", layers.LogSigmoid),
    Schema("nnmod:ReLU", layers.ReLU, "inplace"),
    Schema("nnmod:ReLU6", layers.ReLU6, "inplace min_val max_val"),
    Schema("nnmod:SiLU", layers.SiLU),
    Schema("nnmod:Sigmoid", layers.Sigmoid, "inplace"),
    Schema("nnmod:SoftPlus", layers.SoftPlus, "beta threshold"),
    Schema("nnmod:SoftShrink", layers.SoftShrink, "lambda"),
    Schema("nnmod:SoftSign", layers.SoftSign),
    Schema("nnmod:Tanh", layers.Tanh, "inplace"),
    Schema("nnmod:TanhShrink", layers.TanhShrink),
    Schema("nnmod:Threshold", layers.Threshold, "threshold val inplace"),
    Schema("nnmod:GELU", layers.GELU, "approximate"),
    Schema("nnmod:GradientReversal", layers.GradientReversal, "lambda"),
    Schema("nnmod:L1Penalty", layers.L1Penalty, "l1weight sizeAverage provideOutput"),
    Schema("nnmod:TotalVariation", layers.TotalVariation, "strength"),
    Schema("nnmod:ZeroGrad", layers.ZeroGrad),
    Schema("nnmod:CReLU", layers.CReLU, "nInputDims inplace"),
    Schema("nnmod:GatedLinearUnit", layers.GatedLinearUnit, "dim"),
    Schema("nnmod:PReLU", layers.PReLU, "nOutputPlane weight gradWeight"),
    Schema("nnmod:RReLU", layers.RReLU, "lower upper inplace"),
    Schema("nnmod:LogSoftMax", layers.LogSoftMax, "dimension"),
    Schema("nnmod:SoftMax", layers.SoftMax, "dimension"),
    Schema("nnmod:SoftMin", layers.SoftMin, "dimension"),
    Schema("nnmod:SpatialLogSoftMax", layers.SpatialLogSoftMax, "dimension"),
    Schema("nnmod:SpatialSoftMax", layers.SpatialSoftMax, "dimension"),
    # containers
    Schema("nnmod:Concat", layers.Concat, "dimension"),
    Schema("nnmod:ConcatTable", layers.ConcatTable),
    Schema("nnmod:DepthConcat", layers.DepthConcat, "dimension"),
    Schema("nnmod:MapTable", layers.MapTable, "shared"),
    Schema("nnmod:Parallel", layers.Parallel, "inputDimension outputDimension"),
    Schema("nnmod:ParallelTable", layers.ParallelTable),
    Schema("nnmod:Bottle", layers.Bottle, "nInputDim nOutputDim"),
    Schema("nnmod:CriterionTable", layers.CriterionTable, "criterion"),
    Schema("nnmod:Decorator", layers.Decorator),
    Schema("nnmod:DontCast", layers.DontCast, "castin castout"),
    Schema("nnmod:GPU", layers.GPU, "device outdevice"),
    Schema("nnmod:NaN", layers.NaN, "id"),
    Schema("nnmod:PrintSize", layers.PrintSize, "prefix"),
    Schema("nnmod:Profile", layers.Profile, "print_interval"),
    Schema("nnmod:gModule", layers.gModule, "wiring names outputs"),
    Schema("nnmod:Sequential", layers.Sequential),
    # attention
    Schema(
        "nnmod:MultiHeadAttention",
        layers.MultiHeadAttention,
        f"{AFFINE} outWeight gradOutWeight outBias gradOutBias embedSize numHeads causal dropout "
        "rotary rotaryBase rememberStates position cachedHeads cachedVisibility",
    ),
    Schema(
        "nnmod:PositionalEmbedding",
        layers.PositionalEmbedding,
        "weight gradWeight embedSize maxLength rememberStates position",
    ),
    Schema("nnmod:TransformerBlock", layers.TransformerBlock, "normFirst crossAttention"),
    # convolution
    Schema(
        "nnmod:SpatialDilatedConvolution",
        layers.SpatialDilatedConvolution,
        f"{WINDOW} {CHANNELS} {AFFINE} dilationW dilationH",
    ),
    Schema(
        "nnmod:VolumetricConvolution",
        layers.VolumetricConvolution,
        f"{VOLUME_WINDOW} {CHANNELS} {AFFINE}",
    ),
    Schema(
        "nnmod:VolumetricDilatedConvolution",
        layers.VolumetricDilatedConvolution,
        f"{VOLUME_WINDOW} {CHANNELS} {AFFINE} dilationT dilationW dilationH",
    ),
    Schema(
        "nnmod:SpatialConvolutionLocal",
        layers.SpatialConvolutionLocal,
        f"{WINDOW} {CHANNELS} {AFFINE} iW iH oH oW",
    ),
    Schema(
        "nnmod:SpatialConvolutionMap",
        layers.SpatialConvolutionMap,
        f"{CHANNELS} {AFFINE} connTable kW kH dW dH",
    ),
    Schema(
        "nnmod:SpatialDepthWiseConvolution",
        layers.SpatialDepthWiseConvolution,
        f"{WINDOW} {CHANNELS} {AFFINE}",
    ),
    Schema(
        "nnmod:SpatialFullConvolutionMap",
        layers.SpatialFullConvolutionMap,
        f"{CHANNELS} {AFFINE} connTable kW kH dW dH",
    ),
    Schema("nnmod:SpatialConvolution", layers.SpatialConvolution, f"{WINDOW} {CHANNELS} {AFFINE}"),
    Schema(
        "nnmod:SpatialConvolutionMM", layers.SpatialConvolutionMM, f"{WINDOW} {CHANNELS} {AFFINE}"
    ),
    Schema(
        "nnmod:TemporalConvolution",
        layers.TemporalConvolution,
        f"{CHANNELS} {AFFINE} inputFrameSize outputFrameSize kW dW",
    ),
    Schema(
        "nnmod:TemporalRowConvolution",
        layers.TemporalRowConvolution,
        f"{CHANNELS} {AFFINE} inputFrameSize featFirst kW dW",
    ),
    Schema(
        "nnmod:SpatialFullConvolution",
        layers.SpatialFullConvolution,
        f"{WINDOW} {CHANNELS} {AFFINE} dilationW dilationH adjW adjH",
    ),
    Schema(
        "nnmod:VolumetricFullConvolution",
        layers.VolumetricFullConvolution,
        f"{VOLUME_WINDOW} {CHANNELS} {AFFINE} adjT adjW adjH",
    ),
    # linear
    Schema("nnmod:Bilinear", layers.Bilinear, AFFINE),
    Schema("nnmod:Linear", layers.Linear, AFFINE),
    Schema("nnmod:Cosine", layers.Cosine, "weight gradWeight"),
    Schema("nnmod:Euclidean", layers.Euclidean, "weight gradWeight"),
    Schema("nnmod:Kmeans", layers.Kmeans, "k dim scale weight gradWeight"),
    Schema(
        "nnmod:WeightedEuclidean", layers.WeightedEuclidean, "weight gradWeight diagCov gradDiagCov"
    ),
    Schema(
        "nnmod:LookupTable",
        layers.LookupTable,
        "weight gradWeight shouldScaleGradByFreq paddingValue maxNorm normType",
    ),
    Schema("nnmod:PartialLinear", layers.PartialLinear, f"{AFFINE} inputsize outputsize partition"),
    Schema("nnmod:Maxout", layers.Maxout),
    Schema("nnmod:Add", layers.Add, "scalar size bias gradBias"),
    Schema("nnmod:CAdd", layers.CAdd, "size bias gradBias"),
    Schema("nnmod:CMul", layers.CMul, "size weight gradWeight"),
    Schema("nnmod:Mul", layers.Mul, "size weight gradWeight"),
    Schema(
        "nnmod:IndexLinear",
        layers.IndexLinear,
        f"{AFFINE} inputSize outputSize offset normalize doGradInput",
    ),
    Schema("nnmod:SparseLinear", layers.SparseLinear, f"{AFFINE} doGradInput"),
    # normalization
    Schema("nnmod:LayerNorm", layers.LayerNorm, f"size eps {AFFINE}"),
    Schema("nnmod:RMSNorm", layers.RMSNorm, "size eps weight gradWeight"),
    Schema("nnmod:GroupNorm", layers.GroupNorm, f"numGroups numChannels eps {AFFINE}"),
    Schema("nnmod:InstanceNorm", layers.InstanceNorm, f"numGroups numChannels eps {AFFINE}"),
    Schema(
        "nnmod:BatchNormalization",
        layers.BatchNormalization,
        f"{AFFINE} eps momentum affine running_mean running_var frozen",
    ),
    Schema(
        "nnmod:SpatialBatchNormalization",
        layers.SpatialBatchNormalization,
        f"{AFFINE} eps momentum affine running_mean running_var frozen",
    ),
    Schema(
        "nnmod:VolumetricBatchNormalization",
        layers.VolumetricBatchNormalization,
        f"{AFFINE} eps momentum affine running_mean running_var frozen",
    ),
    Schema(
        "nnmod:SpatialContrastiveNormalization",
        layers.SpatialContrastiveNormalization,
        "nInputPlane kernel threshold thresval",
    ),
    Schema(
        "nnmod:SpatialDivisiveNormalization",
        layers.SpatialDivisiveNormalization,
        "nInputPlane kernel threshold thresval",
    ),
    Schema(
        "nnmod:SpatialSubtractiveNormalization",
        layers.SpatialSubtractiveNormalization,
        "nInputPlane kernel",
    ),
    Schema(
        "nnmod:LayerNormalization",
        layers.LayerNormalization,
        f"{AFFINE} nOutput affine initialBias eps",
    ),
    Schema("nnmod:SpatialCrossMapLRN", layers.SpatialCrossMapLRN, "size alpha beta k"),
    Schema(
        "nnmod:LinearWeightNorm",
        layers.LinearWeightNorm,
        "inputSize outputSize eps v gradV g gradG bias gradBias",
    ),
    Schema("nnmod:WeightNorm", layers.WeightNorm, "outputDim v gradV g gradG"),
    # pooling
    Schema(
        "nnmod:SpatialFractionalMaxPooling",
        layers.SpatialFractionalMaxPooling,
        "poolSizeW outW poolSizeH outH newRandomPool randomSamples ratioW ratioH",
    ),
    Schema("nnmod:TemporalDynamicKMaxPooling", layers.TemporalDynamicKMaxPooling, "minK factor"),
    Schema(
        "nnmod:VolumetricFractionalMaxPooling",
        layers.VolumetricFractionalMaxPooling,
        "poolSizeT ratioT poolSizeW ratioW poolSizeH ratioH newRandomPool randomSamples "
        "outT outW outH",
    ),
    Schema(
        "nnmod:FeatureLPPooling", layers.FeatureLPPooling, "width stride power batch_mode ceil_mode"
    ),
    Schema(
        "nnmod:SpatialLPPooling", layers.SpatialLPPooling, "nInputPlane pnorm kW kH dW dH ceil_mode"
    ),
    Schema(
        "nnmod:SpatialAveragePooling",
        layers.SpatialAveragePooling,
        f"{WINDOW} ceil_mode count_include_pad divide",
    ),
    Schema("nnmod:SpatialMaxPooling", layers.SpatialMaxPooling, f"{WINDOW} ceil_mode"),
    Schema(
        "nnmod:SpatialSubSampling",
        layers.SpatialSubSampling,
        f"{AFFINE} nInputPlane kW kH dW dH ceil_mode",
    ),
    Schema(
        "nnmod:TemporalSubSampling",
        layers.TemporalSubSampling,
        f"{AFFINE} inputFrameSize kW dW ceil_mode",
    ),
    Schema("nnmod:SpatialMaxUnpooling", layers.SpatialMaxUnpooling, "pooling"),
    Schema("nnmod:VolumetricMaxUnpooling", layers.VolumetricMaxUnpooling, "pooling"),
    Schema(
        "nnmod:SpatialAdaptiveAveragePooling",
        layers.SpatialAdaptiveAveragePooling,
        "W H count_include_pad ceil_mode",
    ),
    Schema("nnmod:SpatialAdaptiveMaxPooling", layers.SpatialAdaptiveMaxPooling, "W H ceil_mode"),
    Schema(
        "nnmod:SpatialDilatedMaxPooling",
        layers.SpatialDilatedMaxPooling,
        f"{WINDOW} dilationW dilationH ceil_mode",
    ),
    Schema("nnmod:TemporalMaxPooling", layers.TemporalMaxPooling, "kW dW ceil_mode"),
    Schema(
        "nnmod:VolumetricAveragePooling",
        layers.VolumetricAveragePooling,
        f"{VOLUME_WINDOW} count_include_pad ceil_mode",
    ),
    Schema(
        "nnmod:VolumetricDilatedMaxPooling",
        layers.VolumetricDilatedMaxPooling,
        f"{VOLUME_WINDOW} dilationT dilationW dilationH ceil_mode",
    ),
    Schema("nnmod:VolumetricMaxPooling", layers.VolumetricMaxPooling, f"{VOLUME_WINDOW} ceil_mode"),
    # recurrent
    Schema("nnmod:Bidirectional", layers.Bidirectional),
    Schema(
        "nnmod:GRU", layers.GRU, f"{AFFINE} inputSize hiddenSize rememberStates returnState carried"
    ),
    Schema(
        "nnmod:LSTM",
        layers.LSTM,
        f"{AFFINE} inputSize hiddenSize rememberStates returnState carried",
    ),
    Schema(
        "nnmod:RNN",
        layers.RNN,
        f"{AFFINE} nonlinearity inputSize hiddenSize rememberStates returnState carried",
    ),
    # shape
    Schema("nnmod:Constant", layers.Constant, "value nInputDim"),
    Schema("nnmod:Index", layers.Index, "dimension"),
    Schema("nnmod:MaskedSelect", layers.MaskedSelect),
    Schema("nnmod:OneHot", layers.OneHot, "outputSize"),
    Schema("nnmod:Padding", layers.Padding, "dim pad nInputDim value index"),
    Schema(
        "nnmod:SpatialReflectionPadding", layers.SpatialReflectionPadding, "pad_l pad_r pad_t pad_b"
    ),
    Schema(
        "nnmod:SpatialReplicationPadding",
        layers.SpatialReplicationPadding,
        "pad_l pad_r pad_t pad_b",
    ),
    Schema("nnmod:SpatialZeroPadding", layers.SpatialZeroPadding, "pad_l pad_r pad_t pad_b"),
    Schema(
        "nnmod:VolumetricReplicationPadding",
        layers.VolumetricReplicationPadding,
        "pleft pright ptop pbottom pfront pback",
    ),
    Schema("nnmod:Contiguous", layers.Contiguous),
    Schema("nnmod:Convert", layers.Convert, "inputShape outputShape"),
    Schema("nnmod:Copy", layers.Copy, "intype outtype forceCopy dontCast"),
    Schema("nnmod:PixelShuffle", layers.PixelShuffle, "upscaleFactor"),
    Schema("nnmod:Replicate", layers.Replicate, "nfeatures dim ndim"),
    Schema("nnmod:Transpose", layers.Transpose, "permutations numInputDims"),
    Schema("nnmod:Max", layers.Max, "dimension nInputDims"),
    Schema("nnmod:Mean", layers.Mean, "dimension nInputDims sizeAverage squeeze"),
    Schema("nnmod:Min", layers.Min, "dimension nInputDims"),
    Schema("nnmod:Normalize", layers.Normalize, "p eps"),
    Schema("nnmod:Sum", layers.Sum, "dimension nInputDims sizeAverage squeeze"),
    Schema("nnmod:Collapse", layers.Collapse, "nInputDim"),
    Schema("nnmod:Flatten", layers.Flatten, "startDim endDim"),
    Schema("nnmod:Identity", layers.Identity),
    Schema("nnmod:Reshape", layers.Reshape, "size batchMode"),
    Schema("nnmod:Squeeze", layers.Squeeze, "dim numInputDims"),
    Schema("nnmod:Unsqueeze", layers.Unsqueeze, "pos numInputDims"),
    Schema("nnmod:View", layers.View, "size numInputDims"),
    Schema("nnmod:Narrow", layers.Narrow, "dimension index length"),
    Schema("nnmod:Select", layers.Select, "dimension index"),
    # table
    Schema("nnmod:CAddTable", layers.CAddTable, "inplace"),
    Schema("nnmod:CAddTensorTable", layers.CAddTensorTable),
    Schema("nnmod:CDivTable", layers.CDivTable),
    Schema("nnmod:CMaxTable", layers.CMaxTable),
    Schema("nnmod:CMinTable", layers.CMinTable),
    Schema("nnmod:CMulTable", layers.CMulTable),
    Schema("nnmod:CSubTable", layers.CSubTable),
    Schema("nnmod:MixtureTable", layers.MixtureTable, "dim"),
    Schema("nnmod:CosineDistance", layers.CosineDistance),
    Schema("nnmod:DotProduct", layers.DotProduct),
    Schema("nnmod:MM", layers.MM, "transA transB"),
    Schema("nnmod:MV", layers.MV, "trans"),
    Schema("nnmod:PairwiseDistance", layers.PairwiseDistance, "norm"),
    Schema("nnmod:FlattenTable", layers.FlattenTable),
    Schema("nnmod:JoinTable", layers.JoinTable, "dimension nInputDims"),
    Schema("nnmod:NarrowTable", layers.NarrowTable, "offset length"),
    Schema("nnmod:SelectTable", layers.SelectTable, "index"),
    Schema("nnmod:SplitTable", layers.SplitTable, "dimension nInputDims"),
    Schema("nnmod:ZipTable", layers.ZipTable),
    Schema("nnmod:ZipTableOneToMany", layers.ZipTableOneToMany),
    # vision
    Schema("nnmod:AffineGridGeneratorBHWD", layers.AffineGridGeneratorBHWD, "height width"),
    Schema(
        "nnmod:AffineTransformMatrixGenerator",
        layers.AffineTransformMatrixGenerator,
        "useRotation useScale useTranslation",
    ),
    Schema("nnmod:BilinearSamplerBHWD", layers.BilinearSamplerBHWD),
    Schema(
        "nnmod:SpatialUpSamplingBilinear",
        layers.SpatialUpSamplingBilinear,
        "oheight owidth scale_factor",
    ),
    Schema("nnmod:SpatialUpSamplingNearest", layers.SpatialUpSamplingNearest, "scale_factor"),
    Schema("nnmod:UpSampling", layers.UpSampling, "mode scale_factor"),
)
