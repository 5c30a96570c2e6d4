import threading

import numpy as np
import pytest

from nnmod import data
from nnmod.data import (
    ArrayDataset,
    asDataset,
    batches,
)

IMAGES = np.arange(1, 1 + 40 * 2 * 5 * 6).reshape(40, 2, 5, 6)
NUMBERS = np.arange(40)


def get_prefetch_threads():
    return [thread for thread in threading.enumerate() if "prefetch" in thread.name]


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("readAhead", [0, 20, 1000])
def test_epoch_yields_every_sample_once(prefetch, readAhead):
    dataset = ArrayDataset(IMAGES, NUMBERS)
    dataset.readAhead = readAhead

    def read_order(**options):
        epoch = list(batches(dataset, 12, prefetch=prefetch, **options))
        assert [len(targets) for _, targets in epoch] == [12, 12, 12, 4]
        assert all((inputs == IMAGES[targets]).all() for inputs, targets in epoch)
        return tuple(np.concatenate([targets for _, targets in epoch]))

    assert read_order() == tuple(NUMBERS)
    orders = [
        read_order(shuffle=True, seed=s, epoch=e) for s, e in [(0, 0), (0, 1), (1, 0), (0, 1)]
    ]
    assert all(sorted(order) == list(NUMBERS) for order in orders)
    assert len(set(orders)) == 3
    assert orders[1] == orders[3] == tuple(data.epochOrder(40, 0, 1))
    assert not get_prefetch_threads()


def test_prefetch_raises_errors_in_batch_order():
    received = []
    with pytest.raises(IndexError):
        for inputs, _ in batches(asDataset(lambda i: (NUMBERS[i], i), 99), 20, prefetch=True):
            received.extend(inputs)
    assert received == list(NUMBERS)
    assert not get_prefetch_threads()


def test_prefetch_depth_is_bounded_and_thread_stops():
    buffer = np.zeros(1)
    second_batch_read = threading.Event()

    def reuse_buffer(indices):
        buffer[:] = indices
        if indices[0] == 1:
            second_batch_read.set()
        return buffer, None

    for inputs, _ in batches(asDataset(reuse_buffer, 1000), 1, prefetch=True):
        assert second_batch_read.wait(30)
        assert inputs[0] == 0
        break
    assert not get_prefetch_threads()
    assert buffer[0] <= 2
