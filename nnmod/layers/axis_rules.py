"""How each built-in layer moves the batch axis and the class axis; see `nnmod.core.axes`.

A rule assigns the roles of a layer's output, and raises ValueError if the layer operates across the
samples of a batch. A layer without a rule gets the default one, which suits elementwise layers.
Containers that reshape or slice the input of their children assign those roles themselves.
"""

from optim.runtime import Array

from ..core.axes import (
    NO_ROLES,
    AxisRoles,
    apply_axis_rule,
    apply_default_axis_rule,
    get_array_roles,
    set_array_roles,
)
from ..core.checks import validate_axis
from ..core.module import Module
from ..trees import ArrayTree, Table, is_table, iter_leaves
from .activation.rectifiers import CReLU, GatedLinearUnit, PReLU
from .attention import MultiHeadAttention, PositionalEmbedding
from .axes import merge_roles, track_concatenation, validate_new_axis
from .convolution.standard import Convolution
from .linear.bilinear import Bilinear
from .linear.dense import Linear
from .linear.lookup import LookupTable
from .linear.scaling import CAdd, CMul
from .normalization.batch import BatchNormalization
from .normalization.contrast import LocalNormalization
from .normalization.response import SpatialCrossMapLRN
from .normalization.standardization import Standardization
from .pooling.lp import FeatureLPPooling
from .recurrent.base import Recurrent
from .recurrent.bidirectional import Bidirectional
from .rows import RowWise
from .shape.constant import Constant
from .shape.indexing import Index, MaskedSelect, OneHot
from .shape.padding import Padding, PaddingBase
from .shape.rearranging import Convert, PixelShuffle, Replicate, Transpose
from .shape.reductions import Normalize, Reduction
from .shape.reshaping import Reshape, ReshapeBase, View
from .shape.slicing import Narrow, Select
from .spatial import SpatialModule
from .table.arithmetic import CAddTable, CAddTensorTable, ElementwiseTable, MixtureTable
from .table.products import MM, MV, VectorPair
from .table.structure import JoinTable, SplitTable

_ADD_SAMPLE_AXES = "give each sample all the axes that the layer expects"


def _get_roles_within_samples(array: Array, axis_count: int) -> AxisRoles:
    """The roles of the input of a layer that operates along the last `axis_count` axes."""
    roles = get_array_roles(array)
    roles.reject_batch_axis(*range(array.ndim - axis_count, array.ndim), remedy=_ADD_SAMPLE_AXES)
    return roles


def _align_trailing_axes(roles: AxisRoles, array: Array, output: Array) -> AxisRoles:
    """The roles of `array` after broadcasting has prepended axes to reach the rank of `output`."""
    return roles.map_axes(lambda axis: axis + output.ndim - array.ndim)


def _set_last_class_axis(output: Array, roles: AxisRoles) -> None:
    set_array_roles(output, roles.with_class_axis(output.ndim - 1))


# Layers that produce scores


@apply_axis_rule.register(Linear)
@apply_axis_rule.register(RowWise)
@apply_axis_rule.register(Bilinear)
def _track_linear(module: Module, input: ArrayTree, output: Array) -> None:
    _set_last_class_axis(output, _get_roles_within_samples(next(iter_leaves(input)), 1))


@apply_axis_rule.register(LookupTable)
@apply_axis_rule.register(OneHot)
def _track_embedding(module: Module, input: Array, output: Array) -> None:
    _set_last_class_axis(output, get_array_roles(input))


@apply_axis_rule.register(Recurrent)
@apply_axis_rule.register(Bidirectional)
@apply_axis_rule.register(MultiHeadAttention)
@apply_axis_rule.register(PositionalEmbedding)
def _track_sequence_layer(module: Module, input: ArrayTree, output: ArrayTree) -> None:
    roles = _get_roles_within_samples(next(iter_leaves(input)), 2)
    for array in iter_leaves(output):
        _set_last_class_axis(array, roles)


