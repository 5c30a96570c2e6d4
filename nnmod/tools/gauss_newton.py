"""The dense Gauss-Newton matrix of a least-squares closure, from per-sample gradients."""

import numpy as np

from optim.curvature import compute_gram_matrix
from optim.runtime import Array, is_array, namespace

from ..core.cache import get_cache
from ..core.closure import closure
from ..core.container import Container
from ..core.devices import copy_into
from ..core.least_squares import compute_gauss_newton_matrix, find_square_weights
from ..core.metadata import get_metadata
from ..core.module import Module
from ..core.step import get_batch_size
from ..core.tracing import convert_input
from ..kernels.random import getRNGState, has_drawn_numbers, preserve_rng_state
from ..layers.linear.dense import Linear
from ..trees import ArrayTree, iter_leaves, map_arrays
from .introspection import get_unique_modules
from .per_sample import compute_batched_gradients

# Each output of a sample takes a backward pass and a Gram matrix. Beyond this many, one product
# per parameter is cheaper.
MAX_OUTPUT_COUNT = 32
MAX_JACOBIAN_SIZE = 1 << 23  # elements that are held at once


@compute_gauss_newton_matrix.register(Container)
@compute_gauss_newton_matrix.register(Linear)
def _compute_network_matrix(model: Module, step: closure, x: Array, indices: np.ndarray) -> Array:
    with preserve_rng_state():
        matrix = _compute_from_jacobian(step, x, indices)
    if matrix is None:
        return compute_gauss_newton_matrix.dispatch(Module)(model, step, x, indices)
    return matrix


def _compute_from_jacobian(step: closure, x: Array, indices: np.ndarray) -> Array | None:
    """J^T W J, or None unless the samples are independent and the model is deterministic."""
    metadata = get_metadata(step.model)
    is_stateful = any(
        module.bufferNames and module.train for module in get_unique_modules(step.model)
    )
    if step.output is None or not metadata.builtin or is_stateful:
        return None
    inputs = convert_input(step.model, step.inputs, metadata)
    batch_size = get_batch_size(inputs)
    outputs = list(iter_leaves(step.output))
    if any(len(y) != batch_size for y in outputs):  # the caller has replaced the batch
        return None
    if sum(y.size for y in outputs) > MAX_OUTPUT_COUNT * batch_size:
        return None
    weights = find_square_weights(step.criterion, step.output, step.targets)
    if weights is None:
        return None
    xp = namespace(x)
    roots = xp.concatenate([xp.sqrt(w / batch_size).reshape(batch_size, -1) for w in weights], 1)
    replica = _get_replica(step)
    copy_into(replica.getParameters()[0], x)
    rng_state = getRNGState()
    matrix = xp.zeros((len(indices), len(indices)))
    chunk_length = max(1, MAX_JACOBIAN_SIZE // x.size)
    for start in range(0, batch_size, chunk_length):
        rows = slice(start, start + chunk_length)
        chunk = map_arrays(lambda array, rows=rows: array[rows], inputs)
        for column in range(roots.shape[1]):
            selected = xp.zeros_like(roots[rows])
            selected[:, column] = roots[rows, column]
            jacobian = compute_batched_gradients(
                replica, step.criterion, chunk, _split_columns(selected, step.output)
            )
            if jacobian is None or has_drawn_numbers(rng_state, getRNGState()):
                return None
            matrix += compute_gram_matrix(jacobian, indices)
    return matrix


def _get_replica(step: closure) -> Module:
    """A copy of the model with parameters of its own. Cloning costs as much as the Jacobian."""
    cache = get_cache(step.model)
    key = cache, cache.version, cache.scalars
    if getattr(step, "_replica", (None,))[0] != key:
        parameter_ids = set(map(id, iter_leaves(step.model.parameters())))
        shared_arrays = {
            id(value): value
            for module in get_unique_modules(step.model)
            for value in module._get_settings().values()
            if is_array(value) and id(value) not in parameter_ids
        }
        step._replica = key, step.model._clone(shared_arrays)
    return step._replica[1]


def _split_columns(matrix: Array, output: ArrayTree) -> ArrayTree:
    """A tree with the sample shapes of `output`, from consecutive columns of `matrix`."""
    start = 0

    def take_columns(like: Array) -> Array:
        nonlocal start
        width = like.size // len(like)
        start += width
        return matrix[:, start - width : start].reshape(len(matrix), *like.shape[1:])

    return map_arrays(take_columns, output)
