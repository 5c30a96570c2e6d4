"""Copying batches into a graph's input arrays."""

import numpy as np
import pytest

from nnmod.kernels.cuda import create_input_copier, inputs, uploads

VALUES = np.arange(24).reshape(4, 6)


@pytest.mark.parametrize(
    "create_source",
    [
        lambda cupy: VALUES.astype(np.uint8),
        lambda cupy: VALUES.astype(">f8"),
        lambda cupy: np.asfortranarray(VALUES, np.float16),
        lambda cupy: VALUES.tolist(),
        lambda cupy: cupy.asarray(VALUES),
        lambda cupy: cupy.asarray(VALUES, np.float16),
        lambda cupy: cupy.asarray(VALUES.T.copy()).T,
    ],
)
def test_source_of_any_type_and_layout_is_converted(cupy, create_source):
    buffers = [cupy.zeros((4, 6), np.float32), cupy.zeros((), np.float64)]
    create_input_copier(buffers)([create_source(cupy), 7])
    assert [buffer.tolist() for buffer in buffers] == [VALUES.tolist(), 7]


def test_large_table_with_none_and_empty_array(cupy):
    sources = [np.full(size, size) for size in range(2 * inputs.MAX_COPY_COUNT)]
    buffers = [cupy.zeros(source.shape) for source in sources]
    create_input_copier([[buffers, None], None])([[sources, None], "ignored"])
    assert [buffer.tolist() for buffer in buffers] == [source.tolist() for source in sources]


def test_source_may_overlap_destination(cupy):
    memory = cupy.arange(3001.0)
    create_input_copier([memory[1:]])([memory[:-1]])
    assert memory.tolist() == [0, *range(3000)]


@pytest.mark.parametrize("max_upload_bytes", [1 << 30, 1000], ids=["ring", "blocking"])
def test_host_array_may_be_overwritten_after_each_upload(cupy, monkeypatch, max_upload_bytes):
    monkeypatch.setattr(inputs, "MAX_UPLOAD_BYTES", max_upload_bytes)
    source = np.zeros(uploads.MAX_DIRECT_READ_BYTES, np.float32)
    buffers = []
    for index in range(4 * uploads.SLOT_COUNT):
        buffers.append(cupy.zeros(source.size * (index + 1) // 12, np.float32))
        source.fill(index)
        create_input_copier(buffers[-1:])([source[: buffers[-1].size]])
    assert [set(buffer.tolist()) for buffer in buffers] == [{i} for i in range(len(buffers))]
