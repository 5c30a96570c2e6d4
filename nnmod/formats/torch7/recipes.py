"""Recipes for the classes whose stored fields do not match their constructor's arguments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import criterions, layers
from ...core.component import Component
from ...tools.multipliers import freeze
from .fields import Fields, convert_index

DEFAULT = object()  # selects the constructor's default, even if a field has the argument's name


@dataclass(frozen=True)
class Recipe:
    """How to build one stored component.

    `overrides` holds constructor arguments, parameters and running statistics, with Torch7's
    1-based indices. A name that is absent or None comes from the field of that name, or else from
    the constructor's default, which also upgrades files that lack later fields. `finalize` is
    called on the new component. `component_class` replaces the class in `CLASSES`.
    """

    overrides: Mapping[str, object] = field(default_factory=dict)
    finalize: Callable[[Any], object] | None = None
    component_class: type[Component] | None = None


type RecipeReader = Callable[[Fields], Recipe]

_READERS: dict[str, RecipeReader] = {}


def find_recipe(fields: Fields) -> Recipe:
    short_name = fields.class_name.partition(".")[2]
    reader = _READERS.get(fields.class_name) or _READERS.get(short_name)
    return reader(fields) if reader else Recipe()


def register_reader(class_names: str) -> Callable[[RecipeReader], RecipeReader]:
    """A class name without a package stands for both nn's and cudnn's class."""

    def add_reader(reader: RecipeReader) -> RecipeReader:
        _READERS.update(dict.fromkeys(class_names.split(), reader))
        return reader

    return add_reader


def register_renames(class_names: str, **field_names: str) -> None:
    """Each keyword is a constructor argument, and its value is the field that holds it."""
    register_reader(class_names)(
        lambda fields: Recipe({argument: fields.get(f) for argument, f in field_names.items()})
    )


def _get_weight_sizes(fields: Fields, *arguments: str) -> dict[str, int]:
    return dict(zip(arguments, fields["weight"].shape, strict=True))


def set_after_construction(**attributes: object) -> Callable[[Component], None]:
    def set_attributes(component: Component) -> None:
        for name, value in attributes.items():
            setattr(component, name, value)

    return set_attributes


def _require_child_count(fields: Fields, *counts: int) -> None:
    """For classes that are a Sequential in Torch7 and a single layer here."""
    if "modules" in fields and (count := len(fields.get_raw_list("modules"))) not in counts:
        expected = " or ".join(map(str, counts))
        raise ValueError(f"it holds {count} modules instead of the standard {expected}")


register_renames("Clamp HardTanh", min_value="min_val", max_value="max_val")
register_renames("GradientReversal HardShrink SoftShrink", lam="lambda")
register_renames("PairwiseDistance", p="norm")
register_renames("Power", p="pow")
register_renames("Replicate", nf="nfeatures")
register_renames("cudnn.SpatialCrossMapLRN", k="K")  # its name in early versions
register_renames("SpatialMaxUnpooling VolumetricMaxUnpooling", poolingModule="pooling")
register_renames("Sqrt", b="eps")
register_renames("Threshold", th="threshold", v="val")
register_renames("WeightedMSECriterion", w="weight")


# Activations


@register_reader("nn.ReLU")
def _read_relu(fields: Fields) -> Recipe:
    """Torch7's ReLU is a Threshold, whose fields can be changed."""
    overrides = {"th": fields.get("threshold", 0), "v": fields.get("val", 0)}
    return Recipe(overrides, component_class=layers.Threshold if any(overrides.values()) else None)


@register_reader("cudnn.ClippedReLU")
def _read_clipped_relu(fields: Fields) -> Recipe:
    return Recipe({"min_value": 0, "max_value": fields["ceiling"]})


@register_reader("CReLU")
def _read_crelu(fields: Fields) -> Recipe:
    _require_child_count(fields, 3)
    return Recipe()


@register_reader("SoftPlus")
def _read_softplus(fields: Fields) -> Recipe:
    return Recipe(finalize=set_after_construction(threshold=float(fields.get("threshold", 20))))


