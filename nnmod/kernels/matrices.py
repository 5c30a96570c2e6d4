"""Matrix products."""

from optim.runtime import Array, empty

from .dispatch import convert_operands, get_backend, validate_destination
from .primitive import Primitive

MATMUL = Primitive("matmul")


def matmul(
    a: Array,
    b: Array,
    out: Array | None = None,
    *,
    bias: Array | None = None,
    scale: float = 1.0,
    accumulate: bool = False,
) -> Array:
    """scale * a @ b + bias, for (M, K) by (K, N) or (B, M, K) by (B, K, N), with a bias of (N,).

    The result goes to a new array or to `out`, or with `accumulate` is added to `out`.
    """
    if not 2 <= a.ndim == b.ndim <= 3 or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if bias is not None and bias.shape != b.shape[-1:]:
        raise ValueError(f"expected a bias of shape {b.shape[-1:]}, got {bias.shape}")
    if out is None:
        a, b, bias = convert_operands(a, b, bias)
        order = get_backend(a, b).choose_matmul_order(a, b)
        out = empty((*a.shape[:-1], b.shape[-1]), a, order)
        accumulate = False
    else:
        validate_destination(out, (*a.shape[:-1], b.shape[-1]))
        _, a, b, bias = convert_operands(out, a, b, bias)
    MATMUL([out], [a, b, bias, float(scale), accumulate], accumulate)
    return out