@apply_axis_rule.register(SpatialModule)
def _track_spatial(module: SpatialModule, input: ArrayTree, output: ArrayTree) -> None:
    source = next(iter_leaves(input))
    sample_rank = len(module.axes) + 1
    if is_table(output) or output.ndim != source.ndim or source.ndim - sample_rank not in (0, 1):
        apply_default_axis_rule(module, input, output)
        return
    channel_axis = source.ndim - (1 if module.channels_last else sample_rank)
    mixes_channels = isinstance(module, Convolution | LocalNormalization | SpatialCrossMapLRN)
    roles = get_array_roles(source)
    if mixes_channels or roles.batch_axis != channel_axis:
        roles = _get_roles_within_samples(source, sample_rank)
    if isinstance(module, Convolution) or roles.class_axis is None:
        roles = roles.with_class_axis(channel_axis)
    set_array_roles(output, roles)


@apply_axis_rule.register(MM)
@apply_axis_rule.register(MV)
def _track_matrix_product(module: Module, input: Table, output: Array) -> None:
    left, right = input
    left_roles = get_array_roles(left)
    if isinstance(module, MM | MV) and left.ndim == 2 and left_roles.batch_axis is not None:
        # The rows of a single matrix can be the samples, if the other factor is not batched.
        is_transposed = module.transA if isinstance(module, MM) else module.trans
        left_roles.reject_batch_axis(0 if is_transposed else 1, remedy=_ADD_SAMPLE_AXES)
        left_roles = left_roles.map_axes(lambda axis: 0)
    else:
        left_roles = _get_roles_within_samples(left, 2)
    right_roles = _get_roles_within_samples(right, 2 if isinstance(module, MM) else 1)
    if isinstance(module, MM):
        left_roles = _align_trailing_axes(left_roles, left, output)
        right_roles = _align_trailing_axes(right_roles, right, output)
    batch_roles = [roles.with_class_axis(None) for roles in (left_roles, right_roles)]
    _set_last_class_axis(output, merge_roles(batch_roles))


# Layers that keep the order of the axes


@apply_axis_rule.register(Normalize)
def _track_row_normalization(module: Module, input: Array, output: Array) -> None:
    roles = _get_roles_within_samples(input, 1)
    if roles.class_axis is None:
        roles = roles.with_class_axis(output.ndim - 1)
    set_array_roles(output, roles)


@apply_axis_rule.register(Standardization)
def _track_standardization(module: Standardization, input: Array, output: Array) -> None:
    parameter_axes = module._get_layout(input).parameter_axes
    roles = _get_roles_within_samples(input, input.ndim - parameter_axes[0])
    if roles.class_axis is None and len(parameter_axes) == 1:
        roles = roles.with_class_axis(parameter_axes[0])
    set_array_roles(output, roles)


@apply_axis_rule.register(BatchNormalization)
def _track_batch_normalization(module: BatchNormalization, input: Array, output: Array) -> None:
    """It is defined over the batch, so only the channel axis may not hold the samples."""
    channel_axis = int(input.ndim > len(module.axes) + 1)
    roles = get_array_roles(input)
    roles.reject_batch_axis(channel_axis, remedy=_ADD_SAMPLE_AXES)
    if roles.class_axis is None:
        roles = roles.with_class_axis(channel_axis)
    set_array_roles(output, roles)


@apply_axis_rule.register(PaddingBase)
def _track_border_padding(module: PaddingBase, input: Array, output: Array) -> None:
    set_array_roles(output, _get_roles_within_samples(input, len(module.sides)))


@apply_axis_rule.register(PixelShuffle)
def _track_pixel_shuffle(module: Module, input: Array, output: Array) -> None:
    set_array_roles(output, _get_roles_within_samples(input, 3).with_class_axis(output.ndim - 3))


def _track_single_axis(input: Array, output: Array, axis: int) -> None:
    """For a layer that operates along `axis`, and either keeps or removes it."""
    roles = get_array_roles(input)
    roles.reject_batch_axis(axis)
    if output.ndim < input.ndim:
        roles = roles.remove_axis(axis)
    set_array_roles(output, roles)