@register_reader("cudnn.VolumetricLogSoftMax cudnn.VolumetricSoftMax")
def _read_volumetric_softmax(fields: Fields) -> Recipe:
    return Recipe({"dimension": -4})


@register_reader("Dropout SpatialDropout VolumetricDropout")
def _read_dropout(fields: Fields) -> Recipe:
    is_stochastic = fields.get("stochastic_inference")
    return Recipe({"v1": not fields.get("v2"), "stochasticInference": is_stochastic})


# Linear layers


@register_reader("Cosine Linear")
def _read_linear(fields: Fields) -> Recipe:
    return Recipe(_get_weight_sizes(fields, "outputSize", "inputSize"))


def _reject_weight_decay(fields: Fields) -> None:
    if weight_decay := fields.get("weightDecay"):
        raise ValueError(f"weightDecay is {weight_decay}, but only 0 is supported in a layer")


@register_reader("SparseLinear")
def _read_sparse_linear(fields: Fields) -> Recipe:
    _reject_weight_decay(fields)
    return _read_linear(fields)


@register_reader("IndexLinear")
def _read_index_linear(fields: Fields) -> Recipe:
    _reject_weight_decay(fields)
    return Recipe({"keysOffset": fields["offset"] + 1})


@register_reader("Bilinear")
def _read_bilinear(fields: Fields) -> Recipe:
    return Recipe(_get_weight_sizes(fields, "outputSize", "inputSize1", "inputSize2"))


@register_reader("Euclidean WeightedEuclidean")
def _read_euclidean(fields: Fields) -> Recipe:
    return Recipe(_get_weight_sizes(fields, "inputSize", "outputSize"))


@register_reader("Add CAdd")
def _read_bias_layer(fields: Fields) -> Recipe:
    return Recipe(dict.fromkeys(("inputSize", "size"), fields["bias"].shape))


@register_reader("CMul")
def _read_gain_layer(fields: Fields) -> Recipe:
    return Recipe({"size": fields["weight"].shape})


@register_reader("LookupTable")
def _read_lookup_table(fields: Fields) -> Recipe:
    sizes = _get_weight_sizes(fields, "nIndex", "nOutput")
    return Recipe({**sizes, "paddingValue": fields.get("paddingValue") or DEFAULT})


@register_reader("PartialLinear")
def _read_partial_linear(fields: Fields) -> Recipe:
    overrides = {"weight": fields.get_nested("network", 0, 1)["weight"]}
    if np.array_equal(fields["partition"], fields["allcolumns"]):
        return Recipe(overrides)
    return Recipe(overrides, lambda module: module.setPartition(fields["partition"] - 1))


# Convolution


@register_reader("SpatialConvolution SpatialConvolutionMM")
def _read_convolution(fields: Fields) -> Recipe:
    if "padding" in fields:
        return Recipe({"padW": fields["padding"], "padH": fields["padding"]})
    return Recipe({"padH": fields.get("padH", 0)})


@register_reader("nn.VolumetricFullConvolution")
def _read_volumetric_full_convolution(fields: Fields) -> Recipe:
    """Versions without `adjW` stored output channels first, and the padding as pT, pW and pH."""
    overrides = {f"pad{axis}": fields.get(f"pad{axis}", fields.get(f"p{axis}")) for axis in "TWH"}
    if "adjW" not in fields:
        overrides["weight"] = np.ascontiguousarray(fields["weight"].swapaxes(0, 1))
    return Recipe(overrides)


@register_reader("SpatialConvolutionMap SpatialFullConvolutionMap")
def _read_convolution_map(fields: Fields) -> Recipe:
    return Recipe({"conMatrix": fields["connTable"] - 1})


@register_reader("cudnn.TemporalConvolution")
def _read_cudnn_temporal_convolution(fields: Fields) -> Recipe:
    """It runs along the height of an image."""
    if padding := fields.get("padH"):
        raise ValueError(f"padH is {padding}, but padding in time is not supported")
    return Recipe({"kW": fields["kH"], "dW": fields["dH"]})


# Pooling and resampling


@register_reader("nn.SpatialAveragePooling")
def _read_average_pooling(fields: Fields) -> Recipe:
    return Recipe({"divide": fields.get("divide", False)})  # the first version summed


