"""The GPU's executor: the launches, captured on one stream as a CUDA graph."""

from collections.abc import Callable

from optim.runtime.cuda.capture import CapturedGraph

from ..arena import ScratchPool
from .base import Executor


class CudaExecutor(Executor[Callable[[], None]]):
    def __init__(self, scratch: ScratchPool, device: int) -> None:
        super().__init__(scratch)
        self._device = device

    def finish_segment(self) -> Callable[[], None]:
        launches, self.launches = self.launches, []
        return _Segment(launches, self._device).run


class _Segment:
    """Captures at its second run, so a shape that occurs once costs no capture.

    Its device must be the current one.
    """

    def __init__(self, launches: list[Callable[[], None]], device: int) -> None:
        self._launches = launches
        self._device = device
        self._has_run = False
        self._captured: CapturedGraph | None = None

    def run(self) -> None:
        if not self._has_run:
            self._has_run = True
            for launch in self._launches:
                launch()
            return
        if self._captured is None:
            self._captured = CapturedGraph(self._launches, self._device)
        self._captured.enqueue()
