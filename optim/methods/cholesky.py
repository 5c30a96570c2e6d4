"""Solving several systems with one positive definite matrix.

NumPy has no triangular solver, so this factorization works in blocks and inverts those on the
diagonal. Nearly all the work is then matrix products, on either device.
"""

import numpy as np

from ..runtime import Array, namespace

_BLOCK_SIZE = 32
# What is added to the unit diagonal, in turn, if rounding has made the matrix indefinite.
_SHIFTS = (0.0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4, 1e-2)


class DampedSystem:
    """matrix + damping * I, factorized, for a positive semidefinite float64 `matrix`.

    If `matrix` is not finite, or far from positive semidefinite, the solutions are NaN.
    """

    def __init__(self, matrix: Array, damping: float) -> None:
        xp = namespace(matrix)
        # A unit diagonal makes the accuracy independent of the units of the unknowns.
        self._scale = 1 / xp.sqrt(xp.maximum(matrix.diagonal(), 0) + damping)
        self._blocks = [slice(i, i + _BLOCK_SIZE) for i in range(0, len(matrix), _BLOCK_SIZE)]
        self._inverses: list[Array] = []
        for shift in _SHIFTS:
            with np.errstate(invalid="ignore"):
                self._lower = matrix * self._scale
                self._lower *= self._scale[:, None]
            xp.fill_diagonal(self._lower, 1 + shift)
            self._is_factorized = self._factorize_blocks()
            if self._is_factorized:
                break

    def _factorize_blocks(self) -> bool:
        """Overwrite the blocks below the diagonal with the Cholesky factor's."""
        lower = self._lower
        linalg = namespace(lower).linalg
        self._inverses.clear()
        for block in self._blocks:
            previous = lower[block.start :, : block.start]
            panel = lower[block.start :, block] - previous @ previous[:_BLOCK_SIZE].T
            try:
                inverse = linalg.inv(linalg.cholesky(panel[:_BLOCK_SIZE]))
            except np.linalg.LinAlgError:
                return False
            if not namespace(lower).isfinite(inverse).all():  # CuPy does not raise
                return False
            self._inverses.append(inverse)
            lower[block.stop :, block] = panel[_BLOCK_SIZE:] @ inverse.T
        return True

    def solve(self, right_side: Array) -> Array:
        solution = right_side * self._scale
        if not self._is_factorized:
            return solution * np.nan
        steps = list(zip(self._blocks, self._inverses, strict=True))
        for block, inverse in steps:
            known = self._lower[block, : block.start] @ solution[: block.start]
            solution[block] = inverse @ (solution[block] - known)
        for block, inverse in reversed(steps):
            known = solution[block.stop :] @ self._lower[block.stop :, block]
            solution[block] = (solution[block] - known) @ inverse
        return solution * self._scale