@register_reader("cudnn.SpatialAveragePooling cudnn.VolumetricAveragePooling")
def _read_cudnn_average_pooling(fields: Fields) -> Recipe:
    """The first forward pass sets `mode`."""
    includes_padding = "EXCLUDE" not in fields["mode"] if "mode" in fields else None
    return Recipe({"divide": True, "count_include_pad": includes_padding})


@register_reader("SpatialLPPooling")
def _read_lp_pooling(fields: Fields) -> Recipe:
    """Torch7's is a Sequential of a power, a sum over windows and a root.

    Until October 2012 the middle layer averaged, through weights that were never trained. A file
    whose layers compute anything but the standard sum loads as those layers, frozen.
    """
    power, *pooling, root = fields.get_children()
    pnorm = power.get("pow", 2)
    is_standard = (
        power.class_name in ("nn.Square", "nn.Power")
        and root.class_name in ("nn.Sqrt", "nn.Power")
        and math.isclose(pnorm * root.get("pow", 0.5), 1)
        and _sums_plain_windows(pooling)
    )
    if not is_standard:
        return Recipe(finalize=_freeze_parameters, component_class=layers.Sequential)
    window = {name: pooling[0][name] for name in ("kW", "kH", "dW", "dH")}
    # The channel count is not stored, so the layer accepts any.
    overrides = {**window, "nInputPlane": 1, "pnorm": pnorm}
    return Recipe(overrides, set_after_construction(nInputPlane=None))


def _sums_plain_windows(stages: list[Fields]) -> bool:
    """Whether `stages` are an unpadded average pooling and the factors that turn it into a sum."""
    if not stages or not stages[0].class_name.endswith(".SpatialAveragePooling"):
        return False
    pooling, *factors = stages
    if any(pooling.get(name) for name in ("padW", "padH", "ceil_mode")):
        return False
    if any(factor.class_name != "nn.MulConstant" for factor in factors):
        return False
    divisor = pooling["kW"] * pooling["kH"] if pooling.is_cudnn or pooling.get("divide") else 1
    return math.prod(factor["constant_scalar"] for factor in factors) == divisor


def _freeze_parameters(container: layers.Sequential) -> None:
    if container.parameters()[0]:
        freeze(container)


@register_reader("SpatialFractionalMaxPooling")
def _read_spatial_fractional_pooling(fields: Fields) -> Recipe:
    return _read_fractional_pooling(fields, {"W": "W", "H": "H"}, [0, 1])


@register_reader("VolumetricFractionalMaxPooling")
def _read_volumetric_fractional_pooling(fields: Fields) -> Recipe:
    """Torch7 takes the last three axes as height, width and time."""
    return _read_fractional_pooling(fields, {"T": "H", "W": "T", "H": "W"}, [2, 0, 1])


def _read_fractional_pooling(
    fields: Fields, stored_axes: dict[str, str], sample_columns: list[int]
) -> Recipe:
    overrides = {}
    for axis, stored in stored_axes.items():
        overrides[f"poolSize{axis}"] = fields[f"poolSize{stored}"]
        overrides[f"out{axis}"] = fields.get(f"ratio{stored}") or fields[f"out{stored}"]
    if not fields.get("newRandomPool") or "randomSamples" not in fields:
        return Recipe(overrides)
    # After fixPoolingRegions, the stored samples define the windows.
    samples = np.ascontiguousarray(fields["randomSamples"][..., sample_columns])
    if samples.dtype.kind != "f" or not ((samples >= 0) & (samples < 1)).all():
        raise ValueError("randomSamples must lie in [0, 1)")
    return Recipe(overrides, set_after_construction(randomSamples=samples))


@register_reader("SpatialUpSamplingBilinear SpatialUpSamplingNearest UpSampling")
def _read_upsampling(fields: Fields) -> Recipe:
    sizes = {name: fields[name] for name in ("odepth", "oheight", "owidth") if name in fields}
    return Recipe(dict.fromkeys(("params", "scale"), fields.get("scale_factor", sizes)))


# Normalization


