"""Replaying a list of launches as one CUDA graph."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from .driver import device_scope, get_cupy

type Launch = Callable[[], None]


class CapturedGraph:
    """`launches`, captured in order on one stream of `device`. Capturing runs none of them.

    A launch only enqueues work on the current stream: it does not compile, allocate or
    synchronize. The caller keeps the memory that the launches address alive.
    """

    def __init__(self, launches: Iterable[Launch], device: int) -> None:
        self._launches = list(launches)
        self._device = device
        self.enqueue: Launch = self._run_launches
        """`replay`, for a caller that has made `device` the current one."""
        if not self._launches:
            return
        try:
            with device_scope(device):
                self.enqueue = self._capture_launches()
        except RuntimeError as error:
            message = f"CUDA graph capture failed, so kernels are launched one by one: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def replay(self) -> None:
        """Enqueue the launches on the device's current stream."""
        with device_scope(self._device):
            self.enqueue()

    def _run_launches(self) -> None:
        for launch in self._launches:
            launch()

    def _capture_launches(self) -> Launch:
        with _get_capture_stream(self._device, threading.get_ident()) as stream:
            try:
                stream.begin_capture()
                self._run_launches()
                return stream.end_capture().launch
            finally:
                if stream.is_capturing():  # after an exception, KeyboardInterrupt included
                    stream.end_capture()


@functools.cache
def _get_capture_stream(device: int, thread_id: int) -> Any:
    """The stream is never destroyed, because cuBLAS and cuDNN handles keep a pointer to it."""
    return get_cupy().cuda.Stream(non_blocking=True)
