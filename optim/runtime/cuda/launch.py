"""The function through which all GPU launches pass."""

from collections.abc import Sequence

from ..arrays import Array
from ..context import LAUNCH_RECORDER
from .capture import Launch
from .driver import device_scope, get_common_device


def launch(call: Launch, arrays: Sequence[Array]) -> None:
    """Run or record `call`, which enqueues work on the current stream and addresses only `arrays`.

    `call` may be captured before it has ever run, so it must not compile, allocate or synchronize.
    """
    device = get_common_device(arrays)
    if (recorder := LAUNCH_RECORDER.get()) is not None:
        recorder.add_launch(call, arrays)
        return
    with device_scope(device):
        call()