@apply_axis_rule.register(Select)
@apply_axis_rule.register(Narrow)
def _track_slice(module: Select | Narrow, input: Array, output: Array) -> None:
    _track_single_axis(input, output, validate_axis(module.dimension, input.ndim))


@apply_axis_rule.register(Reduction)
def _track_reduction(module: Reduction, input: Array, output: Array) -> None:
    axis = validate_axis(module.dimension, input.ndim, module.nInputDims)
    _track_single_axis(input, output, axis)
    if (roles := get_array_roles(output)).class_axis == axis and output.ndim == input.ndim:
        set_array_roles(output, roles.with_class_axis(None))


@apply_axis_rule.register(Padding)
def _track_padding(module: Padding, input: Array, output: Array) -> None:
    _track_single_axis(input, output, module._get_axis(input))


@apply_axis_rule.register(CReLU)
def _track_concatenated_relu(module: CReLU, input: Array, output: Array) -> None:
    _track_single_axis(input, output, validate_axis(0, input.ndim, module.nInputDims))


@apply_axis_rule.register(GatedLinearUnit)
def _track_gated_linear_unit(module: GatedLinearUnit, input: Array, output: Array) -> None:
    axis = -1 if module.dim is None else module.dim
    _track_single_axis(input, output, validate_axis(axis, input.ndim))


@apply_axis_rule.register(FeatureLPPooling)
def _track_feature_pooling(module: FeatureLPPooling, input: Array, output: Array) -> None:
    roles = get_array_roles(input)
    roles.reject_batch_axis(int(module.batch_mode), remedy="pass batch_mode=True")
    set_array_roles(output, roles)


@apply_axis_rule.register(PReLU)
def _track_parametric_relu(module: PReLU, input: Array, output: Array) -> None:
    roles = get_array_roles(input)
    if module.nOutputPlane > 1:
        roles.reject_batch_axis(int(input.ndim > 1), remedy=_ADD_SAMPLE_AXES)
    set_array_roles(output, roles)


@apply_axis_rule.register(CMul)
@apply_axis_rule.register(CAdd)
def _track_broadcast(module: CMul | CAdd, input: Array, output: Array) -> None:
    roles = get_array_roles(input)
    shape = (module.weight if isinstance(module, CMul) else module.bias).shape
    if roles.class_axis is None and shape == input.shape[-1:] != (1,):
        roles = roles.with_class_axis(input.ndim - 1)  # one parameter for each feature
    if roles.batch_axis is not None and len(shape) <= input.ndim:
        shape = (1,) * (input.ndim - len(shape)) + shape
        broadcasts = all(size in (1, input.shape[axis]) for axis, size in enumerate(shape))
        if broadcasts and shape[roles.batch_axis] > 1 and roles.batch_stride == 1:
            roles.reject_batch_axis(roles.batch_axis, remedy="give it the shape of one sample")
    set_array_roles(output, roles)


# Layers that move, add or merge axes


def _permute_roles(input: Array, order: list[int]) -> AxisRoles:
    """Scores of width 1 are transposed in order to be normalized along another axis."""
    roles = get_array_roles(input)
    if roles.class_axis is not None and input.shape[roles.class_axis] == 1:
        roles = roles.with_class_axis(None)
    return roles.map_axes(order.index)


@apply_axis_rule.register(Transpose)
def _track_transpose(module: Transpose, input: Array, output: Array) -> None:
    order = list(range(input.ndim))
    for pair in module.permutations:
        first, second = (validate_axis(axis, input.ndim, module.numInputDims) for axis in pair)
        order[first], order[second] = order[second], order[first]
    set_array_roles(output, _permute_roles(input, order))


@apply_axis_rule.register(Convert)
def _track_conversion(module: Convert, input: Array, output: Array) -> None:
    source, target = module.inputShape, module.outputShape
    if source == "b*" or sorted(source) != sorted(target):
        apply_default_axis_rule(module, input, output)
        return
    if input.ndim < len(source):
        source, target = source.replace("b", ""), target.replace("b", "")
    set_array_roles(output, _permute_roles(input, [source.index(letter) for letter in target]))


