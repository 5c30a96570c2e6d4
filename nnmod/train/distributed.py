"""Data parallelism for loops that you write. Outside an MPI job, none of it changes anything.

`comm` is an mpi4py communicator, by default all of the job's ranks.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from optim.curvature import PRODUCT_NAMES, CurvatureFeval
from optim.problem import Feval, evaluate_objective
from optim.runtime import Array, namespace, to_host
from optim.validation import require_non_negative

from ..core.module import Module
from ..trees import ArrayTree, map_arrays
from .options import Communicator
from .process_groups import get_process_group
from .snapshots import Snapshot

_COMPARED_ELEMENT_COUNT = 1024  # approximately; these elements of x must be equal on all ranks


def rank(comm: Communicator | None = None) -> int:
    """This process's index, from 0."""
    return get_process_group(comm).rank


def numRanks(comm: Communicator | None = None) -> int:
    """The number of processes."""
    return get_process_group(comm).size


def myShare(batch: ArrayTree, comm: Communicator | None = None) -> ArrayTree:
    """This rank's samples of an array or a table: batch[rank::numRanks]. There may be none."""
    group = get_process_group(comm)
    return map_arrays(lambda array: array[group.rank :: group.size], batch)


def synchronize(model: Module, comm: Communicator | None = None) -> Module:
    """Give every rank the parameters and running statistics of rank 0. Returns `model`."""
    group = get_process_group(comm)
    if group.size > 1:
        snapshot = group.broadcast(Snapshot(model) if group.rank == 0 else None)
        assert snapshot is not None
        snapshot.restore(model)
    return model


def allReduced(feval: Feval, numSamples: float = 1, comm: Communicator | None = None) -> Feval:
    """The mean of all ranks' `feval`: sum(n * feval(x)) / sum(n), for the loss and the gradient.

    n is `numSamples`, the number of this rank's samples; if it is 0, `feval` is not called. Every
    rank gets the same result, so any optimizer takes the same steps on all, line searches too.
    The curvature products of `feval` are averaged likewise, so every rank's must have the same.
    """
    group = get_process_group(comm)
    sample_count = require_non_negative("allReduced: numSamples", numSamples)
    if group.size == 1:
        return feval

    def evaluate_mean(x: Array) -> tuple[float, Array]:
        if sample_count:
            loss, gradient = evaluate_objective("allReduced", feval, x)
        else:
            loss = 0.0
            gradient = namespace(x).zeros_like(x)
        sample = to_host(x.ravel()[:: max(1, x.size // _COMPARED_ELEMENT_COUNT)]).tobytes()
        losses, sample_counts, samples = zip(
            *group.all_gather((float(loss), sample_count, sample)), strict=True
        )
        if len(set(samples)) > 1:
            raise ValueError(
                "allReduced: x differs between the ranks; call nnmod.train.synchronize(model) "
                "before the loop, and give every rank the same optimizer"
            )
        if not sum(sample_counts):
            raise ValueError("allReduced: numSamples is 0 on every rank")
        gradient = namespace(x).ascontiguousarray(gradient * (sample_count / sum(sample_counts)))
        group.all_reduce(gradient)
        return float(np.average(losses, weights=sample_counts)), gradient

    def reduce_mean(result: Array) -> Array:
        fraction = sample_count / sum(group.all_gather(sample_count))
        result = namespace(result).ascontiguousarray(result * fraction)
        group.all_reduce(result)
        return result

    def compute_product(multiply: Callable[[Array, Array], Array], x: Array, v: Array) -> Array:
        return reduce_mean(multiply(x, v) if sample_count else namespace(x).zeros_like(x))

    def compute_matrix(x: Array, indices: np.ndarray | None = None) -> Array:
        if sample_count:
            return reduce_mean(source.gaussNewtonMatrix(x, indices))
        size = x.size if indices is None else len(indices)
        return reduce_mean(namespace(x).zeros((size, size)))

    source: Any = feval
    methods: dict[str, Callable[..., object]] = {
        name: functools.partial(compute_product, getattr(feval, name))
        for name in PRODUCT_NAMES
        if hasattr(feval, name)
    }
    if hasattr(feval, "gaussNewtonMatrix"):
        methods["gaussNewtonMatrix"] = compute_matrix
    if sample_count and hasattr(feval, "checkLeastSquares"):
        methods["checkLeastSquares"] = feval.checkLeastSquares
    return CurvatureFeval(evaluate_mean, methods)
