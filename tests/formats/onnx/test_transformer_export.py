"""Exported transformers and normalization layers accept any length and image size."""

import numpy as np
import onnxruntime
import pytest

import nnmod as nn
from optim.runtime import portable


def build_decoder():
    return nn.Sequential(
        nn.PositionalEmbedding(4),
        nn.PositionalEmbedding(4, 100),
        nn.TransformerBlock(4, 2, causal=True, rotary=True),
        nn.RMSNorm(4),
    )


@pytest.mark.parametrize(
    ("build", "declared_shape", "shape"),
    [
        (build_decoder, (1, None, 4), (2, 9, 4)),
        (build_decoder, (None, 4), (7, 4)),
        (lambda: nn.GroupNorm(2, 4), (1, 4, None, None), (2, 4, 3, 5)),
        (lambda: nn.InstanceNorm(4), (1, 4, None, None), (2, 4, 3, 5)),
    ],
)
def test_free_axis_accepts_another_size(build, declared_shape, shape, tmp_path):
    model = build()
    input = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    with portable():
        nn.exportONNX(model, tmp_path / "model.onnx", declared_shape)
        expected = model.forward(input)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: input})
    np.testing.assert_allclose(actual, expected, 2e-5, 1e-5)


def test_key_value_cache_is_rejected(tmp_path):
    model = nn.TransformerBlock(4, 2, rememberStates=True)
    with (
        portable(),
        pytest.raises(ValueError, match="MultiHeadAttention, as it has rememberStates"),
    ):
        nn.exportONNX(model, tmp_path / "model.onnx", (1, 3, 4))
