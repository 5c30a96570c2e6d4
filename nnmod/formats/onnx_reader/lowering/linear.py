"""Matrix products and embeddings."""

from .... import layers as nn
from ..builder import GraphBuilder, Value
from ..patterns import LINEAR
from .registry import register_lowering
from .shapes import concatenate_sizes, lower_transpose


def _is_matrix_parameter(value: Value) -> bool:
    return value.is_parameter and value.array.ndim == 2


@register_lowering("MatMul", LINEAR)
def _lower_product(
    builder: GraphBuilder, x: Value, weight: Value, bias: Value | None = None
) -> Value:
    if not _is_matrix_parameter(weight):
        y = builder.apply("MatMul", x, weight)
        return y if bias is None else builder.apply("Add", y, bias)
    has_bias = bias is not None and bias.is_parameter and bias.array.shape == weight.array.shape[1:]
    layer = nn.Linear(*weight.array.shape)
    transposed = lower_transpose(builder, weight)
    y = builder.apply_layer(layer, x, weight=transposed, bias=bias if has_bias else None)
    return y if bias is None or has_bias else builder.apply("Add", y, bias)


@register_lowering("Gemm")
def _lower_gemm(
    builder: GraphBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if transA and a.rank != 1:
        rank = a.rank or 2
        a = lower_transpose(builder, a, perm=(*range(rank - 2), rank - 1, rank - 2))
    b = lower_transpose(builder, b) if transB else b
    if alpha == beta == 1:
        return _lower_product(builder, a, b, c)
    y = builder.apply("Mul", _lower_product(builder, a, b), alpha)
    return y if c is None or not beta else builder.apply("Add", y, builder.apply("Mul", c, beta))


@register_lowering("Gather")
def _lower_gather(builder: GraphBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    has_negative_index = indices.is_constant and (indices.array < 0).any()
    if _is_matrix_parameter(x) and axis == 0 and not has_negative_index:
        return builder.apply_layer(nn.LookupTable(*x.array.shape), indices, weight=x)
    if indices.is_constant and not indices.array.ndim and not x.is_on_host:  # a view suffices
        index = int(indices.array)
        sliced = builder.apply("Slice", x, [index], [index + 1 or 2**62], [axis])
        return builder.apply("Squeeze", sliced, [axis])
    return builder.apply("Gather", x, indices, axis=axis)


def _expand_ellipsis(term: str, rank: int | None) -> str:
    """`term` with a digit for each axis of its ellipsis, counted from the right."""
    if "..." not in term:
        return term
    if rank is None:
        raise ValueError(f"the operand {term!r} has an ellipsis and an unknown rank")
    return term.replace("...", "".join(map(str, reversed(range(rank - len(term) + 3)))))


class _Factor:
    """An operand of Einsum, with one letter for each axis."""

    def __init__(self, builder: GraphBuilder, value: Value, letters: str) -> None:
        self.builder = builder
        self.value = value
        self.letters = letters
        while repeated := next((c for c in self.letters if self.letters.count(c) > 1), None):
            self._take_diagonal(repeated)

    def _permute_axes(self, order: list[int]) -> None:
        self.value = self.builder.apply("Transpose", self.value, perm=tuple(order))
        self.letters = "".join(self.letters[axis] for axis in order)

    def _take_diagonal(self, letter: str) -> None:
        apply = self.builder.apply
        pair = [self.letters.index(letter), self.letters.rindex(letter)]
        self._permute_axes([axis for axis in range(len(self.letters)) if axis not in pair] + pair)
        step = apply("Add", self.builder.get_size(self.value, -1), 1)
        merged = apply("Reshape", self.value, [0] * (len(self.letters) - 2) + [-1])
        self.value = apply("Slice", merged, [0], [2**62], [-1], step)
        self.letters = self.letters[:-1]

    def select_axes(self, letters: str) -> Value:
        """The value with its axes in this order, summed over those that are not in `letters`."""
        if summed := [axis for axis, c in enumerate(self.letters) if c not in letters]:
            self.value = self.builder.apply("ReduceSum", self.value, summed, keepdims=0)
            self.letters = "".join(c for c in self.letters if c in letters)
        if letters != self.letters:
            self._permute_axes([self.letters.index(c) for c in letters])
        return self.value

    def get_sizes(self, letters: str) -> Value:
        shape = self.builder.get_shape(self.value)
        return self.builder.apply("Gather", shape, [self.letters.index(c) for c in letters])

    def group_axes(self, batch: str, rows: str, columns: str) -> Value:
        """The value as a stack of matrices."""
        value = self.select_axes(batch + rows + columns)
        counts = (
            self.builder.apply("ReduceProd", self.get_sizes(part)) for part in (rows, columns)
        )
        shape = concatenate_sizes(self.builder, self.get_sizes(batch), *counts)
        return self.builder.apply("Reshape", value, shape)


@register_lowering("Einsum")
def _lower_einsum(builder: GraphBuilder, *operands: Value, equation: str) -> Value:
    left_side, arrow, result = equation.replace(" ", "").partition("->")
    terms = [
        _expand_ellipsis(term, x.rank)
        for term, x in zip(left_side.split(","), operands, strict=True)
    ]
    all_letters = "".join(terms)
    if not arrow:
        result = "..." + "".join(sorted(c for c in all_letters if left_side.count(c) == 1))
    result = result.replace("...", "".join(sorted({*filter(str.isdigit, all_letters)})[::-1]))
    product = _Factor(builder, operands[0], terms[0])
    for index in range(1, len(terms)):
        factor = _Factor(builder, operands[index], terms[index])
        needed = result + "".join(terms[index + 1 :])
        batch = "".join(c for c in product.letters if c in factor.letters and c in needed)
        inner = "".join(c for c in product.letters if c in factor.letters and c not in needed)
        rows = "".join(c for c in product.letters if c in needed and c not in batch)
        columns = "".join(c for c in factor.letters if c in needed and c not in batch)
        left = product.group_axes(batch, rows, inner)
        y = builder.apply("MatMul", left, factor.group_axes(batch, inner, columns))
        sizes = [0] * len(batch), product.get_sizes(rows), factor.get_sizes(columns)
        y = builder.apply("Reshape", y, concatenate_sizes(builder, *sizes))
        product = _Factor(builder, y, batch + rows + columns)
    return product.select_axes(result)
