"""Formulas with a mathematical property that graph passes can use."""

from collections.abc import Callable

from optim.runtime import Formula


class MonotonicFormula(Formula):
    """A nondecreasing function f(x, *options), so that f(max(a, b)) = max(f(a), f(b)).

    `gradient(x, g, *options)` is f'(x) * g. `gradient_accepts_output` says that f'(f(x)) = f'(x).
    """

    def __init__(
        self,
        function: Callable[..., object],
        gradient: Formula,
        gradient_accepts_output: bool = False,
    ) -> None:
        super().__init__(function)
        self.gradient = gradient
        self.gradient_accepts_output = gradient_accepts_output


class ClampFormula(MonotonicFormula):
    """f(x, *options) = min(max(x, low), high), for `low, high = get_bounds(*options)`."""

    def __init__(
        self,
        function: Callable[..., object],
        gradient: Formula,
        get_bounds: Callable[..., tuple[float, float]],
    ) -> None:
        super().__init__(function, gradient, gradient_accepts_output=True)
        self.get_bounds = get_bounds
