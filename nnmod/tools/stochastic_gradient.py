"""Torch7's simplest trainer."""

import itertools
import reprlib
from collections.abc import Callable, Sequence

from optim.methods.first_order import apply_step
from optim.runtime import formula
from optim.runtime.registry import get_multipliers

from ..core.checks import validate_float, validate_integer
from ..core.closure import expect_model_and_criterion
from ..core.criterion import Criterion
from ..core.module import Module
from ..kernels.random import generator

__all__ = ["StochasticGradient"]


_apply_update = formula(apply_step)


class StochasticGradient:
    """parameters -= rate * gradient, for one example at a time.

    An iteration is a pass over the dataset, and they count from 1. The rate is `learningRate` in
    the first, and `learningRate / (1 + k * learningRateDecay)` in a later iteration k. The examples
    are shuffled once, if `shuffleIndices`. A `maxIteration` of 0 or less never stops. It calls
    `hookExample(trainer, example)` after each step, and `hookIteration(trainer, iteration,
    meanLoss)` after each pass. The layers' rate multipliers apply, so frozen layers do not change.

        trainer = nn.StochasticGradient(model, criterion)
        trainer.learningRate = 0.05
        trainer.train([(input, target), ...])
    """

    # With slots, a misspelt setting raises AttributeError.
    __slots__ = (
        "criterion",
        "hookExample",
        "hookIteration",
        "learningRate",
        "learningRateDecay",
        "maxIteration",
        "module",
        "shuffleIndices",
        "verbose",
    )

    def __init__(self, module: Module, criterion: Criterion) -> None:
        expect_model_and_criterion("StochasticGradient", module, criterion)
        self.module = module
        self.criterion = criterion
        self.learningRate = 0.01
        self.learningRateDecay = 0.0
        self.maxIteration = 25
        self.shuffleIndices = True
        self.verbose = True
        self.hookExample: Callable[..., object] | None = None
        self.hookIteration: Callable[..., object] | None = None

    def train(self, dataset: Sequence[object]) -> None:
        """Train on `dataset`, which has a length and an (input, target) at each index from 0."""
        example_count = len(dataset)
        rate = validate_float(self, "learningRate", self.learningRate, 0)
        validate_float(self, "learningRateDecay", self.learningRateDecay, 0)
        validate_integer(self, "maxIteration", self.maxIteration, None)
        if not example_count:
            raise ValueError("StochasticGradient: the dataset is empty")
        order = (
            generator.permutation(example_count).tolist()
            if self.shuffleIndices
            else range(example_count)
        )
        self._print_message("StochasticGradient: training")
        for iteration in itertools.count(1):
            mean_loss = self._run_iteration(dataset, order, rate) / example_count
            if self.hookIteration is not None:
                self.hookIteration(self, iteration, mean_loss)
            self._print_message(f"current error = {mean_loss:.14g}")
            if 0 < self.maxIteration <= iteration:
                break
            rate = self.learningRate / (1 + (iteration + 1) * self.learningRateDecay)
        self._print_message("StochasticGradient: you have reached the maximum number of iterations")
        self._print_message(f"training error = {mean_loss:.14g}")

    def _run_iteration(self, dataset: Sequence[object], order: Sequence[int], rate: float) -> float:
        module = self.module
        total_loss = 0.0
        for index in order:
            example = dataset[index]
            if not isinstance(example, list | tuple) or len(example) != 2:
                raise ValueError(
                    f"StochasticGradient: example {index} must be a pair (input, target), "
                    f"got {reprlib.repr(example)}"
                )
            parameters, gradient = module.getParameters()
            module.zeroGradParameters()
            loss, gradOutput = self.criterion(module.forward(example[0]), example[1])
            module.backward(example[0], gradOutput)
            rates = get_multipliers(parameters).learning_rates
            _apply_update(parameters, gradient, rate, rates, out=parameters)
            total_loss += loss
            if self.hookExample is not None:
                self.hookExample(self, example)
        return float(total_loss)

    def _print_message(self, message: str) -> None:
        if self.verbose:
            print(f"# {message}")
