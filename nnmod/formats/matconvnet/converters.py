"""Creates the modules that compute each type of MatConvNet layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from optim.runtime import Shape
from optim.validation import require_integer

from ... import layers as nn
from ...core.module import Module, get_gradient_name
from ...core.multipliers import LEARNING_RATE_ATTRIBUTE, WEIGHT_DECAY_ATTRIBUTE
from ...layers.convolution.standard import Convolution
from ...tools.multipliers import set_multiplier
from . import modules, sampling
from .records import LayerRecord, Parameter


@dataclass
class Channels:
    """The channel count of a variable. Variables that must agree share one object.

    A file does not store a convolution's group count, which follows from `count`. For the network's
    input, `count` is unknown until a layer with weights reads it, and `declared_count` is a hint
    from the metadata.
    """

    count: int | None = None
    declared_count: int | None = None


type Conversion = tuple[list[Module], Channels]
type Converter = Callable[[LayerRecord, list[Channels]], Conversion]
type ModuleFactory = Callable[[LayerRecord], Module]

CONVERTERS: dict[str, Converter] = {}
INPUT_COUNTS: dict[str, tuple[int, float]] = {}  # the minimum and maximum for each layer type


def register_converter(
    *types: str, input_counts: tuple[int, float] = (1, 1)
) -> Callable[[Converter], Converter]:
    def add_converter(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(types, converter))
        INPUT_COUNTS.update(dict.fromkeys(types, input_counts))
        return converter

    return add_converter


def _register_factory(*types: str) -> Callable[[ModuleFactory], ModuleFactory]:
    """For a layer that becomes one module and keeps the channel count."""

    def add_factory(factory: ModuleFactory) -> ModuleFactory:
        register_converter(*types)(lambda record, inputs: ([factory(record)], inputs[0]))
        return factory

    return add_factory


def _assign_parameter(
    module: Module, name: str, parameter: Parameter, shape: Shape, dtype: str
) -> None:
    """Set a parameter and its multipliers. Layers that share it get the same arrays."""
    if (array := parameter.to_nchw()).size != math.prod(shape):
        raise ValueError(f"the {name} has {array.size} elements, but needs {math.prod(shape)}")
    if shape not in parameter.arrays_by_shape:
        converted = array.astype(dtype, order="C").reshape(shape)
        parameter.arrays_by_shape[shape] = converted, np.zeros(shape, dtype)
    value, gradient = parameter.arrays_by_shape[shape]
    setattr(module, name, value)
    setattr(module, get_gradient_name(name), gradient)
    set_multiplier(module, LEARNING_RATE_ATTRIBUTE, name, parameter.learning_rate)
    set_multiplier(module, WEIGHT_DECAY_ATTRIBUTE, name, parameter.weight_decay)


def _assign_filters(
    module: Convolution, record: LayerRecord, input_count: int, output_count: int
) -> None:
    """Resize a convolution that was built with one channel per group to skip initialization."""
    module.nInputPlane = input_count
    module.nOutputPlane = output_count
    filters = record.require_parameter(0)
    _assign_parameter(module, "weight", filters, filters.to_nchw().shape, record.dtype)
    if (bias := record.get_parameter(1)) is None or not record.get_number("hasBias", 1):
        module.noBias()
    else:
        _assign_parameter(module, "bias", bias, (output_count,), record.dtype)


@register_converter("conv")
def _convert_convolution(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    output_count, depth, kH, kW = record.require_parameter(0).to_nchw().shape

    def fits_filters(count: int) -> bool:
        return count % depth == 0 and output_count % (count // depth) == 0

    if (channels := inputs[0]).count is None:
        declared = channels.declared_count
        channels.count = declared if declared and fits_filters(declared) else depth
    if not fits_filters(channels.count):
        raise ValueError(
            f"{output_count} filters of depth {depth} do not fit {channels.count} channels"
        )
    groups = channels.count // depth
    top, bottom, left, right = record.get_sizes("pad", 0, 4, 0)
    dH, dW = record.get_sizes("stride", 1, 2)
    dilationH, dilationW = record.get_sizes("dilate", 1, 2)
    is_symmetric = top == bottom and left == right
    padW, padH = (left, top) if is_symmetric else (0, 0)
    geometry = groups, groups, kW, kH, dW, dH, padW, padH
    module: Convolution
    if dilationH == dilationW == 1:
        module = nn.SpatialConvolution(*geometry, groups=groups)
    else:
        module = nn.SpatialDilatedConvolution(*geometry, dilationW, dilationH, groups=groups)
    _assign_filters(module, record, channels.count, output_count)
    padding = [] if is_symmetric else [nn.SpatialZeroPadding(left, right, top, bottom)]
    return [*padding, module], Channels(output_count)


@register_converter("convt", "convtranspose")
def _convert_transposed_convolution(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    record.require_default("dilate", 1)
    input_count, depth, kH, kW = record.require_parameter(0).to_nchw().shape
    (groups,) = record.get_sizes("numGroups", 1, 1)
    dH, dW = record.get_sizes("upsample", 1, 2)
    if input_count % groups:
        raise ValueError(f"{groups} groups do not divide its {input_count} input channels")
    inputs[0].count = inputs[0].count or input_count
    top, bottom, left, right = record.get_sizes("crop", 0, 4, 0)
    is_symmetric = top == bottom and left == right
    padW, padH = (left, top) if is_symmetric else (0, 0)
    module = nn.SpatialFullConvolution(groups, groups, kW, kH, dW, dH, padW, padH, groups=groups)
    _assign_filters(module, record, input_count, depth * groups)
    cropping = [] if is_symmetric else [nn.SpatialZeroPadding(-left, -right, -top, -bottom)]
    return [module, *cropping], Channels(depth * groups)


def _create_pooling(
    is_average: bool, window: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> Module:
    kH, kW = window
    dH, dW = stride
    top, bottom, left, right = padding
    if top == bottom <= kH // 2 and left == right <= kW // 2:
        if is_average:
            return nn.SpatialAveragePooling(kW, kH, dW, dH, left, top).setCountExcludePad()
        return nn.SpatialMaxPooling(kW, kH, dW, dH, left, top)
    geometry = kW, kH, dW, dH, left, right, top, bottom
    if is_average:
        return modules.UnevenAveragePooling(*geometry).setCountExcludePad()
    return modules.UnevenMaxPooling(*geometry)


@_register_factory("pool", "pooling")
def _create_pooling_layer(record: LayerRecord) -> Module:
    record.require_default("dilate", 1)
    window = record.get_sizes("poolSize" if "poolSize" in record.options else "pool", None, 2)
    stride = record.get_sizes("stride", 1, 2)
    padding = record.get_sizes("pad", 0, 4, 0)
    return _create_pooling(record.uses_average_pooling(), window, stride, padding)


@register_converter("bnorm", "batchnorm")
def _convert_batch_normalization(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    count = record.require_parameter(0).to_nchw().size
    eps = record.get_number("epsilon", 1e-5)
    module: nn.SpatialBatchNormalization
    if (moments := record.get_parameter(2)) is None or not moments.to_nchw().any():
        module = modules.BatchOnlyNormalization(count, eps)
    elif (size := moments.to_nchw().size) != 2 * count:
        raise ValueError(f"the moments have {size} elements, but need {count} x 2")
    else:
        mean, sigma = np.reshape(np.asarray(moments.value, np.float64), (count, 2), order="F").T
        # sigma**2 includes epsilon. Subtracting a much larger epsilon would lose its precision.
        min_variance = float((sigma**2).min())
        eps = min_variance if min_variance < eps / 2 else eps
        module = nn.SpatialBatchNormalization(count, eps, min(moments.learning_rate, 1))
        statistics = mean.astype(record.dtype), (sigma**2 - eps).astype(record.dtype)
        statistics = moments.statistics_by_eps.setdefault(eps, statistics)
        module.running_mean, module.running_var = statistics
        module.frozen = False  # MatConvNet uses batch statistics even at learning rates of 0
    for index, name in enumerate(("weight", "bias")):
        _assign_parameter(module, name, record.require_parameter(index), (count,), record.dtype)
    inputs[0].count = inputs[0].count or count
    return [module], inputs[0]


_register_factory("sigmoid")(lambda record: nn.Sigmoid())
_register_factory("tanh")(lambda record: nn.Tanh())
_register_factory("dropout")(lambda record: nn.Dropout(record.get_number("rate", 0.5)))


@_register_factory("relu")
def _create_relu(record: LayerRecord) -> Module:
    return nn.LeakyReLU(leak) if (leak := record.get_number("leak", 0)) else nn.ReLU()


@_register_factory("softmax")
def _create_softmax(record: LayerRecord) -> Module:
    record.require_default("dim", 3)
    return nn.SpatialSoftMax()


@_register_factory("lrn", "normalize")
def _create_response_normalization(record: LayerRecord) -> Module:
    size, kappa, alpha, beta = record.get_numbers("param", [5, 1, 2e-5, 0.75], 4)
    return nn.SpatialCrossMapLRN(int(size), alpha * size, beta, kappa)  # which divides by size


def _combine_with_input(combiner: Module, *branch: Module) -> Module:
    """The module that computes combiner([x, branch(x)])."""
    return nn.Sequential(nn.ConcatTable(nn.Identity(), nn.Sequential(*branch)), combiner)


@_register_factory("noffset", "normoffset")
def _create_norm_offset(record: LayerRecord) -> Module:
    weight, power = record.get_numbers("param", [1, 0.5], 2)
    energy = nn.Square(), nn.Sum(-3, squeeze=False), nn.Threshold(1e-8, 1e-8)
    offset = *energy, nn.Power(power), nn.MulConstant(-weight)
    return _combine_with_input(modules.BroadcastAdd(), *offset)


@_register_factory("spnorm", "spatialnorm")
def _create_spatial_normalization(record: LayerRecord) -> Module:
    *sizes, alpha, beta = record.get_numbers("param", [2, 2, 10, 2], 4)
    window = [require_integer("the window size", size) for size in sizes]
    padding = [side // 2 for size in window for side in (size - 1, size)]
    energy = nn.Square(), _create_pooling(True, window, [1, 1], padding), nn.MulConstant(alpha)
    return _combine_with_input(nn.CMulTable(), *energy, nn.AddConstant(1), nn.Power(-beta))


@register_converter("sum", input_counts=(1, math.inf))
def _convert_sum(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    return [nn.CAddTable()], next((channels for channels in inputs if channels.count), inputs[0])


@register_converter("concat", input_counts=(1, math.inf))
def _convert_concat(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    if (dim := record.get_number("dim", 3)) not in (1, 2, 3, 4):
        raise ValueError(f"dim must be 1, 2, 3 or 4, got {dim:g}")
    counts = [channels.count or 0 for channels in inputs]
    output = Channels(sum(counts) if all(counts) else None) if dim == 3 else inputs[0]
    return [nn.JoinTable((-2, -1, -3, -4)[int(dim) - 1])], output


@register_converter("scale", input_counts=(1, 3))
def _convert_scale(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    """x * gain + bias, where the gain and the bias are further inputs, or else parameters."""
    steps: list[Module] = [modules.BroadcastMultiply()] if len(inputs) > 1 else []
    if len(inputs) == 3:
        product = nn.Sequential(nn.NarrowTable(0, 2), *steps)
        steps = [nn.ConcatTable(product, nn.SelectTable(2)), modules.BroadcastAdd()]
    operand_names = ["weight", "bias"] if record.get_number("hasBias", 1) else ["weight"]
    for index, name in enumerate(operand_names[len(inputs) - 1 :]):
        parameter = record.require_parameter(index)
        shape = parameter.to_nchw().shape
        shape = shape[1:] if shape[0] == 1 else shape
        steps.append(nn.CMul(shape) if name == "weight" else nn.CAdd(shape))
        _assign_parameter(steps[-1], name, parameter, shape, record.dtype)
    max_count = max(channels.count or 0 for channels in inputs)
    return [nn.Sequential(*steps)], Channels(max_count) if max_count > 1 else inputs[0]


@register_converter("crop", input_counts=(2, 2))
def _convert_crop(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    return [modules.CropLike(*record.get_sizes("crop", 0, 2, 0))], inputs[0]


@register_converter("pdist", input_counts=(2, 2))
def _convert_distance(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    record.require_default("hinge", 0)
    record.require_default("instanceWeights")
    if (p := record.get_number("p", 2)) <= 0:
        raise ValueError(f"p must be positive, got {p:g}")
    steps = nn.Sequential(nn.ParallelTable(nn.Identity(), nn.MulConstant(-1)))
    steps.add(modules.BroadcastAdd()).add(nn.Abs()).add(nn.Power(p)).add(nn.Sum(-3, squeeze=False))
    if not record.get_number("noRoot", 0):
        # The threshold zeroes the root's infinite gradient where the two inputs are equal.
        steps.add(nn.Threshold(0, 0)).add(nn.Power(1 / p))
    if record.get_number("aggregate", 0):
        steps.add(nn.Sum(-1, squeeze=False)).add(nn.Sum(-2, squeeze=False))
    return [steps], Channels(1)


@register_converter("roipooling", input_counts=(2, 2))
def _convert_roi_pooling(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    row_count, column_count = record.get_sizes("subdivisions", 6, 2)
    coefficients = record.get_numbers("transform", 1, 1, 2, 6)
    if len(coefficients) == 6:  # column-major, for 1-based pixel coordinates
        a, b, c, d, u, v = coefficients
        transform = (a, c, a + c + u - 1), (b, d, b + d + v - 1)
    else:
        transform = (coefficients[0], 0, 0), (0, coefficients[-1], 0)
    module = sampling.ROIPooling(column_count, row_count, transform, record.uses_average_pooling())
    if not record.get_number("flatten", 0):
        return [module], inputs[0]
    # In MATLAB's flattened order the row varies fastest, then the column, then the channel.
    flattening = nn.Transpose((2, 3)), nn.View(-1, 1, 1).setNumInputDims(3)
    return [nn.Sequential(module, *flattening)], Channels()


@register_converter("affinegridgenerator", "uniformscalinggridgenerator", "uniformscalinggridgen")
def _convert_grid_generator(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    (width,) = record.get_sizes("Wo", None, 1)
    (height,) = record.get_sizes("Ho", None, 1)
    is_uniform = record.normalized_type.startswith("uniform")
    return [sampling.AffineGrid(width, height, is_uniform)], Channels(width)


@register_converter("bilinearsampler", input_counts=(2, 2))
def _convert_bilinear_sampler(record: LayerRecord, inputs: list[Channels]) -> Conversion:
    return [sampling.BilinearSampler()], inputs[0]
