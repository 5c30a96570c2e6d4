"""Which layers compute, in each row of a batch, the output for that sample alone.

The axis rules already reject a layer that operates along the batch axis. This module adds the
cases where a layer would interpret a sample differently once it lacks that axis.
"""

from collections.abc import Callable

from .. import layers
from ..autodiff import AutoModule
from ..core.axes import get_array_roles
from ..core.call import Call
from ..core.module import Module
from ..layers.activation.dropout import ChannelDropout
from ..layers.activation.pointwise import Pointwise
from ..layers.activation.softmax import SoftmaxBase
from ..layers.normalization.standardization import Standardization
from ..layers.recurrent.base import Recurrent
from ..layers.shape.reductions import Reduction
from ..layers.shape.reshaping import ReshapeBase
from ..layers.spatial import SpatialModule
from ..layers.table.arithmetic import ElementwiseTable
from ..layers.table.structure import TableAxisModule
from ..trees import ArrayTree, iter_leaves, map_arrays

# Their behaviour on a sample does not depend on whether a batch axis precedes it.
_RANK_INDEPENDENT_CLASSES = (
    ElementwiseTable,
    Pointwise,
    ReshapeBase,
    SoftmaxBase,
    Standardization,
    layers.CAddTable,
    layers.ConcatTable,
    layers.Dropout,
    layers.FlattenTable,
    layers.GELU,
    layers.Identity,
    layers.Linear,
    layers.Mul,
    layers.NarrowTable,
    layers.OneHot,
    layers.ParallelTable,
    layers.RReLU,
    layers.SelectTable,
    layers.Sequential,
    layers.TransformerBlock,
    layers.WhiteNoise,
    layers.gModule,
)


def is_sample_independent(call: Call, requires_batch_axis: Callable[[], bool]) -> bool:
    """Whether a built-in module's call, in the current batched pass, is known to be independent.

    `requires_batch_axis()` tells whether the model rejects a sample that lacks the batch axis.
    """
    arrays = list(iter_leaves([call.input, call.output]))
    roles = map(get_array_roles, arrays)
    if not arrays or any((entry.batch_axis, entry.batch_stride) != (0, 1) for entry in roles):
        return False
    module = call.module
    rank = arrays[0].ndim
    if isinstance(module, AutoModule):
        return _is_elementwise(module, call.input)
    if isinstance(module, layers.BatchNormalization):
        batch = module._as_batch(arrays[0])
        return batch.ndim == rank and not module._uses_batch_statistics(batch)
    if isinstance(module, SpatialModule | ChannelDropout):
        return rank == len(module.axes) + 2
    if isinstance(module, Recurrent | layers.PositionalEmbedding):
        return not module.rememberStates
    if isinstance(module, layers.MultiHeadAttention):
        # Its gradients come from running it again on each sample, which would draw a new mask.
        return not (module.rememberStates or (module.train and module.dropout))
    if isinstance(module, layers.LookupTable):
        return module.maxNorm is None
    if isinstance(module, layers.PReLU):
        return not module.nOutputPlane or rank == 2 or requires_batch_axis()
    axis, sample_rank = _get_axis_arguments(module)
    if axis is None:
        return isinstance(module, _RANK_INDEPENDENT_CLASSES)
    # An axis that counts from the batch axis would be another one in a single sample.
    return axis < 0 or (sample_rank is not None and sample_rank < rank) or requires_batch_axis()


def _is_elementwise(module: AutoModule, batch: ArrayTree) -> bool:
    """Whether it applies the same formulas, with the same constants, to a batch and to a sample."""
    if module._get_children() or len({array.ndim for array in iter_leaves(batch)}) > 1:
        return False
    sample = map_arrays(lambda array: array[0, ...], batch)
    first, second = (module._evaluate_graph(x).describe_formulas() for x in (batch, sample))
    return first is not None and first == second


def _get_axis_arguments(module: Module) -> tuple[int | None, int | None]:
    """The axis that the module was configured with, and the rank of a sample, if any."""
    match module:
        case Reduction() | TableAxisModule():
            return module.dimension, module.nInputDims
        case layers.Select() | layers.Narrow() | layers.Concat() | SoftmaxBase():
            return module.dimension, None
        case layers.Flatten():
            return module.startDim, None
        case layers.Squeeze():
            return module.dim, module.numInputDims
        case layers.Unsqueeze():
            return module.pos, module.numInputDims
    return None, None
