"""The covariance matrix adaptation evolution strategy."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from numpy.random import Generator

from ..problem import NON_FINITE, LossFunction, check_point
from ..runtime import Array
from ..tables import MethodSchema, NonNegativeInt, Positive, Table
from ..validation import require_finite, require_integer, require_limit
from .host_search import CandidateEvaluator, create_generator

_MAX_ELEMENTS = 5000


@dataclass(frozen=True)
class Options:
    sigma: Positive = 0.5
    maxEval: Annotated[float | None, require_limit] = None
    ftarget: Annotated[float, require_finite] = -math.inf
    popsize: Annotated[int | None, partial(require_integer, minimum=2)] = None
    min_iterations: NonNegativeInt = 1
    verb_disp: NonNegativeInt = 0
    seed: NonNegativeInt = 0


_SCHEMA = MethodSchema("cmaes", Options, ("calls", "stopReason"))


def cmaes(
    feval: LossFunction, x: Array, config: Table | None = None, state: Table | None = None
) -> tuple[Array, list[float], int]:
    """Minimize without a gradient by CMA-ES (Hansen and Ostermeier, 2001).

        candidates ~ Normal(mean, sigma**2 * C)      (the mean starts at x, and C as the identity)

    The better half of each generation moves the mean, C and sigma. `feval` may return the loss
    alone. Leaves the best point found in x, and returns x, the losses (at the start, each
    generation's best, and at x) and the number of evaluations.
    """
    check_point(_SCHEMA.method, x)
    options, _, state = _SCHEMA.read_tables(config, state)
    evaluator = CandidateEvaluator(_SCHEMA.method, feval, x)
    size = evaluator.best.size
    if not 0 < size <= _MAX_ELEMENTS:
        raise ValueError(
            f"optim.cmaes stores an n x n matrix, so x must have 1 to {_MAX_ELEMENTS} trainable "
            f"elements; got {size}"
        )
    generator = create_generator(options.seed, state)
    max_evaluations = options.maxEval or 1000 * size**2
    population_size = options.popsize or 4 + int(3 * math.log(size))
    with evaluator:
        distribution = _SearchDistribution(evaluator.best, options.sigma, population_size)
        losses = [evaluator.evaluate_candidate(evaluator.best)]
        reason = None
        while reason is None or distribution.generation < options.min_iterations:
            steps = distribution.sample_steps(generator)
            candidates = distribution.mean + distribution.sigma * steps
            generation_losses = np.array(list(map(evaluator.evaluate_candidate, candidates)))
            distribution.update_parameters(steps[np.argsort(generation_losses, kind="stable")])
            losses.append(float(generation_losses.min()))
            count = evaluator.evaluation_count
            if options.verb_disp and distribution.generation % options.verb_disp == 0:
                print(f"<optim.cmaes> {count} evaluations, loss {losses[-1]:g}")
            reason = (
                "reached maxEval"
                if count >= max_evaluations
                else distribution.get_stop_reason(generation_losses)
            )
            if evaluator.best_loss <= options.ftarget:
                reason = "reached ftarget"
    state["stopReason"] = reason if math.isfinite(evaluator.best_loss) else NON_FINITE
    return x, [*losses, evaluator.best_loss], evaluator.evaluation_count


class _SearchDistribution:
    """A Gaussian whose covariance C is eigenvectors @ diag(deviations**2) @ eigenvectors.T."""

    def __init__(self, mean: np.ndarray, sigma: float, population_size: int) -> None:
        n = len(mean)
        self.mean = mean
        self.sigma = sigma
        self.population_size = population_size
        self.covariance = np.eye(n)
        self.eigenvectors = np.eye(n)
        self.deviations = np.ones(n)
        self.sigma_path = np.zeros(n)
        self.covariance_path = np.zeros(n)
        self.generation = 0

        weights = math.log((population_size + 1) / 2) - np.log(
            np.arange(1, population_size // 2 + 1)
        )
        self.weights = weights / weights.sum()
        self.effective_parents = effective_parents = 1 / float(self.weights @ self.weights)
        self.sigma_rate = (effective_parents + 2) / (n + effective_parents + 5)
        self.path_rate = (4 + effective_parents / n) / (n + 4 + 2 * effective_parents / n)
        self.rank_one_rate = 2 / ((n + 1.3) ** 2 + effective_parents)
        rank_mu_rate = (
            2 * (effective_parents - 2 + 1 / effective_parents) / ((n + 2) ** 2 + effective_parents)
        )
        self.rank_mu_rate = min(1 - self.rank_one_rate, rank_mu_rate)
        self.damping = 0.3 + 2 * effective_parents / population_size + self.sigma_rate
        # Factoring C takes n**3 operations, so it is repeated only after C has changed enough.
        self.factorization_interval = math.ceil(
            0.1 / (n * (self.rank_one_rate + self.rank_mu_rate))
        )

    def sample_steps(self, generator: Generator) -> np.ndarray:
        """One step from Normal(0, C) for each candidate."""
        noise = generator.standard_normal((self.population_size, len(self.mean)))
        return (noise * self.deviations) @ self.eigenvectors.T

    def update_parameters(self, ranked_steps: np.ndarray) -> None:
        n = len(self.mean)
        selected_steps = ranked_steps[: len(self.weights)]
        mean_step = self.weights @ selected_steps
        self.mean = self.mean + self.sigma * mean_step
        self.generation += 1

        whitened = self.eigenvectors @ (mean_step @ self.eigenvectors / self.deviations)
        self.sigma_path = self._extend_path(self.sigma_path, whitened, self.sigma_rate)
        path_length_ratio = (
            float(self.sigma_path @ self.sigma_path) / n
        )  # 1 if selection were random
        self.sigma *= math.exp(
            min(0.6, self.sigma_rate / self.damping * (path_length_ratio - 1) / 2)
        )

        # While sigma is far too small, updating the path would inflate C to compensate.
        is_path_short = path_length_ratio / (
            1 - (1 - self.sigma_rate) ** (2 * self.generation)
        ) < 2 + 4 / (n + 1)
        self.covariance_path = self._extend_path(
            self.covariance_path, mean_step * is_path_short, self.path_rate
        )
        variance_loss = 0.0 if is_path_short else self.path_rate * (2 - self.path_rate)
        self.covariance *= 1 - self.rank_one_rate * (1 - variance_loss) - self.rank_mu_rate
        self.covariance += self.rank_one_rate * np.outer(self.covariance_path, self.covariance_path)
        self.covariance += self.rank_mu_rate * (selected_steps.T * self.weights) @ selected_steps
        if self.generation % self.factorization_interval == 0:
            variances, self.eigenvectors = np.linalg.eigh(self.covariance)
            self.deviations = np.sqrt(np.maximum(variances, 1e-16 * variances.max()))

    def get_stop_reason(self, generation_losses: np.ndarray) -> str | None:
        max_deviation = self.deviations.max()
        if (
            generation_losses.max() < generation_losses.min() + 1e-12
            or generation_losses.max() == generation_losses.min() < math.inf
        ):
            return "a generation's losses are equal"
        if self.sigma * max_deviation < 1e-11:
            return "steps below 1e-11"
        if self.sigma * max_deviation > 1e30:
            return "steps above 1e30"
        return "covariance ill-conditioned" if max_deviation > 1e7 * self.deviations.min() else None

    def _extend_path(self, path: np.ndarray, mean_step: np.ndarray, rate: float) -> np.ndarray:
        return (1 - rate) * path + math.sqrt(rate * (2 - rate) * self.effective_parents) * mean_step
