"""The errors of the shape layers."""

import numpy as np
import pytest

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3, 4))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: nn.Narrow(0, 0, 0), "length cannot be 0"),
        (lambda: nn.Transpose(0, 1), "pairs of axes"),
        (lambda: nn.Convert("bchw", "bct"), "no conversion from 'bchw' to 'bct'"),
        (lambda: nn.Convert(outputShape="bf"), "no conversion"),
        (lambda: nn.Copy("torch.Float"), "intype must be one of"),
        (lambda: nn.Normalize(0), "p must be positive"),
        (lambda: nn.SpatialZeroPadding(1, 0.5), "pad_r must be an integer"),
        (lambda: nn.Replicate(0), "nf must be"),
    ],
)
def test_constructor_rejects_invalid_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "module, input, message",
    [
        (nn.Select(1, 3), X, "no index 3; its indices go from 0 to 2"),
        (nn.Narrow(2, 3, 2), X, "offset 3 and length 2 do not fit .* from 0 to 3"),
        (nn.Narrow(2, -5), X, "offset -5"),
        (nn.Index(1), [X, np.array([0, 3])], "index 3, .* from 0 to 2; if yours count from 1"),
        (nn.Index(1), [X, np.array([-1])], "index -1, .* from 0 to 2"),
        (nn.Index(1), [X], "a list of 2"),
        (nn.OneHot(3), np.array([1.5]), "index 1.5"),
        (nn.OneHot(3), np.array([np.nan]), "index nan"),
        (nn.MaskedSelect(), [X, np.ones(4, np.uint8)], r"mask of shape \(4,\)"),
        (nn.MaskedSelect(), [X, np.full(X.shape, 2)], "only 0 and 1, got 2"),
        (nn.Padding(1, 1, index=4), X, "index is 4, .* allows 0 to 3"),
        (nn.SpatialReflectionPadding(3), X, "cannot reflect 3 entries of an axis of 3"),
        (nn.SpatialZeroPadding(-2), X, "crop all of"),
        (nn.PixelShuffle(2), X, "a multiple of 4 channels, got 2"),
        (nn.Unsqueeze(4), X, "positions go from -4 to 3"),
        (nn.Flatten(2, 1), X, "after endDim"),
        (nn.Max(0), X[:0], "is empty"),
        (nn.Normalize(2), X, r"expected \(N, D\) or \(D,\)"),
        (nn.Convert("bf", "b"), X[0], "only one feature"),
    ],
)
def test_error_names_layer_and_invalid_input(module, input, message):
    with pytest.raises(ValueError, match=f"^{type(module).__name__}: .*{message}"):
        module.forward(input)
