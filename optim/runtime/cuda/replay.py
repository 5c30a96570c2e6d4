"""Replaying a formula call on a GPU."""

from collections.abc import Iterable

from ..arrays import Array
from ..replay import FormulaReplay
from .programs import KernelLaunch


class CudaFormulaReplay(FormulaReplay):
    """A formula without a reduction is one launch."""

    def add_launch(self, launch: KernelLaunch, arrays: Iterable[Array]) -> None:
        self._kernel = launch.kernel
        self._addresses = launch.addresses

    def run_launches(self, numbers: bytes) -> None:
        self._kernel.launch((), self._addresses, self._number_format.unpack(numbers))
