"""The transformer block: attention and a feed-forward network, each with a residual connection."""

import functools
from collections.abc import Callable
from typing import Any, Self

from optim.runtime import Array

from ... import kernels
from ...core.axes import copy_axis_roles, ensure_axis_tracking
from ...core.call import Call
from ...core.checks import expect_arrays, validate_integer
from ...core.container import Container
from ...core.module import Module
from ...trees import ArrayTree, get_shapes, is_table
from ..activation import GELU, Dropout, ReLU, SiLU
from ..containers import Sequential
from ..linear import Linear
from ..normalization import LayerNorm
from .multi_head import MultiHeadAttention

__all__ = ["TransformerBlock"]

_ACTIVATIONS: dict[str, Callable[[], Module]] = {"gelu": GELU, "relu": ReLU, "silu": SiLU}


class TransformerBlock(Container):
    """Self-attention, then a feed-forward network, on (N, T, embedSize) or (T, embedSize).

        x = x + attention(norm(x));  y = x + linear(activation(linear(norm(x))))

    Without `normFirst`, each step is x = norm(x + f(x)) instead. `hiddenSize` is the width of the
    feed-forward network, by default 4 * embedSize, and `activation` is "gelu", "relu" or "silu".
    `dropout` applies to the attention weights, the activations and each f(x). `causal`, `rotary`,
    `rotaryBase` and `rememberStates` are those of the self-attention, a `MultiHeadAttention`.

    The input is x or [x, mask], with a padding mask. `crossAttention` adds a second attention, to a
    memory: the input is then [x, memory], and each of the two may be followed by its mask.

    `modules` holds the attentions, the feed-forward network, then a LayerNorm for each of these,
    then a Dropout for each. So the parameters are in the order of PyTorch's
    TransformerEncoderLayer, or with `crossAttention` of its TransformerDecoderLayer.
    """

    replayable = True

    def __init__(
        self,
        embedSize: int,
        numHeads: int,
        hiddenSize: int | None = None,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        activation: str = "gelu",
        normFirst: bool = True,
        eps: float = 1e-5,
        bias: bool = True,
        rotary: bool = False,
        rotaryBase: float = 10000.0,
        crossAttention: bool = False,
        rememberStates: bool = False,
    ) -> None:
        size = validate_integer(self, "embedSize", embedSize)
        width = 4 * size if hiddenSize is None else validate_integer(self, "hiddenSize", hiddenSize)
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"TransformerBlock: activation must be one of {list(_ACTIVATIONS)}, "
                f"got {activation!r}"
            )
        self.normFirst = bool(normFirst)
        self.crossAttention = bool(crossAttention)
        create_attention = functools.partial(
            MultiHeadAttention, size, numHeads, dropout=dropout, bias=bias
        )
        sublayers: list[Module] = [
            create_attention(
                causal, rotary=rotary, rotaryBase=rotaryBase, rememberStates=rememberStates
            )
        ]
        if crossAttention:
            sublayers.append(create_attention())
        sublayers.append(
            Sequential(
                Linear(size, width, bias),
                _ACTIVATIONS[activation](),
                Dropout(dropout),
                Linear(width, size, bias),
            )
        )
        norms = [LayerNorm(size, eps, bias=bias) for _ in sublayers]
        super().__init__(*sublayers, *norms, *(Dropout(dropout) for _ in sublayers))

    @property
    def rememberStates(self) -> bool:
        """Whether the self-attention caches its keys and values."""
        return bool(getattr(self.modules[0], "rememberStates", False))

    @rememberStates.setter
    def rememberStates(self, value: bool) -> None:
        self._get_self_attention().rememberStates = value

    def resetStates(self) -> Self:
        """Empty the key-value cache of the self-attention."""
        self._get_self_attention().resetStates()
        return self

    def _get_self_attention(self) -> MultiHeadAttention:
        return next(m for m in self._iter_modules() if isinstance(m, MultiHeadAttention))

    def _split_input(self, input: Any) -> tuple[Any, list[list[Any]]]:
        """x, and for each sublayer the entries of the input that it gets after x."""
        x, *others = input if is_table(input) else [input]
        mask = [others.pop(0)] if others and others[0].ndim < x.ndim else []
        relative_ranks = [entry.ndim - x.ndim for entry in others]
        if relative_ranks not in ([[0], [0, -1]] if self.crossAttention else [[]]):
            expected = (
                "[x, memory], each optionally followed by its padding mask"
                if self.crossAttention
                else "x or [x, padding mask], as crossAttention=False"
            )
            raise ValueError(f"expected {expected}; got the shapes {get_shapes(input)}")
        return x, [mask, others, []] if self.crossAttention else [mask, []]

    def _apply_sublayers[Value](
        self,
        input: Any,
        run_child: Callable[[int, Any], Value],
        add_residual: Callable[[Value, Value], Value],
    ) -> Value:
        """The forward pass, on arrays or on the tensors of an exported graph."""
        x: Value
        x, extra_inputs = self._split_input(input)
        count = len(extra_inputs)
        if len(self) != 3 * count:
            raise ValueError(f"expected {3 * count} modules, got {len(self)}")
        for index, extras in enumerate(extra_inputs):
            branch = run_child(count + index, x) if self.normFirst else x
            branch = run_child(index, [branch, *extras] if extras else branch)
            x = add_residual(x, run_child(2 * count + index, branch))
            if not self.normFirst:
                x = run_child(count + index, x)
        return x

    @ensure_axis_tracking
    def updateOutput(self, input: ArrayTree) -> Array:
        expect_arrays(input if is_table(input) else [input])
        calls: dict[int, Call] = {}

        def run_child(index: int, child_input: ArrayTree) -> Array:
            calls[index] = self.run(index, child_input)
            return calls[index].output

        self.output = self._apply_sublayers(input, run_child, _add_residual)
        self._saved = calls
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: Array, scale: float | None, needed: bool
    ) -> ArrayTree:
        calls: dict[int, Call] = self._saved
        count = len(calls) // 3
        grad = gradOutput
        extra_gradients: list[Array] = []
        for index in reversed(range(count)):
            if not self.normFirst:
                grad = calls[count + index].backward(grad, scale)
            branch = calls[index].backward(calls[2 * count + index].backward(grad, scale), scale)
            if is_table(branch):
                branch, *extras = branch
                extra_gradients = extras + extra_gradients
            if self.normFirst:
                branch = calls[count + index].backward(branch, scale)
            grad = kernels.add(grad, branch)
        return [grad, *extra_gradients] if is_table(input) else grad


def _add_residual(x: Array, branch: Array) -> Array:
    total = kernels.add(x, branch)
    copy_axis_roles(branch, total)
    return total
