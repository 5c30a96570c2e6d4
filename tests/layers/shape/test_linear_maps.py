"""Shape layers that are linear maps, against NumPy."""

import numpy as np
import pytest
from graphs import count_callbacks, get_counts, get_latest_graph
from hypothesis import assume, given
from hypothesis import strategies as st
from torch7_cases import assert_close

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3, 4))


def expect_linear_map(module, x, expected):
    """The output, and that backward is its transpose, when traced and when replayed."""
    model = nn.Sequential(module).double()
    for sign in (1, -1):
        g = sign * np.cos(np.arange(expected.size)).reshape(expected.shape)
        assert_close(model.forward(sign * x), sign * expected, 1e-14)
        assert np.vdot(model.backward(sign * x, g), x) == pytest.approx(np.vdot(g, expected))
    assert get_counts(model) == (2, 2)
    assert count_callbacks(get_latest_graph(model)) == 0


@pytest.mark.parametrize(
    "module, x, expected",
    [
        (nn.Narrow(2, -3, 2), X, X[..., 1:3]),
        (nn.Narrow(-1, -2, -1), X, X[..., 2:]),
        (nn.Narrow(1, -1), X, X[:, 2:]),
        (nn.Flatten(), X, X.reshape(2, 12)),
        (nn.Flatten(), X[:1], X[:1].reshape(1, 12)),
        (nn.Flatten(0, -2), X, X.reshape(6, 4)),
        (nn.Squeeze(1), X, X),
        (nn.Squeeze(), X[:1, :1, :1], X[0, 0, :1]),
        (nn.Unsqueeze(-1), X, X[..., None]),
        (nn.Unsqueeze(1, 1), X, X[..., None]),
        (nn.Replicate(2, -1), X, np.stack([X, X], -1)),
        (nn.Transpose((0, -1), (0, 1)), X, X.transpose(1, 2, 0)),
        (nn.Convert("cbt", "tcb"), X, X.transpose(2, 0, 1)),
        (nn.Convert("cbt", "tbc"), X[0], X[0].T),
        (nn.Convert("cbt", "bf"), X, X.swapaxes(0, 1).reshape(3, 8)),
        (nn.Convert("chw", "f"), X, X.ravel()),
        (nn.Convert("b", "bt"), X[0, 0], X[0, 0, :, None]),
        (nn.Convert("tb", "b"), X[0], X[0, 0]),
        (nn.Convert("bf", "b"), X[0, :, :1], X[0, :, 0]),
        (nn.Padding(-1, 1), X, np.insert(X, 4, 0, 2)),
        (nn.Padding(1, 1, index=3), X, np.insert(X, 0, 0, 1)),
        (nn.Padding(1, -2, index=1), X, np.insert(X, [1, 1], 0, 1)),
        (nn.Padding(1, 0), X, X),
        (nn.Padding(0, 1, 1), X, np.insert(X, 3, 0, 1)),  # Torch7 skips exactly one axis
        (nn.Sum(1, squeeze=False), X, X.sum(1, keepdims=True)),
        (nn.Mean(0, 1), X, X.mean(2)),
    ],
    ids=lambda value: repr(value) if isinstance(value, nn.Module) else "",
)
def test_output_and_gradient_match_numpy(module, x, expected):
    expect_linear_map(module, x, expected)


@pytest.mark.parametrize(
    "layer_class, mode",
    [
        (nn.SpatialZeroPadding, "constant"),
        (nn.SpatialReflectionPadding, "reflect"),
        (nn.SpatialReplicationPadding, "edge"),
    ],
)
@given(
    horizontal=st.tuples(*[st.integers(-3, 3)] * 2), vertical=st.tuples(*[st.integers(-2, 2)] * 2)
)
def test_border_padding_matches_numpy_pad_then_crop(layer_class, mode, horizontal, vertical):
    amounts = np.array([(0, 0), vertical, horizontal])
    assume((np.minimum(amounts, 0).sum(1) + X.shape > 0).all())
    padded = np.pad(X, np.maximum(amounts, 0), mode)
    index = tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in amounts)
    expect_linear_map(layer_class(*horizontal, *vertical), X, padded[index])
