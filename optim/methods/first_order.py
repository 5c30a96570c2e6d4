"""What the first-order methods share: learning rates, weight decay and frozen elements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from ..freezing import merge_trainable, select_trainable
from ..problem import Loss, check_point, conform_array
from ..runtime import Array
from ..runtime.registry import get_multipliers
from ..tables import Flag, MethodSchema, NonNegative, Table
from ..validation import require_non_negative

type Schedule = Callable[[int], float]
type StepResult = tuple[Array, list[Loss]]

# The operands that follow x and the gradient in every update formula:
# rate, rates, decay, decay_factors, l1.
type StepOperands = tuple[float, Array | None, float | None, Array | None, bool]

# Moving averages below this magnitude become zero, by itemsize. Arithmetic on denormal numbers is
# many times slower, and the margin keeps an average's products with the coefficients normal too.
FLUSH_THRESHOLDS = {
    np.dtype(dtype).itemsize: 1024 * float(np.finfo(dtype).tiny)
    for dtype in (np.float32, np.float64)
}


def require_rate(name: str, value: object) -> float | Schedule:
    return value if callable(value) else require_non_negative(name, value)


type Rate = Annotated[float | Schedule, require_rate]


@dataclass(frozen=True)
class StepOptions:
    learningRate: Rate = 1e-3
    learningRateDecay: NonNegative = 0.0
    weightDecay: NonNegative = 0.0
    l1Decay: Flag = False


class FirstOrderSchema[OptionsT: StepOptions](MethodSchema[OptionsT]):
    """The keys of a first-order method. `state[counter_key]` is the number of steps taken."""

    def __init__(
        self, method: str, options_class: type[OptionsT], counter_key: str, *state_keys: str
    ) -> None:
        vector_keys = "learningRates", "weightDecays"
        super().__init__(method, options_class, (counter_key, *state_keys), vector_keys)
        self._counter_key = counter_key

    def begin_step(
        self, x: Array, config: Table | None, state: Table | None
    ) -> tuple[OptionsT, Table, int, StepOperands]:
        """Validate a call. Returns its options, state, step index and common operands."""
        check_point(self.method, x)
        options, config, state = self.read_tables(config, state)
        step = int(state.get(self._counter_key, 0))  # a loaded state may hold a NumPy integer
        rate = options.learningRate
        if not isinstance(rate, float):
            rate = require_non_negative(f"{self.method}: learningRate({step})", rate(step))
        if options.learningRateDecay:
            rate /= 1 + step * options.learningRateDecay
        rates, decay_factors = get_multipliers(x)
        if (config_rates := config.get("learningRates")) is not None:
            rates = resolve_rates(self.method, x, config_rates, rates)
        decay = options.weightDecay or None
        if decay is None:
            decay_factors = config.get("weightDecays")
            if decay_factors is not None:
                decay = 1.0
                decay_factors = conform_array(f"{self.method}: weightDecays", decay_factors, x)
        return options, state, step, (rate, rates, decay, decay_factors, options.l1Decay)


def resolve_rates(
    method: str, x: Array, config_rates: ArrayLike, model_rates: Array | None
) -> Array:
    """The caller's `learningRates`, with zeros at the elements that the model freezes."""
    rates = conform_array(f"{method}: learningRates", config_rates, x)
    return rates if model_rates is None else merge_trainable(rates, 0.0, model_rates)


# The functions below are called inside formulas.


def add_decay(
    gradient: Array, x: Array, decay: float | None, decay_factors: Array | None, l1: bool
) -> Array:
    """`gradient` plus the gradient of the weight penalty."""
    if decay is None:
        return gradient
    coefficient = decay if decay_factors is None else decay * decay_factors
    return gradient + coefficient * (np.sign(x) if l1 else x)


def scale_step(direction: Array, rate: float, rates: Array | None) -> Array:
    return rate * direction if rates is None else rate * (rates * direction)


def apply_step(x: Array, direction: Array, rate: float, rates: Array | None) -> Array:
    return select_trainable(x - scale_step(direction, rate, rates), x, rates)


def flush_to_zero(value: Array, threshold: float) -> Array:
    return np.where(abs(value) < threshold, 0.0, value)


def update_average(average: Array, value: Array, retention: float, threshold: float) -> Array:
    """One step of an exponential moving average."""
    return flush_to_zero(retention * average + (1 - retention) * value, threshold)
