"""The positions of a model's weight matrices in its flat vector, which `optim.muon` needs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from optim.runtime import Array
from optim.runtime.registry import WeightMatrix

from .multipliers import get_named_parameters
from .views import get_address

if TYPE_CHECKING:
    from .module import Module


def find_weight_matrices(layers: Iterable[Module], flat: Array) -> list[WeightMatrix]:
    """The parameters with two or more axes, except biases, as matrices of shape[0] rows.

    A layer whose parameters are not linear maps, such as an embedding, sets `hasWeightMatrices`
    to False. Of tied parameters that overlap, the first and largest counts.
    """
    candidates = [
        WeightMatrix(
            (get_address(array) - get_address(flat)) // flat.itemsize,
            len(array),
            array.size // len(array),
        )
        for layer in layers
        if getattr(layer, "hasWeightMatrices", True)
        for name, array in get_named_parameters(layer).items()
        if array.ndim > 1 and array.size and array.flags.c_contiguous and "bias" not in name.lower()
    ]
    matrices = []
    stop = 0
    for matrix in sorted(candidates, key=lambda m: (m.offset, -m.rows * m.columns)):
        if stop <= matrix.offset <= flat.size - matrix.rows * matrix.columns:
            matrices.append(matrix)
            stop = matrix.offset + matrix.rows * matrix.columns
    return matrices
