"""Multi-head attention (Vaswani et al., 2017)."""

import math
from typing import NamedTuple, Self

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import validate_float, validate_integer
from ...trees import ArrayTree, iter_leaves
from ..rows import accumulate_bias_gradient
from .cache import KeyValueCache, merge_leading_axes
from .dropout import DropoutSeeds
from .inputs import AttentionInput
from .positions import compute_sinusoids, create_range, rotate_features
from .scaled_dot_product import AttentionMask, ScaledDotProduct, SoftmaxStatistics

__all__ = ["MultiHeadAttention"]


@formula
def _hide_positions(position: Array, flag: Array, is_padding: bool) -> Array:
    """`flag` is nonzero for the hidden keys if `is_padding`, and else for the visible ones."""
    return np.where(flag != 0 if is_padding else flag == 0, np.inf, position)


class _ForwardState(NamedTuple):
    inputs: AttentionInput
    attention: ScaledDotProduct
    statistics: SoftmaxStatistics
    context: Array  # the concatenated heads, (N, T, embedSize)
    rotations: list[tuple[Array, Array]]  # of the queries and of the keys, if `rotary`
    cache_indices: Array | None


class MultiHeadAttention(KeyValueCache):
    """Self- or cross-attention from (N, T, embedSize) or (T, embedSize) to the same shape.

        q, k, v = the three parts of x @ weight.T + bias, each split into numHeads heads of size d
        y = concatenate(softmax(q @ k.T / sqrt(d)) @ v for each head) @ outWeight.T + outBias

    The input is x, or a list: [x, memory] takes k and v from a memory of (N, S, embedSize), and
    [query, key, value] takes each from its own sequence. A padding mask of (N, S) may follow as the
    last entry, as in [x, mask]; it is true or nonzero for the keys to ignore. A query that has no
    key left outputs `outBias`.

    With `causal`, step t attends to the steps up to t. `dropout` applies to the attention weights.
    `rotary` rotates the features i and i + d / 2 of q and k by the angle t / rotaryBase^(2 i / d)
    (Su et al., 2021). With `rememberStates` each call continues the sequences of the previous one,
    whose keys and values are cached, until `resetStates()`; gradients stop at the cache.

    `weight` is (3 embedSize, embedSize) and `outWeight` is (embedSize, embedSize). The parameters
    have the order and the initial distribution of PyTorch's. Memory is linear in T and S.
    """

    replayable = True
    parameterNames = ("weight", "bias", "outWeight", "outBias")
    weight: Array
    gradWeight: Array
    outWeight: Array
    gradOutWeight: Array
    bias: Array | None = None
    gradBias: Array | None = None
    outBias: Array | None = None
    gradOutBias: Array | None = None

    def __init__(
        self,
        embedSize: int,
        numHeads: int,
        causal: bool = False,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        rotary: bool = False,
        rotaryBase: float = 10000.0,
        rememberStates: bool = False,
    ) -> None:
        self.embedSize = validate_integer(self, "embedSize", embedSize)
        self.numHeads = validate_integer(self, "numHeads", numHeads)
        self.causal = bool(causal)
        self.dropout = validate_float(self, "dropout", dropout, 0, 1)
        self.rotary = bool(rotary)
        self.rotaryBase = validate_float(self, "rotaryBase", rotaryBase, 1)
        self.rememberStates = rememberStates
        self._validate_options()
        self.addParameter("weight", (3 * self.embedSize, self.embedSize))
        self.addParameter("outWeight", (self.embedSize, self.embedSize))
        if bias:
            self.addParameter("bias", (3 * self.embedSize,))
            self.addParameter("outBias", (self.embedSize,))
        self.reset()

    def _validate_options(self) -> None:
        name = type(self).__name__
        if self.embedSize % self.numHeads:
            raise ValueError(
                f"{name}: embedSize={self.embedSize} must be divisible by numHeads={self.numHeads}"
            )
        if self.rotary and self._head_size % 2:
            raise ValueError(
                f"{name}: rotary=True needs an even embedSize / numHeads, got {self._head_size}"
            )
        if self.dropout == 1:
            raise ValueError(f"{name}: dropout must be less than 1, got {self.dropout}")

    @property
    def _head_size(self) -> int:
        return self.embedSize // self.numHeads

    def reset(self, stdv: float | None = None) -> Self:
        """Draw `weight` by Glorot's rule and `outWeight` as Linear does, and zero the biases."""
        glorot_stdv = math.sqrt(2 / sum(self.weight.shape))
        self._initialize_uniform(glorot_stdv if stdv is None else stdv, 1, self.weight)
        self._initialize_uniform(stdv, self.embedSize, self.outWeight)
        for bias in iter_leaves([self.bias, self.outBias]):
            bias.fill(0)
        return self.resetStates()

    def _select_projection(
        self, parts: range, of_gradients: bool = False
    ) -> tuple[Array, Array | None]:
        """The weight and the bias that project to some of the query, key and value."""
        rows = slice(parts.start * self.embedSize, parts.stop * self.embedSize)
        weight = self.gradWeight if of_gradients else self.weight
        bias = self.gradBias if of_gradients else self.bias
        return weight[rows], None if bias is None else bias[rows]

    def _view_by_head(self, x: Array, part_count: int = 1) -> Array:
        """(N, T, parts * embedSize) as (parts, N, H, T, d)."""
        split = x.reshape(*x.shape[:2], part_count, self.numHeads, self._head_size)
        return split.transpose(2, 0, 3, 1, 4)

    def _split_batch_axis(self, heads: Array) -> Array:
        """(..., N * H, T, d) as (..., N, H, T, d)."""
        *leading, head_count, length, size = heads.shape
        return heads.reshape(*leading, head_count // self.numHeads, self.numHeads, length, size)

    def _allocate_heads(self, x: Array, part_count: int) -> Array:
        """(parts, N * H, T, d) for the sequences `x`."""
        shape = part_count, len(x) * self.numHeads, x.shape[1], self._head_size
        return kernels.empty(shape, x)

    def _project_heads(self, x: Array, parts: range) -> Array:
        weight, bias = self._select_projection(parts)
        projected = _apply_projection(x, weight.T, bias)
        heads = self._allocate_heads(x, len(parts))
        kernels.copy(self._view_by_head(projected, len(parts)), self._split_batch_axis(heads))
        return heads

    def _create_mask(
        self, positions: Array, keys: Array, flags: Array | None, is_padding: bool
    ) -> AttentionMask | None:
        """`flags`, (N, S), marks the hidden keys if `is_padding`, and else the visible ones."""
        if flags is None and not self.causal:
            return None
        shape = len(keys), 1, keys.shape[1]
        key_range = create_range(keys.shape[1], keys)
        if flags is None:
            key_positions = np.broadcast_to(key_range, shape)
        else:
            key_positions = kernels.empty(shape, keys)
            destination = self._split_batch_axis(key_positions)
            _hide_positions(key_range, flags[:, None, None], is_padding, out=destination)
        return AttentionMask(
            query_limits=positions[:, None] if self.causal else None,
            key_positions=key_positions,
            is_triangular=self.causal and not self.rememberStates,
            has_hidden_keys=flags is not None,
        )

    def updateOutput(self, input: ArrayTree) -> Array:
        inputs = AttentionInput.parse(input, self.embedSize)
        x = inputs.sequences[0]
        is_self_attention = len(inputs.sequences) == 1
        groups = list(map(self._project_heads, inputs.sequences, inputs.get_projection_ranges()))
        queries, keys, values = (heads for group in groups for heads in group)
        positions = self._compute_positions(x)

        rotations = []
        if self.rotary:
            options = self._head_size, self.rotaryBase
            rotations = [compute_sinusoids(positions, *options)] * 2
            if not is_self_attention:
                rotations[1] = compute_sinusoids(create_range(keys.shape[1], x), *options)
            rotate_features(queries, rotations[0])
            rotate_features(keys, rotations[1])

        flags = inputs.padding
        cache_indices = None
        if self.rememberStates and is_self_attention:
            (keys, values), flags, cache_indices = self._append_steps(
                groups[0][1:], inputs.padding, positions, len(x)
            )
        self._advance_position(x)

        mask = self._create_mask(positions, keys, flags, is_padding=cache_indices is None)
        has_dropout = self.train and self.dropout > 0
        seeds = DropoutSeeds.draw(queries, keys, self.dropout) if has_dropout else None
        attention = ScaledDotProduct(queries, keys, values, mask, seeds)
        sums, statistics = attention.compute_weighted_sums()
        context = kernels.empty(x.shape, x)
        factors = map(self._split_batch_axis, (sums, statistics.inverse_sums))
        kernels.multiply(*factors, out=self._view_by_head(context)[0])

        output = _apply_projection(context, self.outWeight.T, self.outBias)
        self._saved = _ForwardState(
            inputs, attention, statistics, context, rotations, cache_indices
        )
        self.output = output[0] if inputs.is_single else output
        return self.output

    def _compute_head_gradients(self, state: _ForwardState, grad_context: Array) -> list[Array]:
        """The gradients of the results of `_project_heads`."""
        attention = state.attention
        grad_sums = kernels.empty(attention.queries.shape, grad_context)
        grad_by_head = self._split_batch_axis(grad_sums)
        inverse_sums = self._split_batch_axis(state.statistics.inverse_sums)
        kernels.multiply(self._view_by_head(grad_context)[0], inverse_sums, out=grad_by_head)
        products = kernels.multiply.sum(grad_by_head, self._view_by_head(state.context)[0], axis=3)

        part_counts = map(len, state.inputs.get_projection_ranges())
        groups = list(map(self._allocate_heads, state.inputs.sequences, part_counts))
        gradients = [heads for group in groups for heads in group]
        operands = grad_sums, merge_leading_axes(products), state.statistics.shifts
        if state.cache_indices is None:
            attention.compute_gradients(*operands, gradients)
        else:
            grad_cache = [kernels.empty_like(attention.keys) for _ in range(2)]
            attention.compute_gradients(*operands, [gradients[0], *grad_cache])
            for source, destination in zip(grad_cache, gradients[1:], strict=True):
                kernels.copy(kernels.take_rows(source, state.cache_indices), destination)
        for gradient, sinusoids in zip(gradients, state.rotations, strict=False):
            rotate_features(gradient, sinusoids, is_inverse=True)
        return groups

    def backpropagate(
        self, input: ArrayTree, gradOutput: Array, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        state: _ForwardState = self._saved
        inputs = state.inputs
        grad = gradOutput[None] if inputs.is_single else gradOutput
        if scale is not None:
            _accumulate_gradients(self.gradOutWeight, self.gradOutBias, state.context, grad, scale)
        groups = self._compute_head_gradients(state, _apply_projection(grad, self.outWeight))
        gradients = []
        ranges = inputs.get_projection_ranges()
        for x, parts, grad_heads in zip(inputs.sequences, ranges, groups, strict=True):
            grad = kernels.empty((*x.shape[:2], len(parts) * self.embedSize), x)
            kernels.copy(self._split_batch_axis(grad_heads), self._view_by_head(grad, len(parts)))
            if scale is not None:
                grad_weight, grad_bias = self._select_projection(parts, of_gradients=True)
                _accumulate_gradients(grad_weight, grad_bias, x, grad, scale)
            if needed:
                gradients.append(_apply_projection(grad, self._select_projection(parts)[0]))
        return inputs.assemble_gradient(gradients, input) if needed else None

    def _format_details(self) -> str:
        options = (f", {name}" for name in ("causal", "rotary") if getattr(self, name))
        return f"({self.embedSize}, {self.numHeads} heads{''.join(options)})"


def _apply_projection(x: Array, matrix: Array, bias: Array | None = None) -> Array:
    """x @ matrix + bias for (N, T, D) sequences, in C order."""
    output = kernels.empty((*x.shape[:2], matrix.shape[1]), x)
    kernels.matmul(merge_leading_axes(x), matrix, merge_leading_axes(output), bias=bias)
    return output


def _accumulate_gradients(
    grad_weight: Array, grad_bias: Array | None, x: Array, grad: Array, scale: float
) -> None:
    """Add the parameter gradients of a projection of the sequences `x`."""
    rows = merge_leading_axes(grad)
    kernels.matmul(rows.T, merge_leading_axes(x), grad_weight, scale=scale, accumulate=True)
    accumulate_bias_gradient(grad_bias, rows, scale)
