"""Curvature of a loss that is a weighted sum over batches."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.curvature import PRODUCT_NAMES, CurvatureFeval, NoCurvatureError
from optim.extras import require
from optim.problem import Feval
from optim.runtime import Array, namespace, to_host
from optim.runtime.cuda.driver import device_scope
from optim.validation import require_integer

from ..core.closure import closure, expect_model_and_criterion
from ..core.criterion import Criterion
from ..core.devices import get_device, to_device
from ..core.inference import open_evaluator
from ..core.module import Module
from ..core.step import get_batch_size
from ..data import asDataset, batches
from ..data.datasets import Dataset
from ..data.sources import Source
from ..kernels.random import getRNGState, has_drawn_numbers, preserve_rng_state, setRNGState
from .losses import check_splittable, compute_normalizers, find_probability_terms, is_sample_mean
from .process_groups import ProcessGroup
from .snapshots import get_buffers

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

# An alias is evaluated lazily, so `inspect.signature` works although SciPy is not imported.
type SciPyOperator = LinearOperator

type RNGState = dict[str, Any]


def replay_gradient(step: closure, rng_state: RNGState) -> RNGState:
    """Evaluate `step` with the random numbers after `rng_state`, so that its products use them.

    The model's gradient and running statistics, and the generators, stay as they were. Returns the
    state from which the next batch draws.
    """
    parameters, gradient = step.model.getParameters()
    saved = [(array, array.copy()) for array in (gradient, *get_buffers(step.model))]
    try:
        with preserve_rng_state():
            setRNGState(rng_state)
            step(parameters)
            return getRNGState()
    finally:
        for array, values in saved:
            array[...] = values


def merge_term_factors(caller: str, factors: np.ndarray) -> float:
    """The one factor by which a batch's loss counts, from those of its criterion's terms."""
    if not np.allclose(factors, factors[0], rtol=1e-12, atol=0):
        raise NoCurvatureError(
            f"{caller}: the terms of this criterion divide by different label weights, so its "
            "curvature cannot be split over batches; give them sizeAverage=False, or use one batch"
        )
    return float(factors[0])


class ClosureSum:
    """The curvature of sum(weight * closure), over the batches that `iter_terms()` yields.

    Each batch has the same random numbers in every product: those that it draws when the batches
    are evaluated in order from `rng_state`.
    """

    def __init__(
        self, iter_terms: Callable[[], Iterable[tuple[closure, float]]], rng_state: RNGState
    ) -> None:
        self._iter_terms = iter_terms
        self._rng_state = rng_state
        self._needs_replay = True

    def add_terms(self, total: Array, compute_term: Callable[[closure], Array]) -> Array:
        """Add the weighted `compute_term` of each closure to `total`, and return that."""
        rng_state = self._rng_state
        terms = self._iter_terms()
        for step, weight in terms:
            with device_scope(get_device(step.model.getParameters()[0])):
                if self._needs_replay:
                    rng_state = replay_gradient(step, rng_state)
                term = compute_term(step) if weight else None
            if term is not None:
                total += weight * to_device(term, get_device(total))
        # A closure remembers its random numbers, but an iterator creates new closures every time.
        self._needs_replay &= isinstance(terms, Iterator) and has_drawn_numbers(
            self._rng_state, rng_state
        )
        return total


def create_curvature_methods(
    get_closures: Callable[[], Sequence[tuple[closure, float]]], group: ProcessGroup
) -> dict[str, Callable[..., object]]:
    """The attributes of `optim.curvature` for the weighted sum of all ranks' closures.

    Call this before the batch's first gradient, whose random numbers the products then share.
    """
    terms = ClosureSum(get_closures, getRNGState())

    def move_to_model(array: Array, step: closure) -> Array:
        return to_device(array, get_device(step.model.getParameters()[0]))

    def compute_product(name: str, x: Array, v: Array) -> Array:
        total = terms.add_terms(
            namespace(x).zeros_like(x),
            lambda step: getattr(step, name)(move_to_model(x, step), move_to_model(v, step)),
        )
        group.all_reduce(total)
        return total

    def compute_matrix(x: Array, indices: np.ndarray | None = None) -> Array:
        size = x.size if indices is None else len(indices)
        total = terms.add_terms(
            namespace(x).zeros((size, size)),
            lambda step: step.gaussNewtonMatrix(move_to_model(x, step), indices),
        )
        group.all_reduce(total)
        return total

    def check_least_squares() -> None:
        for step, _ in get_closures()[:1]:
            replay_gradient(step, getRNGState())  # for the shape of its output
            step.checkLeastSquares()

    return {
        **{name: functools.partial(compute_product, name) for name in PRODUCT_NAMES},
        "gaussNewtonMatrix": compute_matrix,
        "checkLeastSquares": check_least_squares,
    }


def restrict_curvature(
    objective: Feval, feval: Any, x: Array, trainable: slice | Array, decays: Array | float
) -> Feval:
    """`objective`, a function of x[trainable], with the curvature of `feval` plus a weight penalty.

    `feval` is a function of `x`, and the penalty is sum(decays * x[trainable]**2) / 2.
    """
    xp = namespace(x)

    def compute_product(name: str, values: Array, vector: Array) -> Array:
        x[trainable] = values
        padded = xp.zeros_like(x)
        padded[trainable] = vector
        return getattr(feval, name)(x, padded)[trainable] + decays * vector

    def compute_matrix(values: Array, indices: np.ndarray) -> Array:
        x[trainable] = values
        matrix = feval.gaussNewtonMatrix(x, to_host(xp.arange(x.size)[trainable])[indices])
        return matrix + xp.diag((decays * xp.ones(values.size))[indices])

    methods: dict[str, Callable[..., object]] = {
        "gaussNewtonMatrix": compute_matrix,
        "checkLeastSquares": feval.checkLeastSquares,
        **{name: functools.partial(compute_product, name) for name in PRODUCT_NAMES},
    }
    return CurvatureFeval(objective, methods)


def hessianOperator(
    model: Module, criterion: Criterion, data: Source, batchSize: int = 256
) -> SciPyOperator:
    """The Hessian of the mean loss over `data`, as a SciPy LinearOperator.

        eigenvalues, eigenvectors = eigsh(nn.hessianOperator(model, criterion, (x, y)), k=3)

    `data` is (inputs, targets), a dataset or a file. Each product reads it in batches of
    `batchSize`. The operator holds a copy of the model with its current weights and mode, so call
    `model.evaluate()` first to turn dropout off and use the running statistics. In training mode
    each batch keeps one dropout mask. The rows and columns of frozen parameters are zero.
    """
    return _create_operator("hessian", model, criterion, data, batchSize)


def gaussNewtonOperator(
    model: Module, criterion: Criterion, data: Source, batchSize: int = 256
) -> SciPyOperator:
    """The Gauss-Newton matrix of the mean loss over `data`, as a SciPy LinearOperator.

    The arguments are those of `hessianOperator`.
    """
    return _create_operator("gaussNewton", model, criterion, data, batchSize)


def _create_operator(
    matrix_name: str, model: Module, criterion: Criterion, data: Source, batch_size: int
) -> SciPyOperator:
    caller = f"{matrix_name}Operator"
    expect_model_and_criterion(caller, model, criterion)
    batch_size = require_integer(f"{caller}: batchSize", batch_size)
    linalg = require("scipy.sparse.linalg", extra="scipy")
    dataset = asDataset(data)
    model = model.clone()
    criterion = criterion.clone()
    parameters = model.getParameters()[0]
    weights = _compute_batch_weights(caller, model, criterion, dataset, batch_size)

    def iter_terms() -> Iterable[tuple[closure, float]]:
        steps = (closure(model, criterion, *batch) for batch in batches(dataset, batch_size))
        return zip(steps, weights, strict=True)

    # Products of one closure reuse its forward pass.
    single_term = list(iter_terms()) if len(weights) == 1 else None
    terms = ClosureSum(lambda: single_term or iter_terms(), getRNGState())

    def multiply_vector(vector: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(vector):
            return multiply_vector(vector.real) + 1j * multiply_vector(vector.imag)
        device = get_device(parameters)
        with device_scope(device):
            v = to_device(np.ascontiguousarray(vector, parameters.dtype).reshape(-1), device)
            total = terms.add_terms(
                namespace(v).zeros_like(v),
                lambda step: getattr(step, f"{matrix_name}Product")(parameters, v),
            )
        return to_host(total)

    shape = parameters.size, parameters.size
    return linalg.LinearOperator(shape, multiply_vector, multiply_vector, dtype=parameters.dtype)


def _compute_batch_weights(
    caller: str, model: Module, criterion: Criterion, data: Dataset, batch_size: int
) -> list[float]:
    """Each batch's fraction of the divisor of the whole dataset's loss."""
    count = len(data)
    if count and (count <= batch_size or is_sample_mean(criterion)):
        return [min(batch_size, count - start) / count for start in range(0, count, batch_size)]
    inputs, targets = next(batches(data, batch_size))
    check_splittable(criterion, targets)
    with open_evaluator(model, reset_states=True) as evaluate:
        probability_ids = find_probability_terms(criterion, evaluate(inputs), targets)
    normalizers = [
        compute_normalizers(criterion, targets, get_batch_size(inputs), probability_ids)
        for inputs, targets in batches(data, batch_size)
    ]
    totals = np.sum(normalizers, axis=0)
    return [merge_term_factors(caller, part / np.where(totals, totals, 1)) for part in normalizers]
