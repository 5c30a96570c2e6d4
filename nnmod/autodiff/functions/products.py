"""Matrix products and `einsum`, as contractions of arrays with labelled axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optim.runtime.trace import Traced

from ...core.axes import NO_ROLES, AxisRoles
from .. import operations
from ..symbol import Symbol, implements
from .arguments import convert_to_symbols
from .indexing import select_diagonal
from .shapes import remove_axes, reshape_with_roles, transpose_array

type Label = str | int  # a letter, or the position from the end of an axis under an ellipsis


class _Term(NamedTuple):
    array: Symbol
    labels: list[Label]

    def get_sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.array.shape[self.labels.index(label)] for label in labels]

    def order_axes(self, labels: Sequence[Label]) -> Symbol:
        return transpose_array(self.array, [self.labels.index(label) for label in labels])

    def merge_axes(self, *groups: Sequence[Label]) -> Symbol:
        """The array with one axis for each group of labels."""
        ordered = self.order_axes([label for group in groups for label in group])
        return reshape_with_roles(ordered, [math.prod(self.get_sizes(group)) for group in groups])

    def sum_except(self, labels: Sequence[Label]) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in labels)
        remaining = [label for label in self.labels if label in labels]
        return _Term(self.array.sum(axes), remaining) if axes else self


def _prepare_term(term: _Term, sizes: dict[Label, int]) -> _Term:
    """Without axis roles, broadcast axes and repeated labels."""
    array = reshape_with_roles(term.array, term.array.shape)
    axes = [axis for axis, label in enumerate(term.labels) if array.shape[axis] != sizes[label]]
    labels = [label for axis, label in enumerate(term.labels) if axis not in axes]
    array = remove_axes(array, tuple(axes)) if axes else array
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            array = select_diagonal(array, 0, first, second)
            labels = [x for axis, x in enumerate(labels) if axis not in (first, second)] + [label]
    return _Term(array, labels)


def _contract_pair(left: _Term, right: _Term, remaining: Sequence[Label]) -> _Term:
    """The product of two terms, summed over the labels that are not `remaining`."""
    left = left.sum_except([*remaining, *right.labels])
    right = right.sum_except([*remaining, *left.labels])
    shared = [label for label in left.labels if label in right.labels]
    stacked = [label for label in shared if label in remaining]
    summed = [label for label in shared if label not in remaining]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    leading = [stacked] if stacked else []
    a = left.merge_axes(*leading, rows, summed)
    b = right.merge_axes(*leading, summed, columns)
    if not summed:
        product = a * b
    elif not (rows or columns):
        product = (a * b.mT).sum(-1)
    else:
        product = a.graph.apply_operation(operations.MatrixProduct(), [a, b])
    shape = [*left.get_sizes([*stacked, *rows]), *right.get_sizes(columns)]
    return _Term(reshape_with_roles(product, shape), [*stacked, *rows, *columns])


def _find_result_roles(name: str, terms: Sequence[_Term], output: list[Label]) -> AxisRoles:
    result = NO_ROLES
    for array, labels in terms:
        positions = [output.index(label) if label in output else None for label in labels]
        roles = array.roles.map_axes(positions.__getitem__)
        if array.roles.batch_axis is not None:
            if roles.batch_axis is None or result.batch_axis not in (None, roles.batch_axis):
                array.graph.reject_mixing(name, array.roles)
            result = roles
    # As after Linear, the axis that a weight matrix contributes holds the classes.
    owners = [term for term in terms if output and output[-1] in term.labels]
    if len(terms) > 1 and len(owners) == 1 and result.batch_axis != len(output) - 1:
        return result.with_class_axis(len(output) - 1)
    return result


def _contract_terms(name: str, terms: Sequence[_Term], output: list[Label]) -> Symbol:
    sizes: dict[Label, int] = {}
    for array, labels in terms:
        for label, size in zip(labels, array.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                shapes = " and ".join(str(term.array.shape) for term in terms)
                raise ValueError(f"{name} cannot multiply arrays of shapes {shapes}")
    roles = _find_result_roles(name, terms, output)
    result, *others = (_prepare_term(term, sizes) for term in terms)
    for position, term in enumerate(others, 1):
        later_labels = [label for later in others[position:] for label in later.labels]
        result = _contract_pair(result, term, [*output, *later_labels])
    product = result.sum_except(output).order_axes(output)
    product.roles = roles
    return product


def _parse_labels(subscripts: str, rank: int) -> list[Label]:
    before, ellipsis, after = subscripts.partition("...")
    count = rank - len(before + after)
    if count < 0 or (count and not ellipsis) or not all(map(str.isalpha, before + after)):
        raise ValueError(f"np.einsum: the subscripts {subscripts!r} do not describe {rank} axes")
    return [*before, *range(-count, 0), *after]


@implements("einsum")
def compute_einsum(subscripts: str, *operands: Traced, optimize: object = False) -> Symbol:
    """Operands are contracted in pairs, from left to right, whatever `optimize` is."""
    if not isinstance(subscripts, str):
        raise TypeError("np.einsum is supported only with a string of subscripts")
    sources, arrow, destination = subscripts.replace(" ", "").partition("->")
    if sources.count(",") + 1 != len(operands):
        raise ValueError(f"np.einsum: {subscripts!r} does not describe {len(operands)} operands")
    pairs = zip(convert_to_symbols(*operands), sources.split(","), strict=True)
    terms = [_Term(array, _parse_labels(text, array.ndim)) for array, text in pairs]
    labels = [label for term in terms for label in term.labels]
    if not arrow:
        letters = [x for x in labels if isinstance(x, str) and labels.count(x) == 1]
        destination = "..." + "".join(sorted(letters))
    broadcast_count = len({label for label in labels if isinstance(label, int)})
    output = _parse_labels(destination, len(destination.replace("...", "")) + broadcast_count)
    if len(set(output)) < len(output) or not set(output) <= set(labels):
        raise ValueError(f"np.einsum: invalid output subscripts in {subscripts!r}")
    return _contract_terms("np.einsum", terms, output)


@implements("matmul")
def multiply_matrices(x1: Traced, x2: Traced) -> Symbol:
    a, b = convert_to_symbols(x1, x2)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"np.matmul cannot multiply arrays of shapes {a.shape} and {b.shape}")
    rows: list[Label] = ["row"] if a.ndim > 1 else []
    columns: list[Label] = ["column"] if b.ndim > 1 else []
    left = _Term(a, [*range(2 - a.ndim, 0), *rows, "inner"])
    right = _Term(b, [*range(2 - b.ndim, 0), "inner", *columns])
    output = [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns]
    return _contract_terms("np.matmul", [left, right], output)


@implements("tensordot")
def contract_axes(a: Traced, b: Traced, axes: Traced = 2) -> Symbol:
    a, b = convert_to_symbols(a, b)
    if isinstance(axes, int):
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    left_axes = normalize_axis_tuple(axes[0], a.ndim)
    right_axes = normalize_axis_tuple(axes[1], b.ndim)
    if [a.shape[axis] for axis in left_axes] != [b.shape[axis] for axis in right_axes]:
        raise ValueError(f"cannot contract the axes {axes} of shapes {a.shape} and {b.shape}")
    partners = dict(zip(right_axes, left_axes, strict=True))
    left: list[Label] = list(range(a.ndim))
    right: list[Label] = [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    output = [label for label in (*left, *right) if label not in left_axes]
    return _contract_terms("np.tensordot", [_Term(a, left), _Term(b, right)], output)


@implements("dot")
def compute_dot(a: Traced, b: Traced) -> Symbol:
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return contract_axes(a, b, (-1, -min(np.ndim(b), 2)))


@implements("inner")
def compute_inner_product(a: Traced, b: Traced) -> Symbol:
    return contract_axes(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b


@implements("outer")
def compute_outer_product(a: Traced, b: Traced) -> Traced:
    return np.ravel(a)[:, None] * np.ravel(b)


@implements("vecdot")
def multiply_vectors(x1: Traced, x2: Traced, *, axis: int = -1) -> Traced:
    return (np.moveaxis(x1, axis, -1) * np.moveaxis(x2, axis, -1)).sum(-1)