@apply_axis_rule.register(Replicate)
def _track_replication(module: Replicate, input: Array, output: Array) -> None:
    axis = validate_new_axis(module.dim, input.ndim, module.ndim)
    set_array_roles(output, get_array_roles(input).insert_axis(axis))


@apply_axis_rule.register(ReshapeBase)
def _track_reshape(module: ReshapeBase, input: Array, output: Array) -> None:
    before = get_array_roles(input)
    roles = before.reshape(input.shape, output.shape)
    if roles.class_axis == 0 and output.ndim > 1:
        # A leading axis of inferred size counts rows. In a batch it would also hold the samples, so
        # it must not be the class axis for a single sample either.
        is_inferred = isinstance(module, View | Reshape) and (
            output.ndim > len(module.size) or module.size[0] == -1
        )
        if is_inferred or before.class_axis != 0:
            roles = roles.with_class_axis(None)
    elif (
        before.class_axis == input.ndim - 1
        and roles.class_axis is None
        and input.ndim <= 2
        and output.shape[:-2] == input.shape[:-1]
        and output.ndim == input.ndim + 1
    ):
        # A vector of scores became a matrix, whose rows Torch7 normalizes for a single sample.
        roles = roles.with_class_axis(output.ndim - 1)
    set_array_roles(output, roles)


@apply_axis_rule.register(Constant)
def _track_constant(module: Constant, input: Array, output: Array) -> None:
    roles = get_array_roles(input).with_class_axis(None)
    is_repeated = output.ndim > module.value.ndim and roles.batch_axis == 0
    set_array_roles(output, roles if is_repeated else NO_ROLES)


@apply_axis_rule.register(Index)
def _track_index(module: Index, input: Table, output: Array) -> None:
    source, indices = input
    axis = validate_axis(module.dimension, source.ndim)
    roles = get_array_roles(source)
    roles.reject_batch_axis(axis)
    index_roles = get_array_roles(indices).with_class_axis(None).map_axes(lambda _: axis)
    set_array_roles(output, merge_roles([roles, index_roles]))


@apply_axis_rule.register(MaskedSelect)
def _track_masked_selection(module: Module, input: Table, output: Array) -> None:
    set_array_roles(output, AxisRoles(get_array_roles(input[0]).batch_size))


# Table layers


@apply_axis_rule.register(CAddTable)
@apply_axis_rule.register(CAddTensorTable)
@apply_axis_rule.register(ElementwiseTable)
def _track_elementwise_table(module: Module, input: Table, output: ArrayTree) -> None:
    first_output = next(iter_leaves(output))
    roles = merge_roles(
        _align_trailing_axes(get_array_roles(entry), entry, first_output)
        for entry in iter_leaves(input)
    )
    for array in iter_leaves(output):
        set_array_roles(array, roles)


@apply_axis_rule.register(VectorPair)
def _track_vector_pair(module: Module, input: Table, output: Array) -> None:
    roles = merge_roles(_get_roles_within_samples(array, 1) for array in input)
    set_array_roles(output, roles.with_class_axis(None))


@apply_axis_rule.register(MixtureTable)
def _track_mixture(module: MixtureTable, input: Table, output: Array) -> None:
    gater, experts = input
    gater_roles = _get_roles_within_samples(gater, 1).with_class_axis(None)
    roles = merge_roles(map(get_array_roles, iter_leaves(experts)))
    if not is_table(experts):
        axis = validate_axis(gater.ndim - 1 if module.dim is None else module.dim, experts.ndim)
        roles.reject_batch_axis(axis)
        roles = roles.remove_axis(axis)
    set_array_roles(output, merge_roles([roles, gater_roles]))


@apply_axis_rule.register(JoinTable)
def _track_join(module: JoinTable, input: Table, output: Array) -> None:
    track_concatenation(
        input, output, validate_axis(module.dimension, output.ndim, module.nInputDims)
    )


@apply_axis_rule.register(SplitTable)
def _track_split(module: SplitTable, input: Array, output: Table) -> None:
    axis = validate_axis(module.dimension, input.ndim, module.nInputDims)
    for array in output:
        _track_single_axis(input, array, axis)