@register_reader("BatchNormalization SpatialBatchNormalization VolumetricBatchNormalization")
def _read_batch_normalization(fields: Fields) -> Recipe:
    overrides = {"nOutput": fields["running_mean"].size, "affine": "weight" in fields}
    if "running_var" not in fields:  # until 2016 it stored 1 / sqrt(variance + eps)
        overrides["running_var"] = fields["running_std"] ** -2.0 - fields.get("eps", 1e-5)
    return Recipe(overrides)


@register_reader("LayerNormalization")
def _read_layer_normalization(fields: Fields) -> Recipe:
    _require_child_count(fields, 4, 6)
    size = round(fields.get_nested(3)["constant_scalar"] ** 2)
    overrides = {"nOutput": size, "eps": fields.get_nested(2)["eps"]}
    if len(fields.get_children()) == 4:
        return Recipe({**overrides, "affine": False})
    weight = fields.get_nested(4)["weight"]
    return Recipe({**overrides, "weight": weight, "bias": fields.get_nested(5)["bias"]})


@register_reader("SpatialSubtractiveNormalization SpatialDivisiveNormalization")
def _read_local_normalization(fields: Fields) -> Recipe:
    """Torch7 computes with the inner modules; the layer's own fields only initialize them."""
    for name in ("meanestimator", "stdestimator"):
        for stage in fields.get_nested(name).get_children() if name in fields else ():
            if "weight" in stage:
                _require_kernel_weights(stage, fields["kernel"], name)
    if "thresholder" not in fields:
        return Recipe()
    thresholder = fields.get_nested("thresholder")
    return Recipe({"threshold": thresholder["threshold"], "thresval": thresholder["val"]})


def _require_kernel_weights(convolution: Fields, kernel: np.ndarray, field_name: str) -> None:
    filters = convolution["weight"].reshape(-1, kernel.size).astype(np.float64)
    expected = kernel.ravel() * filters[0].sum() / kernel.sum()
    has_bias = np.any(convolution.get("bias", 0))
    if has_bias or not np.allclose(filters, expected, 1e-3, 1e-3 * abs(expected).max()):
        raise ValueError(f"the weights of {field_name} differ from the layer's kernel")


@register_reader("SpatialContrastiveNormalization")
def _read_contrastive_normalization(fields: Fields) -> Recipe:
    if "normalizer" not in fields:
        return Recipe()
    subtractive, divisive = fields.get_nested("normalizer").get_children()
    _read_local_normalization(subtractive)
    return _read_local_normalization(divisive)


@register_reader("WeightNorm")
def _read_weight_norm(fields: Fields) -> Recipe:
    # The inner module is stored without its weight, which every forward pass recomputes.
    weight = np.zeros(fields["v"].size, fields["v"].dtype).reshape(fields["weightSize"])
    fields.get_nested(0).raw["weight"] = weight
    return Recipe()


# Shapes, tables and containers


@register_reader("Mean")
def _read_mean(fields: Fields) -> Recipe:
    """Torch7's Mean is a Sum, whose fields can be changed."""
    flags = {name: bool(fields.get(name, True)) for name in ("sizeAverage", "squeeze")}
    overrides = {**_read_reduction(fields).overrides, **flags}
    return Recipe(overrides, component_class=None if all(flags.values()) else layers.Sum)


@register_reader("Max Min Sum")
def _read_reduction(fields: Fields) -> Recipe:
    """Torch7 ignores `nInputDims` for a negative dimension, so files hold values such as -1."""
    return Recipe({"nInputDims": DEFAULT} if fields.get("dimension", 1) < 0 else {})


@register_reader("Narrow")
def _read_narrow(fields: Fields) -> Recipe:
    """Given a negative offset, Torch7 starts at the first entry and drops the last `length`."""
    if fields["index"] >= 0:
        return Recipe({"offset": fields["index"]})
    if (length := fields["length"]) < 0:
        raise ValueError(f"the offset {fields['index']} and the length {length} are both negative")
    return Recipe({"offset": 1, "length": -1 - length})


@register_reader("Transpose")
def _read_transpose(fields: Fields) -> Recipe:
    pairs = [pair.get_sequence() for pair in fields.get_raw_list("permutations")]
    return Recipe({"permutations": [list(map(convert_index, pair)) for pair in pairs]})


@register_reader("Copy")
def _read_copy(fields: Fields) -> Recipe:
    dtypes = fields.get_dtype("gradInput"), fields.get_dtype("output")
    intype, outtype = (np.dtype(np.float32) if dtype == np.float16 else dtype for dtype in dtypes)
    return Recipe() if intype == outtype else Recipe({"intype": intype, "outtype": outtype})


@register_reader("MixtureTable")
def _read_mixture_table(fields: Fields) -> Recipe:
    """Torch7's forward pass fills in `dim` with the default for that input."""
    is_default = fields.get("table") or fields.get("dim") == fields.get("dimG")
    return Recipe({"dim": DEFAULT} if is_default else {})


@register_reader("DontCast")
def _read_dont_cast(fields: Fields) -> Recipe:
    return Recipe({"moduleType": "float64" if "Double" in fields["moduleType"] else "float32"})


@register_reader("GPU")
def _read_gpu(fields: Fields) -> Recipe:
    return Recipe({"outdevice": fields.get("outdevice") or DEFAULT})


@register_reader("nn.DataParallelTable")
def _read_data_parallel_table(fields: Fields) -> Recipe:
    return Recipe({"modules": [fields.convert(fields.get_raw_list("modules")[0])]})


@register_reader("MapTable")
def _read_map_table(fields: Fields) -> Recipe:
    modules = fields.get_raw_list("modules")
    distinct = modules[:1] if fields.get("shared", True) else modules
    return Recipe({"modules": list(map(fields.convert, distinct))})


# Criterions


@register_reader("ClassNLLCriterion SpatialClassNLLCriterion")
def _read_class_nll_criterion(fields: Fields) -> Recipe:
    ignored = fields.get("ignoreIndex", -100)
    overrides = {name: fields.get(name) for name in ("weights", "sizeAverage")}
    return Recipe({**overrides, "ignoreIndex": DEFAULT if ignored == -100 else ignored - 1})


@register_reader("CrossEntropyCriterion MultiLabelSoftMarginCriterion")
def _read_wrapping_criterion(fields: Fields) -> Recipe:
    """An activation and an inner criterion, which holds the settings unless they were changed."""
    inner = next((fields.get_nested(name) for name in ("nll", "bce") if name in fields), fields)
    overrides = dict(_read_class_nll_criterion(inner).overrides)
    if "oldSizeAverage" in fields and fields["oldSizeAverage"] != fields["sizeAverage"]:
        overrides["sizeAverage"] = fields["sizeAverage"]
    return Recipe(overrides)


@register_reader("cudnn.SpatialCrossEntropyCriterion")
def _read_spatial_cross_entropy_criterion(fields: Fields) -> Recipe:
    inner = fields.get_nested("nll")
    if inner.class_name == "nn.SpatialClassNLLCriterion":
        size_average = fields["sizeAverage"]
    else:  # in earlier versions the inner criterion's own setting applied
        size_average = inner.get("sizeAverage", True)
    criterion = criterions.SpatialClassNLLCriterion(inner.get("weights"), size_average)
    return Recipe({"criterion": criterion, "inputModule": fields["slsm"]})


@register_reader("CosineEmbeddingCriterion MarginRankingCriterion")
def _read_pair_criterion(fields: Fields) -> Recipe:
    return Recipe({"sizeAverage": fields.get("sizeAverage", False)})  # early versions summed


@register_reader("ClassSimplexCriterion")
def _read_class_simplex_criterion(fields: Fields) -> Recipe:
    return Recipe({"nClasses": min(fields["simplex"].shape)})


@register_reader("MultiCriterion ParallelCriterion")
def _read_weighted_sum(fields: Fields) -> Recipe:
    def add_terms(total: criterions.MultiCriterion | criterions.ParallelCriterion) -> None:
        terms = zip(fields.get_raw_list("criterions"), fields.get_raw_list("weights"), strict=True)
        for criterion, weight in terms:
            total.add(fields.convert(criterion), weight)

    return Recipe(finalize=add_terms)
